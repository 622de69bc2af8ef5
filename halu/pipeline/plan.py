"""Planning a run: every model on every data set, checked as far as that is possible without loading weights."""

import functools
from dataclasses import asdict, replace

from halu.cluster.data import connect_data
from halu.cluster.resources import Cluster
from halu.config.experiment import Experiment
from halu.datasets.sources import HOMES
from halu.detectors import registry
from halu.errors import HaluError
from halu.models.config import ModelConfig, resolve_revision
from halu.models.info import ModelInfo, read_model_info
from halu.models.info_process import read_model_info_during
from halu.pipeline.collection import Collection
from halu.pipeline.detector_plans import prompting_for, task_for
from halu.pipeline.ingest import Dataset, data_name
from halu.pipeline.model_checks import check_models, named_models
from halu.store.records import encode_record, read_record
from halu.tasks import find_task


def plan(experiment: Experiment, cluster: Cluster, will_run: bool = False) -> list[Collection]:
    """Return a collection for each model on each data set.

    Every model is checked before any data is downloaded. The user's own data is read before the models are checked,
    as its faults are found sooner.

    With `will_run`, Ray starts while the sizes of a model that is new to the store are being read.
    """
    for name in set(experiment.detectors or ()) - {"all"}:
        registry.find(name)
    for names in ([model.short_name for model in experiment.model], [data_name(data) for data in experiment.data]):
        if repeated := [name for name in names if names.count(name) > 1]:
            raise HaluError(
                f"Two models or data sets are both called {repeated[0]}, so the results could not tell them apart. "
                "Rename a folder, or set data.name."
            )
    resolved = functools.cache(lambda: _resolve_models(experiment, cluster, will_run))
    if any(config.source in HOMES for config in experiment.data):
        for model in resolved():
            prompting_for(experiment, *model)
    task = find_task(experiment.task) if experiment.task else task_for(experiment, resolved()[0][1])
    datasets = [Dataset.read(config, task, experiment.labels, cluster.store) for config in experiment.data]
    if not experiment.labels.object_detector:
        # Only the data shows whether the default object detector is needed.
        check_models(ModelConfig(d.labeller.config.object_detector or "") for d in datasets if d.labeller.finds_objects)
    return [Collection(experiment, cluster, *model, data) for model in resolved() for data in datasets]


def _resolve_models(experiment: Experiment, cluster: Cluster, will_run: bool) -> list[tuple[ModelConfig, ModelInfo]]:
    """Check every model that the experiment names, and then resolve its generators."""
    check_models(named_models(experiment))
    # For several models, importing torch once in this process is quicker than a child process for each.
    start_ray = will_run and len(experiment.model) == 1
    return [resolve_model(config, cluster, start_ray) for config in experiment.model]


def resolve_model(config: ModelConfig, cluster: Cluster, start_ray: bool = False) -> tuple[ModelConfig, ModelInfo]:
    """Return the model's config with its revision and dtype settled, and its sizes, which the store remembers."""
    dtype = cluster.dtype if config.dtype == "auto" else config.dtype
    config = replace(config, revision=resolve_revision(config), dtype=dtype)
    file = cluster.store.model_info_file(config.identity)
    if record := read_record(file):
        return config, ModelInfo(**record)
    model_info = read_model_info_during(config, connect_data) if start_ray else read_model_info(config)
    file.write(encode_record(asdict(model_info)))
    return config, model_info
