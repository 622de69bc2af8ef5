"""What Ray Tune and Ray Train need to know of a sweep. `halu.pipeline.sweep.Sweep` provides it."""

from dataclasses import dataclass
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
