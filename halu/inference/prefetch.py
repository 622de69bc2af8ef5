"""This module prepares inputs in background threads, so that the model does not wait for images to be decoded."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 4


def prefetch_map(function: Callable[[Item], Result], items: Sequence[Item], ahead: int) -> Iterator[Result]:
    """Yield `function` of each item in order, while threads work on at most `ahead` of the items that follow."""
    with ThreadPoolExecutor(min(ahead, MAX_THREADS)) as pool:
        pending = deque(pool.submit(function, item) for item in items[:ahead])
        for item in items[ahead:]:
            pending.append(pool.submit(function, item))
            yield pending.popleft().result()
        yield from (future.result() for future in pending)
