"""This module orders work and groups it into batches that need little padding."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from halu.inference.interfaces import Request

# A batch with BUSY_SHARE of its token budget refuses an item that is shorter than LEAST_FILL of its longest.
LEAST_FILL, BUSY_SHARE = 0.85, 1 / 24


def batch_by_tokens(
    items: Iterable[Any],
    length: Callable[[Any], int],
    max_tokens: int,
    computed: Callable[[Any], int] | None = None,
    busy_share: float = BUSY_SHARE,
) -> Iterator[list[Any]]:
    """Yield the items in order, in batches that hold at most `max_tokens` once padded, or a single item.

    Args:
        items: The things to batch.
        length: A function that gives the number of tokens that an item holds in memory.
        max_tokens: The token budget of a batch.
        computed: A function that gives the number of tokens that are run for an item. With it, a batch ends early
            rather than take an item that needs much padding. This suits items that come longest first.
        busy_share: The share of `max_tokens` that keeps the device busy. A smaller batch never ends early.
    """
    batch: list[Any] = []
    widest = longest = 0
    for item in items:
        run = computed(item) if computed else 0
        full = max(widest, length(item)) * (len(batch) + 1) > max_tokens
        padded = run < LEAST_FILL * longest and len(batch) * longest >= busy_share * max_tokens
        if batch and (full or padded):
            yield batch
            batch, widest, longest = [], 0, 0
        batch.append(item)
        widest, longest = max(widest, length(item)), max(longest, run)
    if batch:
        yield batch


def in_batching_order(requests: Iterable[Request]) -> list[Request]:
    """Sort requests so that those with the same passage or image are neighbours, and the longest come first.

    Neighbours share a prefill, batches need little padding, and the decoding KV cache is allocated once.
    """
    return sorted(
        requests, key=lambda r: (-len(r.context or ""), r.context or "", r.image or b"", -len(r.question or ""))
    )
