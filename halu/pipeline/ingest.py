"""The first stage: key a data set's examples, and copy the new ones into the store.

After it, no stage and no node needs the user's files.
"""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halu.cluster.resources import Cluster
from halu.datasets.duplicates import merge_copies
from halu.datasets.example import Example
from halu.datasets.sources import DataConfig, iter_examples
from halu.labels.rules import LabelConfig, Labeller
from halu.pipeline.pictures import hash_pictures, pictures_artifact, store_pictures
from halu.pipeline.spool import ExampleSpool
from halu.progress import say
from halu.store.artifact import Artifact
from halu.store.files import locate
from halu.store.index import ExampleIndex
from halu.store.keys import content_key, input_key
from halu.store.store import Store
from halu.tasks import Task

TEXTS = pa.list_(pa.string())
INPUTS = pa.schema({"question": pa.string(), "context": pa.string(), "output": pa.string()})
TRUTH = pa.schema(
    {"objects": TEXTS, "captions": TEXTS, "answers": TEXTS, "wrong_answers": TEXTS, "hallucinated": pa.bool_()}
)
KEYS = pa.schema(dict.fromkeys(("id", "group", "input_key", "truth_key"), pa.string()))


@dataclass
class Dataset:
    """One entry of an experiment's `data`. Every model of the experiment shares it."""

    name: str
    examples: ExampleSpool
    labeller: Labeller
    artifacts: dict[str, Artifact]
    """What the model is shown, and what is true. They are apart so that a corrected label generates nothing again."""
    errors: dict[int, str] = field(default_factory=dict)
    """Why an example's picture cannot be used, by the example's position."""
    _index: ExampleIndex | None = None

    @staticmethod
    def read(config: DataConfig, task: Task, labels: LabelConfig, store: Store) -> "Dataset":
        """Read the examples, and choose their label rule. No picture is opened, and nothing is stored."""
        examples = ExampleSpool(iter_examples(config, task, store.downloads))
        if config.path and len(examples) == config.limit:
            say(f"Taking the first {config.limit:,} examples of {config.path}. Set data.limit=null to take them all.")
        folder = config.path is not None and locate(config.path).is_folder()
        bare_photos = folder and all(example.objects is None for example in examples)
        artifacts = {"pictures": pictures_artifact(store)} if task.takes_image else {}
        artifacts |= {"inputs": store.artifact("inputs", 1, INPUTS), "truth": store.artifact("truth", 1, TRUTH)}
        return Dataset(
            data_name(config), examples, Labeller.for_examples(labels, task, examples, bare_photos), artifacts
        )

    def ingest(self, cluster: Cluster, dry_run: bool = False) -> ExampleIndex:
        """Store the examples, and return a new index of them with `input_key`, `truth_key` and `picture_key`.

        The keys are null for an example whose picture cannot be used. A `dry_run` stores nothing.
        """
        if self._index is None:
            picture_keys = self._ingest_pictures(cluster, dry_run) if "pictures" in self.artifacts else None
            self._index = index = ExampleIndex(self._keys(picture_keys))
            if picture_keys is not None:
                index.pointers["pictures"] = self.artifacts["pictures"].find(picture_keys)
                index.examples = index.examples if dry_run else _with_copies_grouped(index)
            for role, column in (("inputs", "input_key"), ("truth", "truth_key")):
                keys = index.examples[column].combine_chunks()
                if not dry_run:
                    self._store_text(self.artifacts[role], keys)
                index.pointers[role] = self.artifacts[role].find(keys)
        return ExampleIndex(self._index.examples, dict(self._index.pointers))

    def _ingest_pictures(self, cluster: Cluster, dry_run: bool) -> pa.Array:
        """Store the pictures, note the bad ones in `errors`, and return each example's picture key."""
        number_of: dict[str, int] = {}
        picture_N = np.fromiter((number_of.setdefault(e.image or "", len(number_of)) for e in self.examples), int)
        uris = list(number_of)
        keys, errors = hash_pictures(cluster, uris, dry_run)
        if not dry_run:
            store_pictures(cluster, uris, keys)
            stored = self.artifacts["pictures"].find(keys)
            changed = dict.fromkeys(np.flatnonzero(~stored.stored_N).tolist(), "the file changed while halu read it")
            errors = changed | stored.errors | errors
        bad_N = np.isin(picture_N, list(errors))
        for at in np.flatnonzero(bad_N).tolist():
            self.errors[at] = f"{uris[picture_N[at]].rpartition('/')[2]}: {errors[picture_N[at]]}"
        return keys.take(pa.array(picture_N, mask=bad_N))

    def _keys(self, picture_keys: pa.Array | None) -> pa.Table:
        """Return a table of each example's id, group and keys."""
        parts, start = [], 0
        for batch in self.examples.batches():
            pictures = [None] * len(batch) if picture_keys is None else picture_keys[start:][: len(batch)].to_pylist()
            rows = [
                {"id": e.id, "group": e.group} | ({} if at in self.errors else _keys_of(e, picture))
                for at, (e, picture) in enumerate(zip(batch, pictures, strict=True), start)
            ]
            parts.append(pa.Table.from_pylist(rows, KEYS))
            start += len(batch)
        table = pa.concat_tables(parts)
        return table if picture_keys is None else table.append_column("picture_key", picture_keys)

    def _store_text(self, artifact: Artifact, keys: pa.Array) -> None:
        """Append the first example of each key that the artifact lacks."""
        first_N = pc.index_in(keys, keys).to_numpy() == np.arange(len(keys))
        todo_N, start = first_N & np.asarray(keys.is_valid()) & ~artifact.find(keys).stored_N, 0
        if not todo_N.any():
            return
        artifact.create()
        for batch in self.examples.batches():
            own_M, own_keys = np.flatnonzero(todo_N[start:][: len(batch)]), keys[start:][: len(batch)].to_pylist()
            if rows := [{"key": own_keys[at]} | _fields(batch[at], artifact.schema) for at in own_M]:
                artifact.append(rows)
            start += len(batch)


def data_name(config: DataConfig) -> str:
    """Return what the results call a data set."""
    return config.name or config.source or PurePosixPath(config.path or "").name.partition(".")[0]


def _fields(example: Example, schema: pa.Schema) -> dict[str, Any]:
    """Return the example's values for the schema's columns, leaving out those that it lacks."""
    return {name: value for name in schema.names if (value := getattr(example, name)) is not None}


def _keys_of(example: Example, picture_key: str | None) -> dict[str, str]:
    """Return the keys of the example's input and of its ground truth."""
    return {
        "input_key": input_key(example.question, example.context, picture_key, example.output),
        "truth_key": content_key(_fields(example, TRUTH)),
    }


def _with_copies_grouped(index: ExampleIndex) -> pa.Table:
    """Return the examples with all copies of one picture in one group, and say how many copies there were."""
    pictures, groups = index.pointers["pictures"], index.examples["group"].to_pylist()
    readable_M = np.flatnonzero(pictures.stored_N)
    signatures = pictures.take(readable_M).values("signature").to_pylist()
    if not (renamed := merge_copies([groups[at] for at in readable_M], signatures) if signatures else {}):
        return index.examples
    say(f"Found {len(renamed):,} duplicate pictures. Each stays with its original, on one side of the split.")
    return index.examples.set_column(1, "group", pa.array([renamed.get(group, group) for group in groups]))
