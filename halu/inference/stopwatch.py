"""This module measures the time that each extra pass costs."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def charge_time(seconds: dict[str, float], names: Iterable[str]) -> Iterator[None]:
    """Add the time that the block takes to `seconds`, under each of these names.

    Shared work is charged in full to each pass, so a pass's cost does not depend on what ran beside it.
    """
    start = time.monotonic()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    spent = time.monotonic() - start
    for name in names:
        seconds[name] = seconds.get(name, 0.0) + spent
