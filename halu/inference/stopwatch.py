"""Charging time to the passes that it was spent for."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def charged(seconds: dict[str, float], names: Iterable[str]) -> Iterator[None]:
    """Shared work is charged in full to each, so a pass's cost does not depend on what ran beside it."""
    start = time.monotonic()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    spent = time.monotonic() - start
    for name in names:
        seconds[name] = seconds.get(name, 0.0) + spent
