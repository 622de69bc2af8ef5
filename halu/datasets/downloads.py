"""Download files over HTTP into a folder on disk or S3, once each.

pooch downloads, retries and unpacks in a temporary folder. Only a whole file is then copied to the store.
"""

import logging
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pooch
import requests
from tqdm import tqdm

from halu.errors import HaluError
from halu.store.files import Location

RETRIES = 4
TIMEOUT = 30
PARALLEL = 16

# pooch would announce every picture, with the name of a temporary folder.
pooch.get_logger().setLevel(logging.WARNING)


def fetch(url: str, file: Location, show_progress: bool = True) -> None:
    """Download `url` to `file`, unless that file exists."""
    if not file.is_file():
        with _downloaded(url, show_progress) as download:
            file.write(download.read_bytes())


def fetch_all(site: str, names: Collection[str], folder: Location) -> None:
    """Download those of a site's files that `folder` lacks, several at a time."""
    if missing := sorted(set(names) - folder.files().keys()):
        with ThreadPoolExecutor(PARALLEL) as pool:
            done = pool.map(lambda name: fetch(f"{site}/{name}", folder / name, show_progress=False), missing)
            list(tqdm(done, "Fetching pictures", len(missing), disable=None))


def fetch_members(url: str, members: Collection[str], folder: Location) -> None:
    """Put these files of a zip or tar archive in `folder`, unless all are there. The archive is not kept."""
    if all((folder / member).is_file() for member in members):
        return
    unpacker = pooch.Unzip if url.endswith(".zip") else pooch.Untar
    with _downloaded(url, show_progress=True) as archive:
        for member in members:
            try:
                unpacker([member], extract_dir="unpacked")(str(archive), "download", None)
                content = (archive.parent / "unpacked" / member).read_bytes()
            except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError) as error:
                cause = "the archive has no such file" if isinstance(error, FileNotFoundError) else error
                raise HaluError(
                    f"halu cannot take {member} from {url}: {cause}. Run again, or give a copy as data.path."
                ) from error
            (folder / member).write(content)


@contextmanager
def _downloaded(url: str, show_progress: bool) -> Iterator[Path]:
    """Download `url` to a temporary file. A transfer that ends short of its declared length counts as failed."""
    downloader = pooch.HTTPDownloader(
        progressbar=show_progress and sys.stderr.isatty(),
        chunk_size=2**16,
        timeout=TIMEOUT,
        hooks={"response": _stop_if_refused},
    )
    with tempfile.TemporaryDirectory() as scratch:
        cache = pooch.Pooch(Path(scratch), "", {"download": None}, {"download": url}, retry_if_failed=RETRIES)
        try:
            download = cache.fetch("download", downloader=downloader)
        except (OSError, ValueError) as error:
            raise HaluError(
                f"halu cannot download {url}: {error}. Run again to resume with the files that are missing, "
                "or give a copy as data.path."
            ) from error
        yield Path(download)


def _stop_if_refused(response: requests.Response, **_: Any) -> None:
    """Raise an error that pooch does not retry, where the server's answer would only be the same again."""
    if response.status_code in (401, 403, 404, 410):
        response.close()
        raise OSError(f"HTTP Error {response.status_code}: {response.reason}")
