"""Everything that halu knows about format 1, which releases up to 0.2.1 wrote.

A format 1 artifact held one fixed set of examples: `_plan.json` listed the ids of each `shard-NNNNN.parquet`. Such
artifacts are never changed. Their runs are read in place, and their rows are copied when a new run can use them.
"""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from halu.progress import say
from halu.store.artifact import Artifact
from halu.store.files import Location
from halu.store.index import ExampleIndex
from halu.store.keys import content_key, input_key, output_key
from halu.store.parquet import full_schema, read_parquet, to_parquet
from halu.store.pointers import RowPointers, read_ahead
from halu.store.records import Record, fingerprint, read_record
from halu.store.store import Store

PLAN = "_plan.json"
VERSION = 1
"""The version of every recipe as format 1 computed it. Rows are reused for as long as a recipe keeps this version."""


def detector_card(card: Record) -> Record:
    """Convert a `detector.json` of format 1."""
    setup = dict(card["setup"])
    del setup["budgeted"]
    setup["model_info"] = setup.pop("shape")
    setup["labelled_spans"] = "object" if setup.pop("has_chair") else None
    return card | {"setup": setup}


def finalist_scores(scores: pa.Table) -> pa.Table:
    """Give the column that format 1 called `details` its present name."""
    return scores.rename_columns({"details": "spans"}) if "details" in scores.column_names else scores


def index_of(store: Store, artifacts: Mapping[str, str]) -> ExampleIndex:
    """Return the index of a format 1 collection, which points into its shards. `artifacts` names each role's."""
    old = {role: _OldArtifact(store.artifacts / name) for role, name in artifacts.items()}
    examples = pa.concat_tables(old["truth"].read(shard, ["id", "group"]) for shard in old["truth"].notes)
    index = ExampleIndex(examples, {role: artifact.pointers(examples["id"]) for role, artifact in old.items()})
    # Format 1 timed whole shards, not rows.
    index.known_seconds = {role: artifact.seconds_per_row for role, artifact in old.items()}
    return index


def has_outputs_for(store: Store, generations: Artifact) -> bool:
    """Return whether format 1 stored outputs of this recipe, which a run would copy."""
    return any(_OldArtifact(store.artifacts / name).holds_recipe_of(generations) for name in store.artifacts.folders())


def copy_reusable_rows(store: Store, generations: Artifact, derived: list[Artifact]) -> None:
    """Copy the outputs, states and extra passes that format 1 stored for these recipes into their artifacts.

    Each shard becomes one segment with a fixed name, so a copy that is killed goes on where it stopped, and a finished
    one is not repeated. Labels are not copied, since their rules have changed.
    """
    everything = [_OldArtifact(store.artifacts / name) for name in store.artifacts.folders()]
    for old in (old for old in everything if old.holds_recipe_of(generations)):
        source = _Generations(old, _OldArtifact(store.artifacts / old.spec["data"]))
        copied = source.copy(old, generations)
        for artifact in derived:
            for other in (other for other in everything if other.holds_recipe_of(artifact, old)):
                samples = [each for each in everything if each.kind == "samples" and each.made_from(old)]
                source.copy(other, artifact, samples[0] if "nli" in other.spec else None)
        if copied:
            say(f"Reusing {copied:,} outputs that an earlier release of halu stored, with their states.")


@dataclass
class _OldArtifact:
    """A folder of the store, read as a format 1 artifact."""

    folder: Location

    @property
    def kind(self) -> str:
        return self.folder.name.rpartition("-")[0]

    @functools.cached_property
    def spec(self) -> Record:
        """The settings that format 1 named the artifact by. It is empty for a folder of another format."""
        return (read_record(self.folder / PLAN) or {}).get("spec", {})

    @functools.cached_property
    def notes(self) -> dict[str, Record]:
        """The metadata of each whole shard, by file name: `rows`, `seconds`, `digest` and its upstream's `basis`."""

        def note(name: str) -> Record | None:
            try:
                with (self.folder / name).open() as file:
                    metadata = pq.read_metadata(file)
            except pa.ArrowInvalid:
                return None
            return json.loads(metadata.metadata[b"halu"]) | {"rows": metadata.num_rows}

        names = [name for name in self.folder.files() if name.endswith(".parquet")]
        return {name: found for name, found in zip(names, read_ahead(note, names), strict=True) if found}

    @property
    def seconds_per_row(self) -> float:
        seconds, rows = (sum(note.get(key, 0) for note in self.notes.values()) for key in ("seconds", "rows"))
        return seconds / max(rows, 1)

    def read(self, shard: str, columns: list[str] | None = None) -> pa.Table:
        return read_parquet(self.folder / shard, columns)

    def pointers(self, ids: pa.ChunkedArray) -> RowPointers:
        """Return where each of these ids lies among the shards."""
        shards = list(self.notes)
        tables = list(read_ahead(lambda shard: self.read(shard, ["id"]), shards))
        stored = pa.chunked_array([chunk for table in tables for chunk in table["id"].chunks], pa.string())
        place_N = pc.index_in(ids, stored).fill_null(-1).to_numpy()
        # The last entry of each serves the examples that have no row.
        segment_M = np.concatenate([*(np.full(len(table), at) for at, table in enumerate(tables)), [-1]])
        row_M = np.concatenate([*(np.arange(len(table)) for table in tables), [-1]])
        return RowPointers(self.folder, shards, segment_M[place_N], row_M[place_N])

    def made_from(self, generations: "_OldArtifact") -> bool:
        """Return whether its rows were computed from these old generations."""
        return self.spec.get("generations") == generations.folder.name

    def holds_recipe_of(self, artifact: Artifact, generations: "_OldArtifact | None" = None) -> bool:
        """Whether these rows are what the recipe would compute, and were made from these old generations."""
        if self.kind != artifact.name.rpartition("-")[0] or not self.spec:
            return False
        unset = [key for key in ("reply_start", "processor") if not self.spec.get(key)]
        recipe = {key: value for key, value in self.spec.items() if key not in ("data", "generations", *unset)}
        wanted = {key: value for key, value in artifact.recipe.items() if key not in ("generations", "samples")}
        same = fingerprint(recipe | {"version": VERSION}) == fingerprint(wanted)
        return same and (generations is None or self.made_from(generations))


