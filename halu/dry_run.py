"""What a run would do and need, worked out without loading weights or fetching data."""

from dataclasses import replace
from typing import Any

from halu.cluster.resources import Cluster
from halu.cluster.spaces import deepest
from halu.collection import (
    Collection,
    Data,
    data_name,
    model_name,
    prompting_for,
    resolve_model,
    task_for,
    wishes,
)
from halu.datasets.sources import HOMES, DataConfig
from halu.experiment import Experiment
from halu.labels.rules import Labeller
from halu.models import columns
from halu.models.config import ModelConfig
from halu.models.shape import Shape, value_bytes
from halu.store.artifact import Artifact
from halu.store.store import Store

SMALL_BATCH = 8
PASS_VECTORS = {"samples": 20, "verdict": 6, "unprompted": 2}
PHOTO_BYTES, TEXT_BYTES = 160_000, 500


def stages(experiment: Experiment, store: Store) -> list[dict[str, Any]]:
    """A row per stage. Sizes are upper estimates: every output at full length, and nothing compressed."""
    cluster = Cluster(experiment.resources, store)
    models = [resolve_model(config, cluster) for config in experiment.model]
    return [row for model in models for data in experiment.data for row in _stages(experiment, cluster, *model, data)]


def _stages(
    experiment: Experiment, cluster: Cluster, model: ModelConfig, shape: Shape, config: DataConfig
) -> list[dict[str, Any]]:
    task, artifacts, count = task_for(experiment, shape), {}, config.limit
    labeller = Labeller(replace(experiment.labels, rule="chair" if task == "caption" else "match"), None)
    if config.source not in HOMES or (cluster.store.downloads / (config.source or "")).is_folder():
        data = Data.read(experiment, config, task, cluster.store)
        artifacts = Collection(experiment, cluster, model, shape, data).artifacts
        count, labeller = len(data.examples), data.labeller
    entrants, groups, passes = wishes(experiment, cluster, model, shape, labeller)
    new = prompting_for(experiment, model, shape).max_new_tokens
    tokens = shape.prompt_tokens + new
    running = shape.weight_bytes(model.dtype) + SMALL_BATCH * shape.cache_bytes(model.dtype, tokens)

    def row(stage: str, row_bytes: float | None, memory: float | None = None, state: str | None = None) -> Any:
        return {
            "model": model_name(model),
            "data": data_name(config),
            "stage": stage,
            "state": state or _state(artifacts.get(stage)),
            "rows": count,
            "disk_gb": row_bytes and count and row_bytes * count / 1e9,
            "gpu_memory_gb": memory and memory / 1e9,
        }

    rows = [
        row("inputs", PHOTO_BYTES if shape.sees_images else TEXT_BYTES),
        row("generations", 16 * new, running),
    ]
    rows += [row("found", TEXT_BYTES)] if "found" in artifacts else []
    rows += [row(group, _values(group, shape, new) * value_bytes(model.dtype)) for group in groups]
    rows += [
        row("labels", TEXT_BYTES),
        *(row(name, TEXT_BYTES + PASS_VECTORS.get(name, 0) * 4 * shape.hidden, running) for name in passes),
    ]
    for entrant in entrants:
        depth = deepest(entrant.kind, entrant.setup, entrant.search)
        memory = depth and shape.weight_bytes(model.dtype, depth) + SMALL_BATCH * shape.cache_bytes(
            model.dtype, tokens, depth
        )
        trials = len(entrant.search.grid) + entrant.search.trials
        rows.append(row(f"sweep {entrant.kind.name} ({entrant.setup.when})", None, memory or None, f"trials: {trials}"))
    return rows


def _values(group: str, shape: Shape, new_tokens: int) -> int:
    """How many numbers a row of this group holds."""
    kind = columns.parse(group)[0]
    by_kind = {
        "logits": 4 * new_tokens,
        "tokens": new_tokens * shape.hidden,
        "lens": 4096,
        "weak": shape.hidden // 10,
    }
    return by_kind.get(kind, len(columns.schema(group, shape)) * shape.hidden)


def _state(artifact: Artifact | None) -> str:
    if artifact is None or not artifact.is_planned:
        return "to do"
    notes = artifact.notes()
    return "stored" if all(notes) else f"{sum(map(bool, notes))} of {len(notes)} shards stored"
