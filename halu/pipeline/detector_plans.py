"""This module works out which detectors a run tries on a model, and which taps and extra passes they need."""

import functools
from collections import Counter
from dataclasses import dataclass, replace

from halu.cluster.resources import Cluster
from halu.cluster.tunable import Search
from halu.config.experiment import Experiment
from halu.config.spaces import SweepConfig, boundary_configs, search_for
from halu.detectors import registry
from halu.detectors.base import Detector, DetectorContext
from halu.errors import HaluError
from halu.features import columns
from halu.inference.passes import ExtraPass
from halu.labels.rules import Labeller
from halu.models.config import ModelConfig, Prompting
from halu.models.info import ModelInfo
from halu.progress import say
from halu.tasks import TASKS, Task, default_task, find_task


@dataclass
class DetectorPlan:
    """A plan is one detector on one side of generation, with the settings that its sweep will try."""

    kind: type[Detector]
    setup: DetectorContext
    search: Search

    def with_seed(self, seed: int) -> "DetectorPlan":
        """Return the same plan with another seed for its draws and its fits."""
        return replace(self, setup=replace(self.setup, seed=seed))

    @functools.cached_property
    def boundary_configs(self) -> list[Detector]:
        """A few instances that between them need every column and layer that any trial will."""
        return boundary_configs(self.kind, self.setup, self.search)

    @property
    def needs(self) -> set[str]:
        """The columns that any of its trials reads."""
        return {column for detector in self.boundary_configs for column in detector.needs()}

    @property
    def depth(self) -> int:
        """The most decoder layers that a trial runs. It is 0 for a detector that only reads stored columns."""
        return max(getattr(detector, "depth", 0) for detector in self.boundary_configs)


def task_for(experiment: Experiment, model_info: ModelInfo) -> Task:
    """Return the experiment's task, or the usual one for this kind of model."""
    return find_task(experiment.task) if experiment.task else default_task(model_info.sees_images)


def prompting_for(experiment: Experiment, model: ModelConfig, model_info: ModelInfo) -> Prompting:
    """Return how this model is asked in this experiment. Raises HaluError if it cannot do the task."""

    def can_do(task: Task) -> bool:
        return task.takes_image == model_info.sees_images and usual_prompt(task) is not None

    def usual_prompt(task: Task) -> str | None:
        return task.family_prompts.get(model_info.model_type, task.prompt)

    if not can_do(task := task_for(experiment, model_info)):
        possible = " or ".join(name for name, other in TASKS.items() if can_do(other))
        raise HaluError(
            f"The model {model.name} cannot do the task {task}. Set task to {possible}, or change the model."
        )
    prompt = next(choice for choice in (model.prompt, experiment.prompt, usual_prompt(task)) if choice is not None)
    if task.takes_question and "{question}" not in prompt:
        raise HaluError(f"The prompt of the task {task} must hold {{question}}, which is where each question goes.")
    return Prompting(task, prompt, experiment.max_new_tokens or task.max_new_tokens, experiment.reply_start)


def required_features(
    experiment: Experiment, cluster: Cluster, model: ModelConfig, model_info: ModelInfo, labeller: Labeller
) -> tuple[list[DetectorPlan], list[str], list[ExtraPass]]:
    """Return the run's detectors, the tap groups to collect, and the extra passes to run."""
    named_layers = {"paper": model_info.paper_layers, "all": range(1, model_info.n_layers + 1)}
    chosen = experiment.taps.layers
    layers = tuple(sorted(set(named_layers[chosen] if isinstance(chosen, str) else chosen)))
    groups = {"logits", *["vision"] * model_info.sees_images, *(f"states_{k}" for k in layers), *experiment.taps.also}
    for group in groups:
        columns.check_group(group, model_info)
    prompting = prompting_for(experiment, model, model_info)
    seed = experiment.all_seeds[0]
    setup = DetectorContext(model, prompting, model_info, layers, "after", labeller.span_kind, labeller.synonyms, seed)
    plans = _detector_plans(experiment, setup, bool(cluster.gpus_per_worker))
    needs = {column for plan in plans for column in plan.needs}
    groups |= {group for group in map(columns.group_of, needs) if group}
    for group in groups:
        columns.check_group(group, model_info)
    return plans, sorted(groups), registry.passes_for([each for plan in plans for each in plan.boundary_configs])


def _detector_plans(experiment: Experiment, setup: DetectorContext, on_gpu: bool) -> list[DetectorPlan]:
    """Plan each detector that suits the model. One that the experiment names and that does not suit it is an error."""
    named = [] if experiment.detectors == ["all"] else experiment.detectors or []
    unnamed = registry.DETECTORS if experiment.detectors == ["all"] else setup.prompting.task.default_detectors
    kinds = [registry.find(name) for name in dict.fromkeys([*registry.ALWAYS_BESIDE, *(named or unnamed)])]
    for name, count in Counter(kind.name for kind in kinds).items():
        if count > 1:
            raise HaluError(f"Two detectors are both called {name!r}. Give each class its own `name`.")
    for name in experiment.sweep.keys() - {kind.name for kind in kinds}:
        registry.find(name)
    plans = []
    for kind in kinds:
        config = experiment.sweep.get(kind.name, SweepConfig())
        config = replace(config, trials=experiment.trials if config.trials is None else config.trials)
        sides = [replace(setup, when=when) for when in kind.sides]
        supported = [side for side in sides if not kind.unsupported_reason(side)]
        if named and not supported:
            reason = str(kind.unsupported_reason(sides[0])).rstrip(".")
            message = f"The detector {kind.name} cannot run on {setup.model.name}: {reason}."
            if len(experiment.model) == 1:
                raise HaluError(f"{message} Remove it from `detectors`.")
            say(f"{message} It is left out for this model.")
        plans += [DetectorPlan(kind, side, search_for(kind, side, config, on_gpu)) for side in supported]
    return plans
