"""Search spaces: the files in `tune_spaces/`, with an experiment's changes."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from halu.cluster.tunable import Search
from halu.detectors.base import Detector, DetectorContext
from halu.errors import HaluError, suggestion

PACKAGE = Path(__file__).parent.parent
# The wheel has them inside the package; a checkout, beside it.
SPACES = PACKAGE / "tune_spaces" if (PACKAGE / "tune_spaces").is_dir() else PACKAGE.parent / "tune_spaces"


@dataclass(frozen=True)
class SweepConfig:
    """What an experiment changes in one detector's sweep."""

    trials: int | None = None
    """The number of trials that Optuna draws, beyond the grid points that are always tried."""
    space: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """Settings that are held fixed, and so are taken out of the space."""
    final: dict[str, Any] = field(default_factory=dict)
    """Settings that change for the best trial's final fit, such as a higher `max_steps`."""


def search_for(kind: type[Detector], setup: DetectorContext, config: SweepConfig, on_gpu: bool) -> Search:
    """Return what to search for one detector: its default space, changed by `config` and narrowed to the model.

    Without a GPU, the `cpu` section of the default space applies. Raises HaluError for an unknown setting.
    """
    file = SPACES / f"{kind.name}.yaml"
    defaults = yaml.safe_load(file.read_text()) if file.is_file() else {}
    defaults |= {} if on_gpu else defaults.get("cpu", {})
    known = [f.name for f in fields(kind) if f.name not in ("setup", "weights")]
    for key in (*config.space, *config.settings, *config.final):
        if key not in known:
            raise HaluError(f"sweep.{kind.name}: {kind.name} has no setting {key!r}. {suggestion(key, known)}")
    fixed = {k: v for k, v in defaults.get("settings", {}).items() if k not in config.space} | config.settings
    ranges = {key: value for key, value in (defaults.get("space", {}) | config.space).items() if key not in fixed}
    space = kind.narrow(
        setup, {key: _resolve_range(f"sweep.{kind.name}.space.{key}", v, setup) for key, v in ranges.items()}
    )
    if empty := [key for key, choices in space.items() if not choices]:
        raise HaluError(f"sweep.{kind.name}.space.{empty[0]} has no choice that suits this model and task. Add one.")
    points = [kind(setup, **point | fixed).settings for point in kind.grid(setup)]
    grid = [point for at, point in enumerate(points) if point not in points[:at]]
    trials = defaults.get("trials", 16) if config.trials is None else config.trials
    return Search(grid, space, trials if space else 0, fixed, config.final)


def boundary_configs(kind: type[Detector], setup: DetectorContext, search: Search) -> list[Detector]:
    """Return unfitted detectors that between them need every feature that any trial of the search will.

    Making them checks every choice, so a bad setting raises HaluError before anything is collected.
    """
    points = [*search.grid, *(point | search.final for point in search.grid)]
    lists = {key: choices for key, choices in search.space.items() if isinstance(choices, list) and search.trials}
    for layer in [{"layer": layer} for layer in lists.get("layer", [])] or [{}]:
        points += [search.fixed | layer | {key: choice} for key, choices in lists.items() for choice in choices]
    detectors = [kind(setup, **point) for point in points]
    for asked in {detector.settings.get("layer") for detector in detectors} - {None}:
        if not isinstance(asked, int) or not 1 <= asked <= setup.model_info.n_layers:
            raise HaluError(
                f"{kind.name}: layer {asked} is out of range: the model has 1 to {setup.model_info.n_layers}. "
                f"Change it under sweep.{kind.name}."
            )
    return detectors


def _resolve_range(where: str, value: Any, setup: DetectorContext) -> Any:
    """Turn one setting's entry in a space into a list of choices or a `{low, high}` range.

    `collected` stands for the collected layers, and `{depths: [...]}` for the layers at those shares of the model's
    depth. `where` names the entry in an error.
    """
    if value == "collected":
        return list(setup.layers)
    if isinstance(value, list):
        return value
    if isinstance(value, dict) and set(value) == {"depths"}:
        return sorted({max(1, round(depth * setup.model_info.n_layers)) for depth in value["depths"]})
    if isinstance(value, dict) and {"low", "high"} <= set(value) <= {"low", "high", "log"}:
        return value
    raise HaluError(f"{where} must be a list of choices, {{low, high, log}}, {{depths: [...]}} or `collected`.")
