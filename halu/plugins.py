"""This module loads a user's own code, which an experiment names as `FILE.py:NAME`."""

import hashlib
import importlib.util
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halu.errors import HaluError, suggestion


def names_a_plugin(reference: str) -> bool:
    """Return whether a setting has the form `FILE.py:NAME`."""
    return reference.rpartition(":")[0].endswith(".py")


@dataclass(frozen=True)
class Plugin:
    """A plugin is one name in a user's Python file. It holds the file's text, so it loads on any machine."""

    path: str
    name: str
    source: str

    @staticmethod
    def read(reference: str) -> "Plugin":
        """Read the file of a `FILE.py:NAME` reference, without running it."""
        path, _, name = reference.rpartition(":")
        if not Path(path).is_file():
            raise HaluError(
                f"halu cannot load {name}, because there is no file {path} on this machine. Check the path."
            )
        try:
            return Plugin(path, name, importlib.util.decode_source(Path(path).read_bytes()))
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            raise HaluError(f"The file {path} cannot be read as Python source: {error}") from None

    def __str__(self) -> str:
        return f"{Path(self.path).name}:{self.name}"

    def load(self) -> Any:
        """Return the object that the plugin names. The file's text runs once in each process."""
        module = self._module()
        if not hasattr(module, self.name):
            own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise HaluError(f"The file {self.path} defines no {self.name!r}. {suggestion(self.name, own)}")
        return getattr(module, self.name)

    @contextmanager
    def reporting_errors(self, what_failed: str) -> Iterator[None]:
        """Turn an exception of the user's code into a HaluError that opens with `what_failed` and gives the line."""
        try:
            yield
        except (Exception, SystemExit) as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.path]
            place = f" (line {lines[-1]} of {self.path})" if lines else ""
            # The cause is dropped: its class may be the user's own, which another process could not unpickle.
            raise HaluError(
                f"{what_failed}: {type(error).__name__}: {error}{place}. Correct it, and run the command again."
            ) from None

    def _module(self) -> types.ModuleType:
        """Run the text as a module. Its name is a hash, so no other file's or earlier edit's code can stand in."""
        name = "halu_plugin_" + hashlib.sha256(f"{self.path}\n{self.source}".encode()).hexdigest()[:16]
        if name not in sys.modules:
            # A dataclass looks its module up while it is being defined.
            sys.modules[name] = module = types.ModuleType(name)
            module.__file__ = self.path
            try:
                with self.reporting_errors(f"The file {self.path} failed to load"):
                    exec(compile(self.source, self.path, "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]
