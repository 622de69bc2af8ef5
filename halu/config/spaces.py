"""Search spaces: the files in `tune_spaces/`, with an experiment's changes."""

import itertools
import math
import typing
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import yaml

from halu.cluster.tunable import Search
from halu.detectors.base import Detector, DetectorContext, Settings, Space
from halu.errors import HaluError, suggestion

PACKAGE = Path(__file__).parent.parent
# The wheel has the files inside the package, and a checkout has them beside it.
SPACES = PACKAGE / "tune_spaces" if (PACKAGE / "tune_spaces").is_dir() else PACKAGE.parent / "tune_spaces"
DEFAULT_TRIALS, MAX_TRIALS = 16, 5000
CPU_WINDOW, GPU_WINDOW = 4, 8


@dataclass(frozen=True)
class SweepConfig:
    """What an experiment changes in one detector's sweep."""

    trials: int | None = None
    """How many points Optuna draws, beyond those that are always tried."""
    search: Literal["optuna", "grid"] = "optuna"
    """`grid` runs every combination of `space` once, in place of Optuna's draws."""
    window: int | None = None
    """How many of Optuna's draws can run at once. A smaller window lets each draw learn from more results."""
    space: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that are held fixed, and so taken out of the space."""
    final: dict[str, Any] = field(default_factory=dict)
    """The settings that change for the finalist's fit, such as a higher `max_steps`."""

    def __post_init__(self) -> None:
        if not 0 <= (self.trials or 0) <= MAX_TRIALS or (self.window is not None and self.window < 1):
            raise HaluError(f"A sweep's trials must be from 0 to {MAX_TRIALS:,}, and its window at least 1.")


def search_for(kind: type[Detector], setup: DetectorContext, config: SweepConfig, on_gpu: bool) -> Search:
    """Return the trials of a detector's sweep, from its file in `tune_spaces/` and the experiment's `config`."""
    file = SPACES / f"{kind.name}.yaml"
    stock = yaml.safe_load(file.read_text()) if file.is_file() else {}
    stock |= {} if on_gpu else stock.get("cpu", {})
    known = [each.name for each in fields(kind) if each.name not in ("setup", "weights")]
    for key in (key for key in (*config.space, *config.settings, *config.final) if key not in known):
        raise HaluError(f"sweep.{kind.name}: {kind.name} has no setting {key!r}. {suggestion(key, known)}")
    stock_fixed = {key: value for key, value in stock.get("settings", {}).items() if key not in config.space}
    fixed = {key: _as_declared(kind, key, value) for key, value in (stock_fixed | config.settings).items()}
    # A grid is over the settings that the user lists. The others keep their defaults.
    ranges = config.space if config.search == "grid" and config.space else stock.get("space", {}) | config.space
    space = kind.narrow(setup, {key: _choices(kind, key, v, setup) for key, v in ranges.items() if key not in fixed})
    if empty := [key for key, choices in space.items() if not choices]:
        raise HaluError(f"sweep.{kind.name}.space.{empty[0]} has no choice that suits this model and task.")
    search = Search(
        grid=_distinct(kind(setup, **point | fixed).settings for point in kind.grid(setup)),
        space=space,
        trials=(stock.get("trials", DEFAULT_TRIALS) if config.trials is None else config.trials) if space else 0,
        fixed=fixed,
        final=config.final,
        required={key: choices for key, choices in space.items() if key in config.space},
        window=config.window or (GPU_WINDOW if on_gpu else CPU_WINDOW),
    )
    if not search.trials and not any(map(search.admits, search.grid)):
        search = replace(search, trials=1)
    if space and (config.search == "grid" or _size(space) <= search.trials):
        search = replace(search, trials=0, combinations=_combinations(kind, setup, search))
    return search


def boundary_configs(kind: type[Detector], setup: DetectorContext, search: Search) -> list[Detector]:
    """Return detectors that between them need every column that any trial will. Raises HaluError for a bad setting."""
    points = [*search.points, *(point | search.final for point in search.points)]
    space = search.space if search.trials else {}
    ends = {key: each if isinstance(each, list) else [each["low"], each["high"]] for key, each in space.items()}
    for layer in [{"layer": layer} for layer in ends.get("layer", [])] or [{}]:
        points += [search.fixed | layer | {key: choice} for key, choices in ends.items() for choice in choices]
    detectors, n_layers = [kind(setup, **point) for point in _distinct(points)], setup.model_info.n_layers
    for asked in {detector.settings.get("layer") for detector in detectors} - {None}:
        if not isinstance(asked, int) or not 1 <= asked <= n_layers:
            raise HaluError(f"sweep.{kind.name}: layer {asked} is out of range: the model has layers 1 to {n_layers}.")
    return detectors


