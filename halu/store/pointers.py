"""Pointers from examples to their rows in an artifact's segments, and reading through them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from halu.errors import HaluError
from halu.store.files import Location
from halu.store.parquet import read_parquet

READERS = 16


@dataclass
class RowPointers:
    """For each of N examples, a segment of one artifact and a row in it. Both are -1 where it has no row."""

    folder: Location
    segments: list[str]
    segment_N: np.ndarray
    row_N: np.ndarray
    errors: dict[int, str] = field(default_factory=dict)
    """Why an example failed, by its position, for the rows that record a failure. Only `Artifact.find` fills it."""

    @property
    def stored_N(self) -> np.ndarray:
        """Whether each example has a row."""
        return self.segment_N >= 0

    @property
    def used_segments(self) -> list[str]:
        """The names of the segments that at least one example points into."""
        return [self.segments[number] for number in np.unique(self.segment_N[self.stored_N])]

    @functools.cached_property
    def column_names(self) -> list[str]:
        """The artifact's columns, from the first segment that is pointed to."""
        for name in self.used_segments[:1]:
            with self._reading(name), (self.folder / name).open() as file:
                return pq.read_schema(file).names
        return []

    def take(self, positions: Any) -> "RowPointers":
        """Return the pointers of the examples at these positions."""
        return RowPointers(self.folder, self.segments, self.segment_N[positions], self.row_N[positions])

    def scan(self, columns: Sequence[str] | None) -> Iterator[tuple[np.ndarray, pa.Table]]:
        """Yield one segment at a time: the positions of the examples that point into it, and their rows."""
        stored_M = np.flatnonzero(self.stored_N)
        stored_M = stored_M[np.argsort(self.segment_N[stored_M], kind="stable")]
        parts = np.split(stored_M, np.flatnonzero(np.diff(self.segment_N[stored_M])) + 1) if len(stored_M) else []

        def read(positions: np.ndarray) -> tuple[np.ndarray, pa.Table]:
            with self._reading(name := self.segments[self.segment_N[positions[0]]]):
                return positions, read_parquet(self.folder / name, columns).take(self.row_N[positions])

        return read_ahead(read, parts)

    def values(self, column: str) -> pa.ChunkedArray:
        """Return one column in the examples' order. It is null for an example that has no row."""
        if not (parts := list(self.scan([column]))):
            return pa.chunked_array([pa.nulls(len(self.segment_N), pa.string())])
        order_N = np.full(len(self.segment_N), -1)
        order_N[np.concatenate([positions for positions, _ in parts])] = np.arange(self.stored_N.sum())
        return pa.concat_tables(table for _, table in parts)[column].take(pa.array(order_N, mask=order_N < 0))

    @contextmanager
    def _reading(self, segment: str) -> Iterator[None]:
        """Turn a failure to read this segment into a HaluError."""
        try:
            yield
        except (OSError, pa.ArrowInvalid) as error:
            raise HaluError(
                f"Cannot read {self.folder / segment}: {error}. If the file is damaged, delete it. "
                "Running the experiment again computes the rows that are missing."
            ) from error


def read_ahead(read: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Map `read` over the items in order, with a few reads in flight and no more than those in memory."""
    waiting = iter(items)
    with ThreadPoolExecutor(READERS) as pool:
        while batch := list(itertools.islice(waiting, READERS)):
            yield from pool.map(read, batch)
