"""HARP and EGH: ridge probes, each on its own kind of feature."""

from dataclasses import dataclass

import numpy as np

from halu.detectors.base import CrossValidated, DetectorContext, Settings
from halu.detectors.baselines.self_evaluation import AsksAgain
from halu.detectors.estimators.ridge import fit_ridge, predict_ridge
from halu.store.rows import Rows


@dataclass
class Probe(CrossValidated):
    radial: bool = True
    """An RBF kernel, which stands in for the papers' MLPs; else a linear one."""

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        return [{"radial": True}, {"radial": False}]

    def features(self, rows: Rows) -> np.ndarray:
        return rows.matrix(*self.needs())

    def fit_all(self, rows: Rows) -> np.ndarray:
        self.weights, held_N1 = fit_ridge(self.features(rows), rows.labels[:, None], rows["group"], self.radial)
        return held_N1[:, 0]

    def score(self, rows: Rows) -> np.ndarray:
        return predict_ridge(self.weights, self.features(rows))[:, 0]


class Harp(Probe):
    """Hu et al., 2025: the output's final states, in the directions that the unembedding reads least."""

    name = "harp"

    def needs(self) -> list[str]:
        return ["weak"]


@dataclass
class Egh(Probe, AsksAgain):
    """Hu et al., 2024: what the prompt changes in the output's states and predictions."""

    mix: float | None = 0.2
    """The paper's λ, the states' weight against the gradient's. None puts the two side by side."""

    name = "egh"

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        return [kernel | {"mix": mix} for kernel in Probe.grid(setup) for mix in (0.0, 0.2, 1.0, None)]

    def needs(self) -> list[str]:
        return ["prompt_shift", "prompt_gradient"]

    def features(self, rows: Rows) -> np.ndarray:
        if self.mix is None:
            return super().features(rows)
        return self.mix * rows.matrix("prompt_shift") + (1 - self.mix) * rows.matrix("prompt_gradient")
