"""An artifact: all the rows that one recipe has produced, in whole, immutable Parquet segments."""

import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halu.store.files import Location
from halu.store.parquet import read_parquet, to_parquet, to_table
from halu.store.pointers import RowPointers, read_ahead
from halu.store.records import encode_record

# pyarrow and pandas pass over names that start with an underscore, so they read the folder as one table.
RECIPE, SCRATCH = "_recipe.json", "_scratch"


@dataclass(frozen=True)
class Artifact:
    """A folder of rows, each under a `key`. It only ever grows, so any number of runs can write to it at once.

    Where several segments hold one key, the segment whose name sorts first wins. Names begin with the time.
    """

    folder: Location
    recipe: dict[str, Any]
    """Everything besides its key that decides a row, including the version of the code that computes it."""
    schema: pa.Schema
    """The columns beside `key`, `error` and `seconds`."""

    @property
    def name(self) -> str:
        """The name of its folder: its kind, then the fingerprint of its recipe."""
        return self.folder.name

    @property
    def scratch(self) -> Location:
        """The folder for the partial work of rows that are being computed. `halu gc` deletes what a kill leaves."""
        return self.folder / SCRATCH

    def create(self) -> None:
        """Write the recipe into the folder, unless it is there already."""
        if not (self.folder / RECIPE).is_file():
            (self.folder / RECIPE).write(encode_record({"recipe": self.recipe}))

    def append(self, rows: Sequence[Mapping[str, Any]], tag: str = "") -> None:
        """Store these rows as one new segment. `keys_tagged` finds them again by their `tag`."""
        name = f"{time.time_ns():016x}-{tag}-{uuid.uuid4().hex[:8]}.parquet"
        (self.folder / name).write(to_parquet(to_table(rows, self.schema)))

    def segments(self) -> list[str]:
        """Return the names of the segments, with the one that wins a shared key first."""
        return [name for name in self.folder.files() if name.endswith(".parquet")]

    def find(self, keys: pa.Array) -> RowPointers:
        """Return where the row of each key lies. A key that is null or not stored gets no row."""
        distinct = pc.unique(keys).drop_null()
        segment_K, row_K = np.full((2, len(distinct) + 1), -1, np.int32)
        names, errors = self.segments() if len(distinct) else [], dict[int, str]()
        # One look-up serves many segments, since each builds a hash table of the wanted keys.
        for start, tables in _in_bundles(read_ahead(self._keys_of, names), max(len(distinct), 1 << 14)):
            sizes, stored = [len(table) for table in tables], pa.concat_tables(tables)
            wanted_R = pc.index_in(stored["key"], distinct).fill_null(-1).to_numpy()
            found_K, first_K = np.unique(wanted_R, return_index=True)
            new_K = (found_K >= 0) & (segment_K[found_K] < 0)
            found_K, first_K, starts_S = found_K[new_K], first_K[new_K], np.cumsum([0, *sizes])
            own_K = np.searchsorted(starts_S, first_K, "right") - 1
            segment_K[found_K], row_K[found_K] = start + own_K, first_K - starts_S[own_K]
            failed_K = stored["error"].is_valid().to_numpy()[first_K]
            errors |= zip(found_K[failed_K].tolist(), stored["error"].take(first_K[failed_K]).to_pylist(), strict=True)
        place_N = pc.index_in(keys, distinct).fill_null(-1).to_numpy()
        reasons = {at: errors[place_N[at]] for at in np.flatnonzero(np.isin(place_N, list(errors))).tolist()}
        return RowPointers(self.folder, names, segment_K[place_N], row_K[place_N], reasons)

    def keys_tagged(self, tag: str) -> set[str]:
        """Return the keys in the segments with this tag, so that a task that is retried skips what it has stored."""
        tables = read_ahead(self._keys_of, [name for name in self.segments() if f"-{tag}-" in name])
        return {key for table in tables for key in table["key"].to_pylist()}

    def _keys_of(self, segment: str) -> pa.Table:
        """Read a segment's keys and errors. A damaged segment counts as empty, so its rows are computed again."""
        try:
            return read_parquet(self.folder / segment, ["key", "error"])
        except (FileNotFoundError, pa.ArrowInvalid):
            return to_table([], pa.schema([])).select(["key", "error"])


def _in_bundles(tables: Iterable[pa.Table], rows: int) -> Iterator[tuple[int, list[pa.Table]]]:
    """Group consecutive tables into lists of about this many rows. Yield each list with its first table's number."""
    start, bundle, size = 0, [], 0
    for table in tables:
        bundle.append(table)
        if (size := size + len(table)) >= rows:
            yield start, bundle
            start, bundle, size = start + len(bundle), [], 0
    if bundle:
        yield start, bundle