@dataclass
class _Generations:
    """An old artifact of generations with its inputs, from which the keys of format 2 are worked out."""

    outputs: _OldArtifact
    inputs: _OldArtifact

    def copy(self, old: _OldArtifact, new: Artifact, samples: _OldArtifact | None = None) -> int:
        """Copy the shards that `new` lacks, and count their rows. An NLI pass gives the `samples` that it judged."""
        present, count = set(new.segments()), 0
        prefix = f"{0:016x}-{old.folder.name.rpartition('-')[2]}-"
        if all(prefix + name in present for name in old.folder.files() if name.endswith(".parquet")):
            return 0
        new.create()
        upstream = None if old is self.outputs else samples or self.outputs
        for shard, note in old.notes.items():
            if prefix + shard not in present and self._is_current(shard, note, upstream):
                table = self._rekeyed(old.read(shard), new, note, samples and samples.read(shard))
                (new.folder / (prefix + shard)).write(to_parquet(table))
                count += len(table)
        return count

    def _is_current(self, shard: str, note: Record, upstream: _OldArtifact | None) -> bool:
        """Whether a shard was made from the text that is stored now, and not from one that was since redone."""
        if upstream is None:
            return True
        above = upstream.notes.get(shard)
        further = None if upstream is self.outputs else self.outputs
        return above is not None and above["digest"] == note["basis"] and self._is_current(shard, above, further)

    def _rekeyed(self, table: pa.Table, new: Artifact, note: Record, samples: pa.Table | None) -> pa.Table:
        """Return a shard's good rows in the new artifact's schema, with content keys in place of ids."""
        table = table.filter(pc.field("error").is_null() & pc.field("id").isin(pa.array(self._keys, pa.string())))
        ids = table["id"].to_pylist()
        inputs, outputs = ([self._keys[id][side] for id in ids] for side in (0, 1))
        added: dict[str, Any] = {"key": outputs, "seconds": [note.get("seconds", 0) / note["rows"]] * len(ids)}
        if "token_ids" in table.column_names:
            added |= {"key": inputs, "output_key": outputs}
        elif (drawn := table if "samples" in table.column_names else samples) is not None:
            texts = dict(zip(drawn["id"].to_pylist(), drawn["samples"].to_pylist(), strict=True))
            keys = [output_key(key, [texts[id]]) for id, key in zip(ids, outputs, strict=True)]
            added["output_key" if drawn is table else "key"] = keys
        schema = full_schema(new.schema)
        return pa.table([added[name] if name in added else table[name] for name in schema.names], schema=schema)

    @functools.cached_property
    def _keys(self) -> dict[str, tuple[str, str]]:
        """The input key and the output key of each example that has an output, by id."""
        inputs = {}
        for row in self._rows(self.inputs):
            picture = row["image"] and content_key(row["image"])
            inputs[row["id"]] = input_key(row["question"], row["context"], picture, row["output"])
        return {
            row["id"]: (key, output_key(key, [row["token_ids"], row["text"]]))
            for row in self._rows(self.outputs)
            if (key := inputs.get(row["id"]))
        }

    @staticmethod
    def _rows(artifact: _OldArtifact) -> Iterator[Record]:
        """Yield an old artifact's rows that have no error."""
        return (row for shard in artifact.notes for row in artifact.read(shard).to_pylist() if not row["error"])
