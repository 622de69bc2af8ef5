"""A collection's labelled rows, split for the detectors that all share them."""

from dataclasses import asdict, dataclass

import numpy as np

from halu.errors import HaluError
from halu.evaluation.splits import Split, check_sizes, split
from halu.pipeline.collection import Collection
from halu.store.index import ExampleIndex
from halu.store.records import fingerprint
from halu.store.rows import Rows, StoredColumns


@dataclass
class LabelledSplits:
    """The training, validation, calibration and test rows of one collection."""

    columns: StoredColumns
    split: Split
    upstream_digest: str
    """A hash of the outputs, their labels, their groups and the split. A sweep is redone when it changes."""
    labels: str
    """Where the labels come from, as the results state it."""

    def rows(self, side: str) -> Rows:
        """Return one side's rows. Test and calibration rows never show a detector their labels."""
        return Rows(self.columns, getattr(self.split, side), labelled=side in ("train", "validation"))


def labelled_splits(collection: Collection, budget: int | None, seed: int | None = None) -> LabelledSplits:
    """Split the labelled examples, with at most `budget` training rows. Raises HaluError if a side is unusable.

    `seed` is by default the experiment's first.
    """
    experiment, labels, examples = collection.experiment, collection.labels(), collection.index.examples
    columns = (examples["id"].to_pylist(), examples["group"].to_pylist(), collection.label_keys.to_pylist())
    labelled = {id: (group, key, labels[id]) for id, group, key in zip(*columns, strict=True) if id in labels}
    seed = experiment.all_seeds[0] if seed is None else seed
    sides = split({id: group for id, (group, _, _) in labelled.items()}, experiment.split, seed, budget)
    for side in ("train", "validation"):
        own = {id: labels[id] for id in getattr(sides, side)}
        check_both_classes(collection, own, f"the {side} rows of {_title(collection, seed)}", ", or change split.*")
    if not sides.test:
        check_both_classes(collection, {}, f"the test rows of {collection.title}", ", or raise split.test")
    digest = fingerprint([collection.artifacts["labels"].name, labelled, asdict(sides)])
    index = ExampleIndex(examples.select(["id", "group"]), dict(collection.index.pointers))
    return LabelledSplits(StoredColumns(index), sides, digest, collection.data.labeller.source)


def check_split_sizes(collection: Collection) -> None:
    """Refuse, before the model runs, a split that would leave too few rows on a side."""
    examples, experiment = collection.index.examples.filter(collection.good_N), collection.experiment
    groups = dict(zip(examples["id"].to_pylist(), examples["group"].to_pylist(), strict=True))
    for seed in experiment.all_seeds:
        check_sizes(groups, experiment.split, seed, _title(collection, seed))


def _title(collection: Collection, seed: int) -> str:
    """Return what a message calls one seed's split of a collection."""
    return f"{collection.title} with seed {seed}" if collection.experiment.seeds else collection.title


def check_both_classes(collection: Collection, labels: dict[str, bool], where: str, remedy: str = "") -> None:
    """Refuse labels of one class, and show a few outputs, since a wrong prompt or column is the usual cause."""
    if len(set(labels.values())) > 1:
        return
    kind = "hallucinated" if any(labels.values()) else "faithful"
    found = f"all {len(labels)} are {kind}" if labels else "no output has a label"
    index = collection.index
    shown = index.select(list(labels)[:3]) if labels else index.take(np.flatnonzero(collection.good_N)[:3])
    outputs = zip(shown.examples["id"].to_pylist(), shown.read("generations", ["text"]), strict=True)
    raise HaluError(
        f"The labels of {where} are of one class: {found}. A detector needs both classes. "
        f"Check the prompt and the label rule against these outputs, use more examples{remedy}."
        + "".join(f"\n  {id}: {row['text'][:200]!r}" for id, row in outputs)
    )
