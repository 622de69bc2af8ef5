"""A run's index: its examples, with the stored row that each one uses in each artifact."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halu.errors import HaluError
from halu.store.keys import content_key
from halu.store.parquet import read_parquet, to_parquet
from halu.store.pointers import RowPointers
from halu.store.store import Store


@dataclass
class ExampleIndex:
    """The examples of one model on one data set. It holds no text and no states, only where they lie.

    A run saves its index, so it keeps the rows that it used, whatever other runs add to the same artifacts.
    """

    examples: pa.Table
    """A row per example, with at least `id` and `group`."""
    pointers: dict[str, RowPointers] = field(default_factory=dict)
    """By the role of their artifact in the run, such as `generations`, `states_15` or `labels`."""
    known_seconds: dict[str, float] = field(default_factory=dict)
    """The time per row of the artifacts that have no `seconds` column, by role."""

    def __len__(self) -> int:
        return len(self.examples)

    def __reduce__(self) -> Any:
        return ExampleIndex, (self.examples, self.pointers)

    def take(self, positions: Any) -> "ExampleIndex":
        """Return the index of the examples at these positions."""
        positions = np.asarray(positions, np.int64)
        return ExampleIndex(self.examples.take(positions), {r: p.take(positions) for r, p in self.pointers.items()})

    def select(self, ids: Sequence[str]) -> "ExampleIndex":
        """Return the index of the examples with these ids, in this order."""
        return self.take([self._position_of[id] for id in ids])

    def read(self, role: str, columns: Sequence[str]) -> list[dict[str, Any]]:
        """Return these columns of one artifact, as a dictionary per example. Without a row its values are None."""
        rows: list[dict[str, Any]] = [dict.fromkeys(columns)] * len(self)
        for positions, table in self.pointers[role].scan(columns) if role in self.pointers else ():
            for position, row in zip(positions.tolist(), table.to_pylist(), strict=True):
                rows[position] = row
        return rows

    def scan(self, role: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield these columns of one artifact, with each example's `id`, a segment at a time."""
        for positions, table in self.pointers[role].scan(columns):
            ids = self.examples["id"].take(positions)
            yield table.set_column(0, "id", ids) if "id" in table.column_names else table.add_column(0, "id", ids)

    def role_of(self, column: str) -> str | None:
        """Return the role of the artifact that holds this column. A label comes before the truth that it is from."""
        roles = sorted(self.pointers, key=lambda role: role in ("truth", "found"))
        return next((role for role in roles if column in self.pointers[role].column_names), None)

    def seconds_per_row(self, role: str) -> float:
        """Return the mean time that one worker spent on a row of this artifact."""
        if role in self.known_seconds:
            return self.known_seconds[role]
        return pc.mean(self.pointers[role].values("seconds").cast(pa.float64())).as_py() or 0.0

    def save(self, store: Store) -> str:
        """Write the index to the store under a hash of its content, and return its file name."""
        table = self.examples.select(["id", "group"])
        for role, pointers in self.pointers.items():
            used, missing_N = pointers.used_segments, ~pointers.stored_N
            renumbered_N = np.searchsorted(np.unique(pointers.segment_N[~missing_N]), pointers.segment_N)
            segments = pa.DictionaryArray.from_arrays(
                pa.array(renumbered_N, pa.int32(), missing_N), pa.array(used, "str")
            )
            table = table.append_column(f"{role}_segment", segments)
            table = table.append_column(f"{role}_row", pa.array(pointers.row_N, pa.int32(), missing_N))
        content = to_parquet(table)
        (store.indexes / (name := f"{content_key(content)}.parquet")).create(content)
        return name

    @staticmethod
    def load(store: Store, name: str, artifacts: dict[str, str]) -> "ExampleIndex":
        """Read a saved index. `artifacts` names the artifact of each role."""
        try:
            table = read_parquet(store.indexes / name)
        except (OSError, pa.ArrowInvalid) as error:
            raise HaluError(
                f"Cannot read {store.indexes / name}: {error}. Delete the file, and run the experiment again."
            ) from error
        pointers = {}
        for role in (role for role in artifacts if f"{role}_row" in table.column_names):
            segments = table[f"{role}_segment"].unify_dictionaries().combine_chunks()
            segment_N, row_N = (part.fill_null(-1).to_numpy() for part in (segments.indices, table[f"{role}_row"]))
            folder = store.artifacts / artifacts[role]
            pointers[role] = RowPointers(folder, segments.dictionary.to_pylist(), segment_N, row_N)
        return ExampleIndex(table.select(["id", "group"]), pointers)

    @functools.cached_property
    def _position_of(self) -> dict[str, int]:
        """Each example's position in the index, by id."""
        return {id: position for position, id in enumerate(self.examples["id"].to_pylist())}
