"""`linear` is a linear probe on one of the output's states."""

from dataclasses import dataclass

import numpy as np

from halu.detectors.base import CrossValidated, Detector, DetectorContext, Settings
from halu.detectors.estimators.ridge import fit_ridge, predict_ridge
from halu.store.rows import Rows


@dataclass
class OnOutputState(Detector):
    """A detector of this kind reads the output's last or mean state at one layer. Validation chooses which."""

    tap: str = "output_mean"
    layer: int | None = None

    def __post_init__(self) -> None:
        self.layer = self.setup.model_info.middle if self.layer is None else self.layer

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        return [{"tap": tap, "layer": layer} for tap in ("output_last", "output_mean") for layer in setup.layers]

    def needs(self) -> list[str]:
        return [f"{self.tap}_{self.layer}"]


class Linear(OnOutputState, CrossValidated):
    """The probe is a ridge regression, whose penalty is chosen by leaving groups out."""

    name = "linear"

    def fit_all(self, rows: Rows) -> np.ndarray:
        self.weights, held_N1 = fit_ridge(rows.matrix(*self.needs()), rows.labels[:, None], rows["group"])
        return held_N1[:, 0]

    def score(self, rows: Rows) -> np.ndarray:
        return predict_ridge(self.weights, rows.matrix(*self.needs()))[:, 0]
