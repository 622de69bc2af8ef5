"""CCS (Burns et al., 2022) finds a direction along which "True" and "False" about one output disagree."""

from dataclasses import dataclass

import numpy as np

from halu.detectors.base import DetectorContext, Settings, UsesKvCache, mean_and_spread
from halu.errors import HaluError
from halu.evaluation.metrics import auroc
from halu.features.columns import upper_layers
from halu.store.rows import Rows

RESTARTS = 10


@dataclass
class Ccs(UsesKvCache):
    """CCS fits a linear probe, without labels, to the pairs of states that P(True)'s `verdict` pass stores."""

    layer: int | None = None
    epochs: int = 1000

    name = "ccs"

    def __post_init__(self) -> None:
        self.layers = upper_layers(self.setup.model_info)
        self.layer = self.layers[0] if self.layer is None else self.layer
        if self.layer not in self.layers:
            raise HaluError(f"ccs's layer is one of {self.layers}. Correct the value {self.layer!r}.")

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        return [{"layer": layer} for layer in upper_layers(setup.model_info)]

    def needs(self) -> list[str]:
        return ["said_true", "said_false"]

    def fit(self, train: Rows, validation: Rows) -> np.ndarray:
        import torch

        # Each side is standardised on its own, or the probe would only tell the two words apart.
        mean_2D, spread_2D = mean_and_spread(self._pairs(train))
        self.weights = {"mean": mean_2D, "spread": spread_2D}
        z_N2D = torch.from_numpy(self._standardised(train))
        torch.manual_seed(self.setup.seed)
        # The restarts are the outputs of one layer: Adam moves each as if it were alone.
        probes = torch.nn.Linear(z_N2D.shape[2], RESTARTS)
        optimizer = torch.optim.AdamW(probes.parameters(), 1e-3, weight_decay=0.01)

        def losses() -> torch.Tensor:
            true_NR, false_NR = probes(z_N2D).sigmoid().unbind(1)
            return ((true_NR + false_NR - 1) ** 2 + true_NR.minimum(false_NR) ** 2).mean(0)

        for _ in range(self.epochs):
            optimizer.zero_grad()
            losses().sum().backward()
            optimizer.step()
        self.weights["direction"] = probes.weight[losses().argmin()].detach().numpy()
        # The loss cannot tell which end is the truth. That one bit comes from the labels.
        if auroc(train.labels, self.score(train)) < 0.5:
            self.weights["direction"] = -self.weights["direction"]
        return self.score(validation.blind())

    def score(self, rows: Rows) -> np.ndarray:
        # The score is in logits, since the probabilities saturate and would tie.
        true_N, false_N = (self._standardised(rows) @ self.weights["direction"].astype(float)).T
        return false_N - true_N

    def _pairs(self, rows: Rows) -> np.ndarray:
        """Return each row's two states at the chosen layer: after "True", and after "False"."""
        at = self.layers.index(self.layer or 0)
        sides = [[states_KD[at] for states_KD in rows[column]] for column in self.needs()]
        return np.stack(sides, axis=1, dtype=np.float32)

    def _standardised(self, rows: Rows) -> np.ndarray:
        """Return the pairs of states, each side standardised by its mean and spread over the training rows."""
        return (self._pairs(rows) - self.weights["mean"]) / self.weights["spread"]
