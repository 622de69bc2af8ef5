"""These stages find the objects in photos that have no annotations, and label each output."""

import functools
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from halu.cluster.resources import Cluster, Pool
from halu.datasets.example import Example
from halu.datasets.images import decode_image
from halu.errors import HaluError
from halu.labels.rules import LABELS, Labeller
from halu.models.config import ModelConfig, resolve_revision
from halu.models.info import read_model_info
from halu.pipeline.generation_spec import GenerationSpec
from halu.pipeline.ingest import TRUTH
from halu.pipeline.stage import StageWorker
from halu.store.index import ExampleIndex
from halu.store.store import Store
from halu.store.writer import SegmentWriter

FOUND = pa.schema({"object_scores": pa.list_(pa.float32())})
"""The detector's score for each category, in the vocabulary's order. Another threshold needs no new scores."""
FOUND_VERSION = 2
OBJECT_DETECTOR_BYTES = 1 << 29
# A rule labels this many tasks' rows in less time than a worker takes to start.
MOST_TASKS_IN_DRIVER = 500


def label_key(output_key: Any, truth_key: Any) -> Any:
    """Return the key of a label, or an Arrow array of them. It is null where either part is."""
    return pc.binary_join_element_wise(output_key, truth_key, "-")


class FindWorker(StageWorker):
    """This worker scores every category of the vocabulary in each picture, with an object detector."""

    title = "find objects"

    def __init__(self, store: Store, labeller: Labeller) -> None:
        self.labeller, self.name = labeller, labeller.config.object_detector or ""
        recipe = {"detector": resolve_revision(ModelConfig(self.name)), "vocabulary": labeller.synonyms}
        self.artifacts = {"found": store.artifact("objects-model-labelled", FOUND_VERSION, FOUND, **recipe)}

    def pool(self, cluster: Cluster, tasks: int) -> Pool:
        return cluster.model_pool(OBJECT_DETECTOR_BYTES, tasks, min(cluster.gpus_per_worker, 1))

    def compute(self, todo: ExampleIndex, roles: list[str], writer: SegmentWriter) -> None:
        finder, vocabulary = self._finder, self.labeller.vocabulary
        for part in self.paced(todo, writer):
            for key, picture in zip(part.examples["key"].to_pylist(), part.read("pictures", ["image"]), strict=True):
                [scores] = finder.scores([decode_image(picture["image"])], vocabulary)
                writer.add({"found": {"key": key, "object_scores": [scores[name] for name in vocabulary.categories]}})

    @functools.cached_property
    def _finder(self) -> Any:
        """The object detector, loaded on first use. One that lacks any of the vocabulary's categories is refused."""
        import torch

        from halu.labels.detection import ObjectFinder

        finder, vocabulary = (
            ObjectFinder(self.name, "cuda" if torch.cuda.is_available() else "cpu"),
            self.labeller.vocabulary,
        )
        if unseen := sorted(set(vocabulary.categories) - set(finder.categories(vocabulary))):
            raise HaluError(
                f"The object detector {self.name} cannot see {', '.join(unseen[:5])}, so every mention of these "
                "would count as a hallucination. Give labels.vocabulary only the categories that it knows."
            )
        return finder


class LabelWorker(StageWorker):
    """This worker applies the label rule to stored outputs."""

    title = "label"

    def __init__(self, spec: GenerationSpec, labeller: Labeller, finding: FindWorker | None) -> None:
        self.labeller, recipe = labeller, labeller.recipe
        found = finding.artifacts["found"].name if finding else None
        self.artifacts = {"labels": spec.derived("labels", labeller.rule.version, LABELS, found=found, **recipe)}

    def pool(self, cluster: Cluster, tasks: int) -> Pool | None:
        rule = self.labeller.rule
        if rule.local_model:
            return cluster.model_pool(read_model_info(ModelConfig(rule.local_model)).weight_bytes(cluster.dtype), tasks)
        if rule.is_slow:
            return cluster.light_pool(min(tasks, rule.max_workers))
        return cluster.light_pool(tasks // MOST_TASKS_IN_DRIVER) if tasks > MOST_TASKS_IN_DRIVER else None

    def compute(self, todo: ExampleIndex, roles: list[str], writer: SegmentWriter) -> None:
        for part in self.paced(todo, writer):
            outputs = [row["text"] for row in part.read("generations", ["text"])]
            rows = self.label(self.ground_truth(part), outputs)
            for key, row in zip(part.examples["key"].to_pylist(), rows, strict=True):
                writer.add({"labels": row | {"key": key}})

    def ground_truth(self, todo: ExampleIndex) -> list[tuple[Example, dict[str, float] | None]]:
        """Read what the rule needs of each example, and the object detector's scores for its picture if any."""
        texts, truths = todo.read("inputs", ["question", "context"]), todo.read("truth", TRUTH.names)
        ids, groups = (todo.examples[name].to_pylist() for name in ("id", "group"))
        examples = [
            Example(id, group, **text, **_as_example_fields(truth))
            for id, group, text, truth in zip(ids, groups, texts, truths, strict=True)
        ]
        found = (row["object_scores"] for row in todo.read("found", FOUND.names))
        detected = (scores and dict(zip(self.labeller.vocabulary.categories, scores, strict=True)) for scores in found)
        return list(zip(examples, detected, strict=True))

    def label(self, truths: list[tuple[Example, dict[str, float] | None]], outputs: list[str]) -> list[dict[str, Any]]:
        """Return a row of `LABELS` for each output, given its entry from `ground_truth`."""
        return self.labeller.label([example for example, _ in truths], outputs, [scores for _, scores in truths])


def _as_example_fields(truth: dict[str, Any]) -> dict[str, Any]:
    """Return a stored row of ground truth as `Example` holds it: with tuples for lists, and without nulls."""
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in truth.items() if value is not None
    }
