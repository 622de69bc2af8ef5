"""Files on disk or S3, behind one interface. A write appears whole or not at all."""

import errno
import os
import shutil
import stat
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.fs

from halu.errors import HaluError
from halu.store import s3


@dataclass(frozen=True)
class Location:
    """A file or a folder: a path, or an `s3://` URI. Make one with `locate`."""

    uri: str

    def __post_init__(self) -> None:
        # Arrow opens the files and stores their names, and it takes UTF-8 only.
        try:
            self.uri.encode()
        except UnicodeEncodeError:
            raise HaluError(
                f"The path {_printable(self.uri)} is not UTF-8, so halu cannot open it. "
                "Rename the file or folder; `convmv -f latin1 -t utf8 -r --notest FOLDER` renames many at once."
            ) from None

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.uri.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.uri

    @property
    def on_s3(self) -> bool:
        """Whether this is an `s3://` URI."""
        return self.uri.startswith("s3://")

    @property
    def path(self) -> str:
        """The path as `filesystem` takes it, without `s3://`."""
        return self.uri.removeprefix("s3://")

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        """The folder that holds it."""
        return Location(self.uri.rpartition("/")[0] or "/")

    @property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        """The pyarrow file system that it lies on. It holds no credentials, so it may be kept and pickled."""
        return pyarrow.fs.PyFileSystem(s3.RenewingHandler()) if self.on_s3 else pyarrow.fs.LocalFileSystem()

    def is_file(self) -> bool:
        """Return whether a file exists here."""
        return self._type() == pyarrow.fs.FileType.File

    def is_folder(self) -> bool:
        """Return whether a folder exists here. On S3 that is a prefix with objects under it."""
        return self._type() == pyarrow.fs.FileType.Directory

    def open(self) -> pa.NativeFile:
        """Open the file for reading, seekably. Raises FileNotFoundError."""
        return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        """Return the file's bytes. Raises FileNotFoundError."""
        with self.open() as file:
            return file.read()

    def files(self, recursive: bool = False, hidden: bool = True) -> dict[str, int]:
        """Return the size of each file in this folder, by relative name, sorted. It is empty if there is no folder.

        Args:
            recursive: Also list the folders inside, each once, however many links lead to it.
            hidden: Whether to include files and folders whose names begin with a dot.
        """
        return {name: size for name, size in self._entries(recursive, hidden) if size is not None}

    def folders(self) -> list[str]:
        """Return the sorted names of the folders directly inside this one."""
        return [name for name, size in self._entries(recursive=False, hidden=True) if size is None]

    def write(self, content: bytes) -> None:
        """Write this file, replacing any that is there."""
        if self.on_s3:
            s3.put(self.path, content, replace=True)
            return
        with self._draft(content) as draft:
            draft.replace(self.path)

    def create(self, content: bytes) -> bool:
        """Write this file unless it exists, and return whether it was written.

        On disk this is a rename, which every file system has. Of two writers in the same instant the second may then
        replace the first, with a whole file of its own.
        """
        if self.on_s3:
            return s3.put(self.path, content, replace=False)
        with self._draft(content) as draft:
            if Path(self.path).exists():
                return False
            draft.replace(self.path)
        return True

    def delete(self) -> None:
        """Remove this file or folder, if it is there."""
        if self.on_s3:
            s3.delete(self.path)
            return
        with self._reporting("delete"):
            if self.is_folder() and not Path(self.path).is_symlink():
                shutil.rmtree(self.path)
            else:
                Path(self.path).unlink(missing_ok=True)

    def _type(self) -> pyarrow.fs.FileType:
        with self._reporting("read"):
            return self.filesystem.get_file_info(self.path).type

    def _entries(self, recursive: bool, hidden: bool) -> list[tuple[str, int | None]]:
        """Return each relative name with its size, which is None for a folder."""
        with self._reporting("list"):
            if self.on_s3:
                selector = pyarrow.fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
                infos = self.filesystem.get_file_info(selector)
                found = [(info.path.removeprefix(self.path).lstrip("/"), info.size) for info in infos]
                entries = [entry for entry in found if hidden or "/." not in f"/{entry[0]}"]
            else:
                entries = list(_walk(Path(self.path), recursive, hidden))
        return sorted(entries, key=lambda entry: entry[0])

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        """Turn a failure of the disk or of S3 into a HaluError."""
        try:
            yield
        except OSError as error:
            culprit = str(getattr(error, "filename", None) or self)
            cause = getattr(error, "strerror", None) or error
            where = "" if culprit == self.uri else f" ({_printable(culprit)})"
            raise HaluError(
                f"Cannot {action} {self}: {cause}{where}. Check the path, and that you may {action} it."
            ) from error

    @contextmanager
    def _draft(self, content: bytes) -> Iterator[Path]:
        """Yield a temporary file beside this one that holds the content, for the caller to rename into place."""
        # The leading dot hides a killed writer's draft from pyarrow and pandas.
        draft = Path(self.path).with_name(f".{uuid.uuid4().hex}.draft")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            yield draft
        except OSError as error:
            raise HaluError(
                f"Cannot write {self}: {error.strerror}. Correct that, and run the command again."
            ) from error
        finally:
            if draft.exists():
                draft.unlink()


def _walk(root: Path, recursive: bool, hidden: bool) -> Iterator[tuple[str, int | None]]:
    """Yield the relative name and the size of everything in a folder on disk. A folder's size is None."""
    real_root = Path(os.path.realpath(root))
    # A link to a folder above the root is a loop too, and would bring in the root's neighbours.
    visited = set(real_root.parents)
    waiting = deque([("", real_root)])
    while waiting:
        prefix, folder = waiting.popleft()
        if folder in visited:
            continue
        visited.add(folder)
        try:
            with os.scandir(folder) as scan:
                entries = sorted((entry for entry in scan if hidden or entry.name[0] != "."), key=lambda e: e.name)
        except (FileNotFoundError, NotADirectoryError):
            continue
        for entry in entries:
            if (status := _status(entry)) is None:
                continue
            name = prefix + entry.name
            if stat.S_ISREG(status.st_mode):
                yield name, status.st_size
            elif stat.S_ISDIR(status.st_mode):
                yield name, None
                if recursive and not entry.is_symlink():
                    waiting.appendleft((f"{name}/", folder / entry.name))
                # Links wait until last, so that a folder is listed under its own name if it has one here.
                elif recursive and (target := Path(entry.path).resolve()) not in folder.parents:
                    waiting.append((f"{name}/", target))


def _status(entry: os.DirEntry[str]) -> os.stat_result | None:
    """Return None for a file that was just deleted, and for a link that leads nowhere or to itself."""
    try:
        return entry.stat()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def _printable(path: str) -> str:
    """Show each byte of a path that is not UTF-8 as an escape, such as `\\xe9`."""
    with suppress(UnicodeEncodeError):
        return os.fsencode(path).decode(errors="backslashreplace")
    return ascii(path)


def locate(uri: str | os.PathLike[str], relative_to: Location | None = None) -> Location:
    """Resolve what a user typed: an `s3://` URI, or a path, by default from the working folder."""
    text = os.fspath(uri).removeprefix("file://")
    if text.startswith("s3://"):
        return Location(text.rstrip("/"))
    if "://" in text:
        raise HaluError(f"Cannot open {text}: give a path or an s3:// URI.")
    path = Path(text).expanduser()
    if relative_to is not None and not path.is_absolute():
        if relative_to.on_s3:
            return Location("s3://" + os.path.normpath(f"{relative_to.path}/{text}"))
        path = relative_to.path / path
    return Location(os.path.normpath(path.absolute()))
