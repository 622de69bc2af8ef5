"""The experiment's schema, with its types and defaults, and `load_experiment`, which checks settings against it."""

import dataclasses
import os
import shlex
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationError, field_validator

from halu.cluster.resources import Resources
from halu.cluster.tracking import Tracking
from halu.config.experiment_file import PRESETS, as_list, bounded_copy, read_settings, with_absolute_paths
from halu.config.overrides import apply_override, parse_override
from halu.config.spaces import SweepConfig
from halu.datasets.sources import DataConfig
from halu.errors import HaluError, suggestion
from halu.evaluation.splits import SplitConfig
from halu.labels.rules import LabelConfig
from halu.models.config import ModelConfig
from halu.store.runs import RUN_NAME
from halu.tasks import TASKS

__all__ = ["PRESETS", "Experiment", "TapConfig", "load_experiment"]

if typing.TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[*TASKS]


@dataclasses.dataclass(frozen=True)
class TapConfig:
    """The `taps` section of an experiment: which hidden states to collect."""

    layers: Literal["paper", "all"] | tuple[int, ...] = "paper"
    """`paper` is 1, n/4, n/2, 3n/4 and n."""
    also: tuple[str, ...] = ()
    """Tap groups to collect although no detector of this run reads them."""


class Experiment(BaseModel):
    """An experiment names the models, data and detectors of a run. Its fields are the keys of the YAML file."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: str = Field(pattern=f"^{RUN_NAME}$")
    model: Annotated[list[ModelConfig], BeforeValidator(as_list), Field(min_length=1)]
    task: TaskName | None = None
    """Left out: `caption` for a model that sees images, else `qa`."""
    prompt: str | None = None
    max_new_tokens: int | None = Field(None, ge=1, le=8192)
    reply_start: str = ""
    data: Annotated[list[DataConfig], BeforeValidator(as_list), Field(min_length=1)]
    labels: LabelConfig = LabelConfig()
    taps: TapConfig = TapConfig()
    detectors: Annotated[list[str], BeforeValidator(as_list)] | None = None
    sweep: dict[str, SweepConfig] = {}
    trials: int | None = Field(None, ge=0)
    """Optuna's trials for every detector whose `sweep` does not say."""
    split: SplitConfig = SplitConfig()
    seed: int = Field(0, ge=0)
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """Several seeds in place of `seed`. Every detector is swept once for each, and the results give their mean."""
    transfer: bool = False
    """Also test each data set's finalists on the other data sets."""
    max_bad_share: float = Field(0.05, ge=0, le=1)
    resources: Resources = Resources()
    tracking: Tracking = Tracking()

    @field_validator("seeds")
    @classmethod
    def _check_distinct(cls, seeds: list[int] | None) -> list[int] | None:
        if seeds and len(set(seeds)) < len(seeds):
            raise HaluError(f"The seeds {seeds} hold one twice, which would understate the spread. List each once.")
        return seeds

    @property
    def all_seeds(self) -> list[int]:
        """The seeds to sweep with, which are `seeds` or else `seed` alone. The first one's detector is exported."""
        return self.seeds or [self.seed]


def load_experiment(
    experiment: str | os.PathLike[str] | Mapping[str, Any] | None,
    changes: Sequence[str | tuple[str, Any]] = (),
) -> Experiment:
    """Load an experiment, apply overrides to it, and check it. Raises HaluError, naming the first bad setting.

    Args:
        experiment: A preset's name, a YAML file or a dictionary. None means `$HALU_EXPERIMENT`, or else `demo`.
        changes: Overrides, each `KEY=VALUE` or a pair of a key and a value. They apply after those in `$HALU_SET`.
    """
    if isinstance(experiment, Mapping):
        settings = with_absolute_paths(bounded_copy(experiment), None)
    else:
        settings = read_settings(os.fspath(experiment or os.environ.get("HALU_EXPERIMENT") or "demo"))
    for change in (*shlex.split(os.environ.get("HALU_SET", "")), *changes):
        key, value = parse_override(change) if isinstance(change, str) else change
        apply_override(settings, key, bounded_copy(value))
    settings = with_absolute_paths(settings, None)
    try:
        return Experiment(**settings)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, which says less.
        problems = sorted(error.errors(), key=lambda problem: not _is_unknown_key(problem))
        raise HaluError(_explain(problems[0])) from None


def _is_unknown_key(problem: Any) -> bool:
    return problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")


def _explain(problem: Any) -> str:
    """Turn one of pydantic's validation errors into a message.

    For an unknown key, it suggests the nearest known one.
    """
    path = [part for part in problem["loc"] if isinstance(part, str) and "[" not in part]
    key = ".".join(path)
    if not _is_unknown_key(problem):
        return (
            f"The setting {key} is missing. Add it to the experiment."
            if problem["type"] == "missing"
            else f"The experiment has a bad value for {key}: {problem['msg']}, not {problem['input']!r}."
        )
    known = list(Experiment.model_fields)
    for name, field in Experiment.model_fields.items():
        for section in filter(dataclasses.is_dataclass, (field.annotation, *typing.get_args(field.annotation))):
            prefix = ".".join(path[:-1]) if name == path[0] else name
            known += [f"{prefix}.{setting.name}" for setting in dataclasses.fields(section)]
    same_name = [name for name in known if name.endswith(f".{path[-1]}")]
    return f"The experiment has the unknown key {key}. {suggestion(key, same_name[:1] or known, cutoff=0)}"
