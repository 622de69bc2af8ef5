"""The rows that a detector sees: some examples' columns, joined by id and read only when they are asked for."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from halu.errors import HaluError
from halu.store.index import ExampleIndex
from halu.store.parquet import holds_floats, to_arrays

CACHE_BYTES = 2 << 30
LABEL_COLUMNS = (
    "hallucinated",
    "chair_i",
    "mentions",
    "present",
    "objects",
    "captions",
    "answers",
    "wrong_answers",
)


class Source(Protocol):
    """Somewhere that columns come from: the store, or rows in memory."""

    def values(self, column: str, ids: Sequence[str]) -> list[Any]:
        """Return the column's value for each of these ids, in their order."""

    def stream(self, column: str, ids: Sequence[str]) -> Iterable[tuple[str, Any]]:
        """Yield at least these ids, each with its value, in any order and without holding the whole column."""


class StoredColumns:
    """The columns of a run's artifacts, by example id. The most recently read stay in memory, up to a budget."""

    def __init__(self, index: ExampleIndex) -> None:
        self.index = index
        self._cache: OrderedDict[str, tuple[dict[str, Any], int]] = OrderedDict()

    def __reduce__(self) -> Any:
        return StoredColumns, (self.index,)

    def values(self, column: str, ids: Sequence[str]) -> list[Any]:
        if column == "image":
            # Pictures are large, so only those that are asked for are read. A text task has none.
            return [row[column] for row in self.index.select(ids).read(self.index.role_of(column) or "", [column])]
        by_id, size = self._cache.pop(column) if column in self._cache else self._read(column)
        while self._cache and size + sum(used for _, used in self._cache.values()) > CACHE_BYTES:
            self._cache.popitem(last=False)
        self._cache[column] = by_id, size
        return [by_id[id] for id in ids]

    def stream(self, column: str, ids: Sequence[str] | None) -> Iterator[tuple[str, Any]]:
        index = self.index if ids is None else self.index.select(ids)
        for table in [index.examples] if column == "group" else index.scan(self._role_of(column), [column]):
            cells = table[column]
            values = to_arrays(cells) if holds_floats(cells.type) else cells.to_pylist()
            yield from zip(table["id"].to_pylist(), values, strict=True)

    def artifacts_holding(self, columns: Iterable[str]) -> list[str]:
        """Return the names of the artifacts that hold these columns."""
        roles = set(map(self.index.role_of, columns))
        return sorted(pointers.folder.name for role, pointers in self.index.pointers.items() if role in roles)

    def _read(self, column: str) -> tuple[dict[str, Any], int]:
        """Read a whole column, and return its values by id with their size in bytes."""
        by_id = dict(self.stream(column, None))
        return by_id, sum(getattr(value, "nbytes", 0) for value in by_id.values())

    def _role_of(self, column: str) -> str:
        """Return the role of the artifact that holds a column. Raises HaluError if none does."""
        if (role := self.index.role_of(column)) is None:
            raise HaluError(f"The column {column} was not collected. Add it to the detector's `needs`.")
        return role


class HeldColumns:
    """A `Source` of rows in memory, which are dictionaries with an `id`."""

    def __init__(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self.by_id = {row["id"]: row for row in rows}

    def values(self, column: str, ids: Sequence[str]) -> list[Any]:
        return [self.by_id[id][column] for id in ids]

    def stream(self, column: str, ids: Sequence[str]) -> Iterator[tuple[str, Any]]:
        return zip(ids, self.values(column, ids), strict=True)


@dataclass(frozen=True)
class Rows:
    """Some examples, such as the training rows. `rows[column]` gives a column's values in their order.

    Rows that are not `labelled` raise PermissionError when asked for a label or for ground truth.
    """

    source: Source
    ids: Sequence[str]
    labelled: bool = True

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, column: str) -> list[Any]:
        """Return one value per row. Vectors, and lists of vectors, are arrays that must not be written to."""
        return self.source.values(self._allowed(column), self.ids)

    def reduce(self, column: str, keep: Callable[[int, Any], Any]) -> list[Any]:
        """Return `keep(row number, value)` for each row, for a column too large to hold, such as per-token states."""
        place = {id: row for row, id in enumerate(self.ids)}
        kept = {
            id: keep(place[id], value)
            for id, value in self.source.stream(self._allowed(column), self.ids)
            if id in place
        }
        return [kept[id] for id in self.ids]

    def __add__(self, other: "Rows") -> "Rows":
        return replace(self, ids=[*self.ids, *other.ids])

    def matrix(self, *columns: str) -> np.ndarray:
        """Return these columns side by side, as a new float32 array with a row for each example."""
        parts = [np.asarray(self[column], dtype=np.float32).reshape(len(self), -1) for column in columns]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    @property
    def labels(self) -> np.ndarray:
        """The label of each row: 1 for a hallucinated output, and 0 for a faithful one."""
        return np.asarray(self["hallucinated"], dtype=np.int64)

    def take(self, indices: Any) -> "Rows":
        """Return the rows at these positions."""
        return replace(self, ids=[self.ids[index] for index in indices])

    def blind(self) -> "Rows":
        """Return the same rows with their labels hidden."""
        return replace(self, labelled=False)

    def _allowed(self, column: str) -> str:
        """Return the column's name, or raise PermissionError if it is a label that these rows hide."""
        if column in LABEL_COLUMNS and not self.labelled:
            raise PermissionError(f"these rows are for scoring, and do not show their {column}")
        return column
