"""What Ray Tune and Ray Train need to know of a sweep. `halu.pipeline.sweep.Sweep` provides it."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from halu.detectors.base import Detector, DetectorContext, Settings, Space
from halu.store.rows import Rows
from halu.store.sweeps import SweepFolder


@dataclass(frozen=True)
class Search:
    """The settings that a sweep tries."""

    grid: list[Settings]
    """The points that are always tried, such as the paper's."""
    space: Space
    """What Optuna draws from."""
    trials: int
    """How many points Optuna draws, beyond the grid."""
    fixed: Settings
    """The settings that every trial shares."""
    final: Settings
    """The settings that change for the finalist's fit."""
    combinations: list[Settings] = field(default_factory=list)
    """The rest of a space that is enumerated, in place of any draws."""
    required: Space = field(default_factory=dict)
    """The part of the space that the user gave. The finalist must lie inside it."""
    window: int = 4
    """A draw depends only on the trials at least this many before it, so this many draws can run at once."""

    @property
    def points(self) -> list[Settings]:
        """The settings that are known in advance. They are the first trials, and are never pruned."""
        return self.grid + self.combinations

    @property
    def size(self) -> int:
        """The number of trials in all."""
        return len(self.points) + self.trials

    @property
    def varied(self) -> list[str]:
        """The names of the settings that can differ between trials."""
        first, drawn = self.points[0], self.space if self.trials else {}
        return [key for key in first if key in drawn or any(point[key] != first[key] for point in self.points)]

    def admits(self, settings: Settings) -> bool:
        """Return whether these settings lie in the user's space. One that does not apply to them is None."""
        return all(settings[key] is None or is_within(settings[key], each) for key, each in self.required.items())


def is_within(value: Any, choices: Any) -> bool:
    """Return whether a value is among a list of choices, or inside a range."""
    if isinstance(choices, list):
        return value in choices
    return value is not None and choices["low"] <= value <= choices["high"]


class Tunable(Protocol):
    """One detector's sweep. It is pickled to the workers."""

    setup: DetectorContext
    search: Search
    folder: SweepFolder
    depth: int

    @property
    def title(self) -> str:
        """What messages call the detector."""

    def rows(self, side: str) -> Rows:
        """Return the `train` or the `validation` rows."""

    def make(self, settings: Settings) -> Any:
        """Return an unfitted detector with these settings."""

    def run_trial(self, settings: Settings) -> dict[str, Any]:
        """Fit a detector that reads stored columns, and return the trial's outcome."""

    def fit_finalist(self) -> None:
        """Fit and store the best settings of a detector that reads stored columns."""

    def finalise(self, detector: Detector, validation_N: np.ndarray, workers: int = 1, save: bool = True) -> None:
        """Calibrate and test a fitted detector. Of several `workers` that share the scoring, one is to `save` it."""
