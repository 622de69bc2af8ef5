"""A run's log: halu's own messages with Ray's and the workers' output, kept in the store beside the run."""

import logging
import sys
import tempfile
import threading
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from halu.errors import HaluError
from halu.progress import MESSAGES, WORKER_LOG
from halu.store.files import Location

UPLOAD_SECONDS = 30


class RunLog:
    """A context manager that gathers the log. With `verbose`, Ray's part also goes to standard error."""

    def __init__(self, verbose: bool) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="halu-log-")
        self._path = Path(self._scratch.name, "log")
        self._file = logging.FileHandler(self._path, encoding="utf-8", errors="replace")
        self._file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        self._handlers: list[tuple[logging.Logger, logging.Handler]] = [
            (MESSAGES, self._file),
            (WORKER_LOG, self._file),
        ]
        self._handlers += [(WORKER_LOG, logging.StreamHandler(sys.stderr))] if verbose else []
        self._target: Location | None = None
        self._ended = threading.Event()
        self._uploader = threading.Thread(target=self._upload_until_ended, daemon=True)

    def __enter__(self) -> "RunLog":
        for logger, handler in self._handlers:
            logger.addHandler(handler)
        self._uploader.start()
        return self

    def keep_in(self, folder: Location) -> None:
        """From now on, copy the log into this folder every half minute, and when the run ends."""
        self._target = folder / "logs" / f"{datetime.now(UTC):%Y-%m-%dT%H-%M-%S.%f}.log"

    def __exit__(self, *error: Any) -> None:
        if error[0]:
            MESSAGES.error("The run stopped.", exc_info=error)
        self._ended.set()
        self._uploader.join()
        for logger, handler in self._handlers:
            logger.removeHandler(handler)
            handler.close()
        self._scratch.cleanup()

    def _upload_until_ended(self) -> None:
        """Copy the log to the store whenever it has grown, until the run ends."""
        uploaded, ended = 0, False
        while not ended:
            ended = self._ended.wait(UPLOAD_SECONDS)
            # A store that cannot be written to is the run's error to report, not the log's.
            with suppress(HaluError):
                if self._target and len(content := self._path.read_bytes()) > uploaded:
                    self._target.write(content)
                    uploaded = len(content)
