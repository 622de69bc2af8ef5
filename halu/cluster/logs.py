"""Sending what Ray and its workers print to `WORKER_LOG`, from where it reaches the run's log and `--verbose`."""

import contextlib
import io
import logging
from typing import Any

from halu.progress import WORKER_LOG


class _Forward(logging.Handler):
    """Passes a logger's records on to `WORKER_LOG`."""

    def emit(self, record: logging.LogRecord) -> None:
        WORKER_LOG.handle(record)


class _LogStream(io.TextIOBase):
    """A text stream that logs what is written to it."""

    def write(self, text: str) -> int:
        if text.strip():
            WORKER_LOG.info(text.rstrip())
        return len(text)


def capture_logger(name: str) -> None:
    """Take over one of Ray's loggers. Call it after importing the part of Ray that sets the logger up."""
    logger = logging.getLogger(name)
    logger.handlers, logger.propagate = [_Forward()], False
    logger.setLevel(logging.INFO)


def captured_stdout() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which printed text is logged. Standard output is for data, and Tune and Train print there."""
    return contextlib.redirect_stdout(_LogStream())  # type: ignore[type-var]


def log_worker_output(source: str, line: str) -> None:
    """Log a line that a worker or a service of Ray has printed."""
    WORKER_LOG.info("(%s) %s", source, line)
