"""HALP probes the prompt's forward pass, so the risk is known before a token is generated."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from halu.detectors.base import (
    Collapsed,
    Detector,
    DetectorContext,
    Settings,
    Space,
    add_prefix,
    mean_and_spread,
    select_prefix,
)
from halu.errors import HaluError
from halu.evaluation.metrics import auroc
from halu.features.columns import GROUPS, IMAGE_TAPS, has_tap
from halu.store.rows import Rows

WIDTHS = (1024, 512, 256)
PAPER_TAPS = ("vision", "image", "after_image", "query")
TAPS = (*GROUPS["vision"], *IMAGE_TAPS, "query", "concat")
# Validation is checked this often, so that a large training set stops early too.
CHECK_EVERY_STEPS = 50


@dataclass
class Halp(Detector):
    """HALP fits an MLP to one tap of the prompt, and stops early on the validation rows."""

    tap: str = "query"
    """`concat` is the paper's three taps, at every collected layer, side by side."""
    layer: int | None = None
    target: str = "binary"
    """The probe classifies the `binary` label, or regresses `chair_i`."""
    learning_rate: float = 3e-4
    weight_decay: float = 0.01
    dropout: float = 0.2
    batch_size: int = 64
    epochs: int = 50
    patience: int = 5
    """Training stops after this many validations without a gain."""

    name = "halp"
    sides = ("before",)
    has_grid_table = True

    def __post_init__(self) -> None:
        if self.tap not in TAPS or self.target not in ("binary", "chair_i"):
            raise HaluError(
                f"halp's tap is one of {', '.join(TAPS)}, and its target is binary or chair_i. "
                f"Correct the tap {self.tap!r} or the target {self.target!r}."
            )
        layered = self.tap not in (*GROUPS["vision"], "concat")
        self.layer = (self.setup.model_info.n_layers if self.layer is None else self.layer) if layered else None

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        taps = [tap for tap in (*PAPER_TAPS, "concat") if has_tap(setup.model_info, tap)]
        points = itertools.product(_possible_targets(setup), taps, setup.layers)
        return [{"tap": tap, "layer": layer, "target": target} for target, tap, layer in points]

    @classmethod
    def narrow(cls, setup: DetectorContext, space: Space) -> Space:
        suits = {
            "tap": lambda tap: has_tap(setup.model_info, tap),
            "target": lambda target: target != "chair_i" or target in _possible_targets(setup),
        }
        return {key: list(filter(suits[key], choices)) if key in suits else choices for key, choices in space.items()}

    def needs(self) -> list[str]:
        if self.tap != "concat":
            return [self.tap if self.layer is None else f"{self.tap}_{self.layer}"]
        model_info = self.setup.model_info
        layered = [f"{tap}_{k}" for tap in ("image", "query") if has_tap(model_info, tap) for k in self.setup.layers]
        return ["vision"] * model_info.sees_images + layered

    def fit(self, train: Rows, validation: Rows) -> np.ndarray:
        import torch
        from torch.nn import functional

        x_ND = train.matrix(*self.needs())
        self.weights = dict(zip(("mean", "spread"), mean_and_spread(x_ND), strict=True))
        inputs_ND = torch.from_numpy(self._standardise(x_ND))
        held_ND = torch.from_numpy(self._standardise(validation.matrix(*self.needs())))
        targets_N, held_N = torch.from_numpy(self._targets(train)), self._targets(validation)

        torch.manual_seed(self.setup.seed)
        probe = self._new_probe(x_ND.shape[1])
        with torch.no_grad():
            # Training starts from the constant predictor, so a regression need not first find the mean.
            probe[-1].weight.zero_()
            probe[-1].bias.fill_(targets_N.mean().logit(1e-3) if self.target == "binary" else targets_N.mean())
        loss = functional.binary_cross_entropy_with_logits if self.target == "binary" else functional.mse_loss
        rate = self.learning_rate if self.target == "binary" else self.learning_rate / 3
        optimizer = torch.optim.AdamW(probe.parameters(), rate, weight_decay=self.weight_decay, fused=True)

        best, best_scores_N, waited = -np.inf, None, 0
        epochs = (torch.randperm(len(train)).split(self.batch_size * CHECK_EVERY_STEPS) for _ in range(self.epochs))
        for stretch in itertools.chain.from_iterable(epochs):
            probe.train()
            for batch in stretch.split(self.batch_size):
                optimizer.zero_grad()
                loss(probe(inputs_ND[batch])[:, 0], targets_N[batch]).backward()
                optimizer.step()
            with torch.no_grad():
                scores_N = probe.eval()(held_ND)[:, 0].numpy()
            merit = auroc(held_N, scores_N) if self.target == "binary" else -np.mean((scores_N - held_N) ** 2)
            if merit > best and np.isfinite(scores_N).all():
                best, best_scores_N, waited = merit, scores_N, 0
                self.weights |= add_prefix("probe", {k: v.cpu().numpy().copy() for k, v in probe.state_dict().items()})
            elif (waited := waited + 1) >= self.patience:
                break
        constant_error = np.mean((held_N - float(targets_N.mean())) ** 2)
        if best_scores_N is None or (self.target == "chair_i" and -best > 2 * constant_error):
            raise Collapsed("The probe diverged. Try a lower learning_rate.")
        return best_scores_N

    def score(self, rows: Rows) -> np.ndarray:
        import torch

        x_ND = self._standardise(rows.matrix(*self.needs()))
        with torch.device("meta"):
            probe = self._new_probe(x_ND.shape[1])
        weights = select_prefix("probe", self.weights)
        probe.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()}, assign=True)
        with torch.no_grad():
            return probe.eval()(torch.from_numpy(x_ND))[:, 0].double().numpy()

    def _new_probe(self, inputs: int) -> Any:
        """Return an untrained MLP for this many input features."""
        from torch import nn

        layers: list[nn.Module] = []
        for fan_in, width in itertools.pairwise((inputs, *WIDTHS)):
            layers += [nn.Linear(fan_in, width), nn.ReLU(), nn.Dropout(self.dropout)]
        return nn.Sequential(*layers, nn.Linear(WIDTHS[-1], 1))

    def _standardise(self, x_ND: np.ndarray) -> np.ndarray:
        """Standardise the features in place, by the training rows' mean and spread, and return them."""
        x_ND -= self.weights["mean"]
        x_ND /= self.weights["spread"]
        return x_ND

    def _targets(self, rows: Rows) -> np.ndarray:
        """Return the value that the probe is to predict for each row."""
        return np.asarray(rows["hallucinated" if self.target == "binary" else "chair_i"], dtype=np.float32)


def _possible_targets(setup: DetectorContext) -> list[str]:
    """Return the targets that the labels provide. Only CHAIR's labels have `chair_i`."""
    return ["binary", "chair_i"] if setup.labelled_spans == "object" else ["binary"]
