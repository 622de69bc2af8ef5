"""`RidgeProbe` is the classifier that HARP and EGH share."""

from dataclasses import dataclass

import numpy as np

from halu.detectors.base import CrossValidated, DetectorContext, Settings
from halu.detectors.estimators.ridge import fit_ridge, predict_ridge
from halu.store.rows import Rows


@dataclass
class RidgeProbe(CrossValidated):
    """A ridge probe fits a kernel ridge regression to the features that a subclass gives."""

    radial: bool = True
    """Whether the kernel is RBF, which stands in for the papers' MLPs, or linear."""

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        return [{"radial": True}, {"radial": False}]

    def features(self, rows: Rows) -> np.ndarray:
        """Return the probe's input for each row. By default it is the columns of `needs`, side by side."""
        return rows.matrix(*self.needs())

    def fit_all(self, rows: Rows) -> np.ndarray:
        self.weights, held_N1 = fit_ridge(self.features(rows), rows.labels[:, None], rows["group"], self.radial)
        return held_N1[:, 0]

    def score(self, rows: Rows) -> np.ndarray:
        return predict_ridge(self.weights, self.features(rows))[:, 0]
