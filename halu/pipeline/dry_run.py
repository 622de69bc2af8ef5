"""`--dry-run`: what a run would do and need, worked out without loading weights or fetching data."""

from dataclasses import replace
from typing import Any

from halu.cluster.resources import Cluster
from halu.config.experiment import Experiment
from halu.datasets.sources import HOMES, DataConfig
from halu.features import columns
from halu.labels.rules import Labeller
from halu.models.config import ModelConfig
from halu.models.info import ModelInfo, value_bytes
from halu.pipeline.collection import Collection
from halu.pipeline.detector_plans import prompting_for, required_features, task_for
from halu.pipeline.ingest import Dataset, data_name
from halu.pipeline.model_checks import check_models, named_models
from halu.pipeline.plan import resolve_model
from halu.store import format1
from halu.store.store import Store

SMALL_BATCH = 8
PHOTO_BYTES, TEXT_BYTES = 160_000, 500


def stages(experiment: Experiment, store: Store) -> list[dict[str, Any]]:
    """Return a row per stage. Sizes are upper estimates: every output at full length, and nothing compressed."""
    cluster = Cluster(experiment.resources, store)
    check_models(named_models(experiment))
    models = [resolve_model(config, cluster) for config in experiment.model]
    return [row for model in models for data in experiment.data for row in _stages(experiment, cluster, *model, data)]


def _stages(
    experiment: Experiment, cluster: Cluster, model: ModelConfig, model_info: ModelInfo, config: DataConfig
) -> list[dict[str, Any]]:
    """Return the rows of one model on one data set."""
    task, states, count = task_for(experiment, model_info), {}, config.limit
    labeller = Labeller(replace(experiment.labels, rule=task.label_rules[0]), None)  # type: ignore[arg-type]
    if config.source not in HOMES or (cluster.store.downloads / (config.source or "")).is_folder():
        data = Dataset.read(config, task, experiment.labels, cluster.store)
        states = _stored_so_far(Collection(experiment, cluster, model, model_info, data, dry_run=True))
        count, labeller = len(data.examples), data.labeller
    detector_plans, groups, passes = required_features(experiment, cluster, model, model_info, labeller)
    new = prompting_for(experiment, model, model_info).max_new_tokens
    tokens = model_info.prompt_tokens + new
    running = model_info.weight_bytes(model.dtype) + SMALL_BATCH * model_info.cache_bytes(model.dtype, tokens)

    def row(stage: str, row_bytes: float | None, memory: float | None = None, state: str | None = None) -> Any:
        return {
            "model": model.short_name,
            "data": data_name(config),
            "stage": stage,
            "state": state or states.get(stage, "to do"),
            "rows": count,
            "disk_gb": row_bytes and count and row_bytes * count / 1e9,
            "gpu_memory_gb": memory and memory / 1e9,
        }

    rows = [
        row("inputs", PHOTO_BYTES if model_info.sees_images else TEXT_BYTES),
        row("generations", 16 * new, running),
    ]
    rows += [row("found", TEXT_BYTES)] if "found" in states else []
    rows += [row(group, _numbers_per_row(group, model_info, new) * value_bytes(model.dtype)) for group in groups]
    rows += [
        row("labels", TEXT_BYTES),
        *(row(each.name, TEXT_BYTES + each.hidden_vectors * 4 * model_info.hidden, running) for each in passes),
    ]
    for detector_plan in detector_plans:
        depth = detector_plan.depth
        memory = depth and model_info.weight_bytes(model.dtype, depth) + SMALL_BATCH * model_info.cache_bytes(
            model.dtype, tokens, depth
        )
        trials, seeds = detector_plan.search.size, len(experiment.all_seeds)
        rows.append(
            row(
                f"sweep {detector_plan.kind.name} ({detector_plan.setup.when})",
                None,
                memory or None,
                f"trials: {trials}" + f" for each of {seeds} seeds" * (seeds > 1),
            )
        )
    return rows


def _numbers_per_row(group: str, model_info: ModelInfo, new_tokens: int) -> int:
    """Return how many numbers a row of this tap group holds."""
    kind = columns.parse(group)[0]
    by_kind = {
        "logits": 4 * new_tokens,
        "tokens": new_tokens * model_info.hidden,
        "lens": 4096,
        "weak": model_info.hidden // 10,
    }
    return by_kind.get(kind, len(columns.schema(group, model_info)) * model_info.hidden)


def _stored_so_far(collection: Collection) -> dict[str, str]:
    """Describe how much of each artifact the store already has for these examples, by role."""
    collection.ingest()
    collection.collect()
    collection.run_extra_passes()
    total, states = int(collection.good_N.sum()), {}
    for role, pointers in collection.index.pointers.items():
        stored = int(pointers.stored_N[collection.good_N].sum())
        states[role] = "stored" if stored == total else f"{stored:,} of {total:,} rows stored" if stored else "to do"
    if states["generations"] != "stored" and format1.has_outputs_for(
        collection.cluster.store, collection.spec.generations
    ):
        states["generations"] += ", reusing what an earlier release stored"
    return states
