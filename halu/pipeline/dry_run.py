"""What a run would do and need, worked out without loading weights or fetching data."""

from dataclasses import replace
from typing import Any

from halu.cluster.resources import Cluster
from halu.config.experiment import Experiment
from halu.config.spaces import deepest
from halu.datasets.sources import HOMES, DataConfig
from halu.features import columns
from halu.labels.rules import Labeller
from halu.models.config import ModelConfig
from halu.models.info import ModelInfo, value_bytes
from halu.pipeline.collection import (
    Collection,
    Data,
    data_name,
    model_name,
    prompting_for,
    required_features,
    resolve_model,
    task_for,
)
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
    experiment: Experiment, cluster: Cluster, model: ModelConfig, model_info: ModelInfo, config: DataConfig
) -> list[dict[str, Any]]:
    task, artifacts, count = task_for(experiment, model_info), {}, config.limit
    labeller = Labeller(replace(experiment.labels, rule="chair" if task == "caption" else "match"), None)
    if config.source not in HOMES or (cluster.store.downloads / (config.source or "")).is_folder():
        data = Data.read(experiment, config, task, cluster.store)
        artifacts = Collection(experiment, cluster, model, model_info, data).artifacts
        count, labeller = len(data.examples), data.labeller
    detector_plans, groups, passes = required_features(experiment, cluster, model, model_info, labeller)
    new = prompting_for(experiment, model, model_info).max_new_tokens
    tokens = model_info.prompt_tokens + new
    running = model_info.weight_bytes(model.dtype) + SMALL_BATCH * model_info.cache_bytes(model.dtype, tokens)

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
        row("inputs", PHOTO_BYTES if model_info.sees_images else TEXT_BYTES),
        row("generations", 16 * new, running),
    ]
    rows += [row("found", TEXT_BYTES)] if "found" in artifacts else []
    rows += [row(group, _values(group, model_info, new) * value_bytes(model.dtype)) for group in groups]
    rows += [
        row("labels", TEXT_BYTES),
        *(row(name, TEXT_BYTES + PASS_VECTORS.get(name, 0) * 4 * model_info.hidden, running) for name in passes),
    ]
    for detector_plan in detector_plans:
        depth = deepest(detector_plan.kind, detector_plan.setup, detector_plan.search)
        memory = depth and model_info.weight_bytes(model.dtype, depth) + SMALL_BATCH * model_info.cache_bytes(
            model.dtype, tokens, depth
        )
        trials = len(detector_plan.search.grid) + detector_plan.search.trials
        rows.append(row(f"sweep {entrant.kind.name} ({entrant.setup.when})", None, memory or None, f"trials: {trials}"))
    return rows


def _values(group: str, model_info: ModelInfo, new_tokens: int) -> int:
    """How many numbers a row of this group holds."""
    kind = columns.parse(group)[0]
    by_kind = {
        "logits": 4 * new_tokens,
        "tokens": new_tokens * model_info.hidden,
        "lens": 4096,
        "weak": model_info.hidden // 10,
    }
    return by_kind.get(kind, len(columns.schema(group, model_info)) * model_info.hidden)


def _state(artifact: Artifact | None) -> str:
    if artifact is None or not artifact.is_planned:
        return "to do"
    notes = artifact.notes()
    return "stored" if all(notes) else f"{sum(map(bool, notes))} of {len(notes)} shards stored"
