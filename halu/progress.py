"""Messages and progress bars for the user, which go to standard error."""

import logging
import sys
from typing import Any

from tqdm import tqdm

MESSAGES = logging.getLogger("halu.messages")
"""What halu has told the user. A run keeps it in its log."""
WORKER_LOG = logging.getLogger("halu.workers")
"""What Ray and its workers print. A run keeps it in its log, and `--verbose` shows it."""
for _logger in (MESSAGES, WORKER_LOG):
    _logger.setLevel(logging.INFO)
    _logger.addHandler(logging.NullHandler())
    _logger.propagate = False


def say(message: str) -> None:
    """Print a message above any progress bar."""
    MESSAGES.info(message)
    tqdm.write(message, file=sys.stderr)


def bar(title: str, total: int | None, done: int = 0, unit: str = "row") -> Any:
    """Return a progress bar. Into a file it writes a line every 20 seconds.

    It shows the percentage done and the time left, or only the count so far if `total` is None.
    """
    terminal = sys.stderr.isatty()
    layout = "{desc}: {percentage:3.0f}%|{bar:20}| {n_fmt}/{total_fmt} {unit}s, {elapsed} gone, {remaining} left"
    if total is None:
        layout = "{desc}: {n_fmt} {unit}s, {elapsed} gone"
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        unit=unit,
        file=sys.stderr,
        smoothing=0,
        mininterval=0.5 if terminal else 20,
        bar_format=layout + ("" if terminal else "\n"),
    )
