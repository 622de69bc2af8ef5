"""The stages that label: objects found in unannotated photos, and a verdict on each output."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from halu.cluster.data import run_stage
from halu.cluster.resources import Cluster, Pool
from halu.datasets.example import Example
from halu.datasets.images import decode_image
from halu.errors import HaluError
from halu.labels.rules import LABELS, Labeller
from halu.models.config import ModelConfig, resolve_revision
from halu.models.info import read_model_info
from halu.pipeline.generate import GenerationSpec
from halu.progress import say
from halu.store.artifact import Artifact
from halu.store.parquet import to_table
from halu.store.store import Store

FOUND = pa.schema({"object_scores": pa.list_(pa.float32())})
"""The detector's score for each category, in the vocabulary's order. Another threshold needs no new scores."""
FOUND_VERSION = 2
OBJECT_DETECTOR_BYTES = 1 << 29


@dataclass
class FindShard:
    labeller: Labeller
    inputs: Artifact
    found: Artifact

    def __call__(self, shard: int) -> None:
        rows = self.inputs.read_shard(shard, ["error", "image"]).to_pylist()
        vocabulary = self.labeller.vocabulary
        for row in rows:
            if not row["error"]:
                [scores] = self.finder.scores([decode_image(row["image"])], vocabulary)
                row["object_scores"] = [scores[category] for category in vocabulary.categories]
        self.found.write(shard, to_table(rows, FOUND))

    @functools.cached_property
    def finder(self) -> Any:
        import torch

        from halu.labels.detection import ObjectFinder

        config, vocabulary = self.labeller.config, self.labeller.vocabulary
        device = "cuda" if torch.cuda.is_available() else "cpu"
        finder = ObjectFinder(config.object_detector or "", device)
        if unseen := sorted(set(vocabulary.categories) - set(finder.categories(vocabulary))):
            raise HaluError(
                f"{config.object_detector} cannot see {', '.join(unseen[:5])}, so every mention of these would count "
                "as a hallucination. Give labels.vocabulary only the categories that it knows"
            )
        return finder


@dataclass
class LabelShard:
    labeller: Labeller
    spec: GenerationSpec
    truth: Artifact
    found: Artifact | None
    labels: Artifact

    def __call__(self, shard: int) -> None:
        outputs = self.spec.generations.read_shard(shard, ["error", "text"]).to_pylist()
        good = [row for row in outputs if not row["error"]]
        ids = [row["id"] for row in good]
        questions = self.spec.inputs.read(["question"], ids)["question"].to_pylist()
        truths = self.truth.read(ids=ids).drop_columns("error").to_pylist()
        examples = [Example(**truth, question=question) for truth, question in zip(truths, questions, strict=True)]
        detected = None
        if self.found:
            found = self.found.read(["object_scores"], ids)["object_scores"].to_pylist()
            categories = self.labeller.vocabulary.categories
            detected = [dict(zip(categories, scores, strict=True)) if scores else None for scores in found]
        rows = self.labeller.label(examples, [row["text"] for row in good], detected)
        failed = [row for row in outputs if row["error"]]
        self.labels.write(shard, to_table(rows + failed, LABELS), self.spec.basis(shard))


def found_artifact(store: Store, labeller: Labeller, inputs: Artifact) -> Artifact | None:
    if not labeller.finds_objects:
        return None
    config = labeller.config
    spec = {
        "data": inputs.name,
        "detector": resolve_revision(ModelConfig(config.object_detector or "")),
        "scores_version": FOUND_VERSION,
        "vocabulary": labeller.synonyms,
    }
    return store.artifact("objects-model-labelled", spec)


def find_objects(cluster: Cluster, labeller: Labeller, inputs: Artifact, found: Artifact) -> None:
    def pool(tasks: int) -> Pool:
        return cluster.model_pool(OBJECT_DETECTOR_BYTES, tasks, min(cluster.gpus_per_worker, 1))

    found.plan(lambda: inputs.shards)
    run_stage(cluster, "find objects", [(found, None)], FindShard(labeller, inputs, found), pool)


def label(cluster: Cluster, work: LabelShard) -> None:
    def pool(tasks: int) -> Pool:
        if not work.labeller.judges_locally:
            # An endpoint has a rate limit, and a rule gets through hundreds of shards while a worker starts.
            return cluster.light_pool(1 if work.labeller.config.judge_url else 1 + tasks // 200)
        judge = read_model_info(ModelConfig(work.labeller.config.judge or ""))
        return cluster.model_pool(judge.weight_bytes(cluster.dtype), tasks)

    run_stage(cluster, "label", [(work.labels, work.spec.generations)], work, pool)
    reasons = Counter(filter(None, work.labels.read(["reason"])["reason"].to_pylist()))
    for reason, count in reasons.most_common():
        say(f"{count:,} {'output has' if count == 1 else 'outputs have'} no label, because {reason}.")
