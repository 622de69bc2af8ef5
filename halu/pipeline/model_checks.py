"""This module lists every model that an experiment loads, and checks them all before the run spends anything."""

from collections.abc import Iterable, Iterator

from halu.config.experiment import Experiment
from halu.config.spaces import SweepConfig
from halu.detectors import registry
from halu.detectors.baselines.nli import NliDetector
from halu.errors import HaluError
from halu.models.access import check_checkpoint
from halu.models.config import ModelConfig


def named_models(experiment: Experiment) -> list[ModelConfig]:
    """Return the experiment's generators, and its local judge, object detector and NLI model if it uses them."""
    labels, models = experiment.labels, list(experiment.model)
    rule = "judge" if labels.rule == "auto" and labels.judge else labels.rule
    if rule == "judge" and labels.judge and not labels.judge_url:
        models.append(ModelConfig(labels.judge))
    if rule in ("auto", "chair") and labels.object_detector:
        models.append(ModelConfig(labels.object_detector))
    return [*models, *_nli_models(experiment)]


def check_models(models: Iterable[ModelConfig]) -> None:
    """Raise one HaluError that names every model that cannot be loaded, so that access is requested in one go."""
    problems = []
    for config in {(config.name, config.revision): config for config in models}.values():
        try:
            check_checkpoint(config)
        except HaluError as error:
            problems.append(str(error))
    if problems:
        raise HaluError("\n".join(problems))


def _nli_models(experiment: Experiment) -> Iterator[ModelConfig]:
    """Yield the NLI model of each of the experiment's detectors that reads one."""
    for name in registry.DETECTORS if experiment.detectors == ["all"] else experiment.detectors or ():
        if issubclass(kind := registry.find(name), NliDetector):
            sweep = experiment.sweep.get(kind.name, SweepConfig())
            if "nli_model" not in sweep.space:
                revision = sweep.settings.get("nli_revision", kind.nli_revision)
                yield ModelConfig(str(sweep.settings.get("nli_model", kind.nli_model)), revision and str(revision))