def _choices(kind: type[Detector], key: str, value: Any, setup: DetectorContext) -> Any:
    """Return what an experiment gave for one setting as a list of choices, or as a range of the setting's type."""
    where = f"sweep.{kind.name}.space.{key}"
    if value == "collected":
        return list(setup.layers)
    if isinstance(value, list):
        return _distinct(_as_declared(kind, key, choice) for choice in value)
    if isinstance(value, dict) and set(value) == {"depths"}:
        return sorted({max(1, round(depth * setup.model_info.n_layers)) for depth in value["depths"]})
    if not isinstance(value, dict) or not {"low", "high"} <= set(value) <= {"low", "high", "log"}:
        raise HaluError(f"{where} must be a list of choices, {{low, high, log}}, {{depths: [...]}} or `collected`.")
    low, high = (_as_declared(kind, key, value[end]) for end in ("low", "high"))
    numbers = _declared_types(kind, key) & {int, float} or (_declared_types(kind, key) & {Any} and {int, float})
    if not {type(low), type(high)} <= numbers or low > high or (value.get("log") and low <= 0):
        kinds = "numbers" if float in numbers else "whole numbers" if numbers else "a list of choices"
        raise HaluError(f"{where} needs {kinds}. In a range, low is at most high, and above 0 if log is set.")
    if key == "layer":
        # Each layer's states must be collected, so the layers are listed. One past the last is enough to be refused.
        return list(range(max(low, 0), min(high, setup.model_info.n_layers + 1) + 1)) or [low]
    return value | ({"low": low, "high": high} if type(low) is type(high) else {"low": float(low), "high": float(high)})


def _declared_types(kind: type[Detector], key: str) -> set[Any]:
    """Return the types that a setting's annotation allows, such as int and NoneType for `int | None`."""
    annotation = typing.get_type_hints(kind)[key]
    return set(typing.get_args(annotation) or [annotation])


def _as_declared(kind: type[Detector], key: str, value: Any) -> Any:
    """Return a number in the type of its setting, so that `mu: 1` and `mu: 1.0` are the same trial."""
    types = _declared_types(kind, key)
    if type(value) is int and float in types and int not in types:
        return float(value)
    return int(value) if type(value) is float and value.is_integer() and int in types and float not in types else value


def _size(space: Space) -> float:
    """Return the number of combinations in a space, which is infinite if a setting is continuous."""
    return math.prod(
        math.inf if (values := _every_value(choices)) is None else len(values) for choices in space.values()
    )


def _every_value(choices: Any) -> list[Any] | range | None:
    """Return all the values of a list or of a range of whole numbers, or None for a continuous range."""
    if isinstance(choices, list):
        return choices
    return range(choices["low"], choices["high"] + 1) if isinstance(choices["low"], int) else None


def _combinations(kind: type[Detector], setup: DetectorContext, search: Search) -> list[Settings]:
    """Return the settings of every combination in the space, without those that are always tried anyway."""
    values = {key: _every_value(choices) for key, choices in search.space.items()}
    if continuous := [key for key in values if values[key] is None]:
        raise HaluError(f"A grid needs a list of values for sweep.{kind.name}.space.{continuous[0]}, which is a range.")
    if (size := _size(search.space)) > MAX_TRIALS:
        raise HaluError(f"The grid of sweep.{kind.name} has {size:,} combinations, past the limit of {MAX_TRIALS:,}.")
    combinations = itertools.product(*filter(None, values.values()))
    points: list[Settings] = [search.fixed | dict(zip(values, each, strict=True)) for each in combinations]
    if not (inside := [settings for point in points if search.admits(settings := kind(setup, **point).settings)]):
        raise HaluError(f"No combination in sweep.{kind.name}.space is a setting that {kind.name} can take.")
    return _distinct([*search.grid, *inside])[len(search.grid) :]


def _distinct(values: typing.Iterable[Any]) -> list[Any]:
    """Return the values in order, each once. They need not be hashable."""
    return list({repr(value): value for value in values}.values())
