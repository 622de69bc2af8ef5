"""Our default: a kernel ridge for each tap over its layers, stacked out of fold with the cheap signals."""

from typing import ClassVar

import numpy as np

from halu.detectors.base import CrossValidated, Detector, When, part, under
from halu.detectors.baselines.signals import Entropy, LeastProbability, Perplexity
from halu.detectors.estimators.ridge import fit_ridge, predict_ridge
from halu.detectors.estimators.stack import fit_stack, predict_stack
from halu.detectors.objects import Objects
from halu.features.columns import has_tap
from halu.store.rows import Rows
from halu.tasks.span import Span

PENALTY = 10.0
MOST_LAYERS = 4


class Fusion(CrossValidated):
    name = "fusion"
    sides: ClassVar[tuple[When, ...]] = ("before", "after")

    @classmethod
    def members(cls) -> tuple[type[Detector], ...]:
        return Perplexity, LeastProbability, Entropy, Objects

    def needs(self) -> list[str]:
        columns = [column for view in self._views().values() for column in view]
        of_members = [column for member in self._members().values() for column in member.needs()]
        return list(dict.fromkeys([*columns, "first_token", *of_members]))

    def fit_all(self, rows: Rows) -> np.ndarray:
        labels_N, groups, signals = rows.labels, rows["group"], []
        self.weights = {}
        for name, columns in self._views().items():
            ridge, held_N1 = fit_ridge(rows.matrix(*columns), labels_N[:, None], groups, radial=True)
            self.weights |= under(name, ridge)
            signals.append(held_N1[:, 0])
        for name, member in self._members().items():
            signals.append(member.fit_all(rows) if isinstance(member, CrossValidated) else member.score(rows))
            self.weights |= under(name, member.weights)
        stack, held_N = fit_stack(self._side_by_side(rows, signals), labels_N, groups, PENALTY, signed=True)
        self.weights |= under("stack", stack)
        return held_N

    def score(self, rows: Rows) -> np.ndarray:
        views = self._views().items()
        signals = [predict_ridge(part(name, self.weights), rows.matrix(*columns))[:, 0] for name, columns in views]
        signals += [member.score(rows) for member in self._members().values()]
        return predict_stack(part("stack", self.weights), self._side_by_side(rows, signals))

    def spans(self, rows: Rows) -> list[list[Span]] | None:
        return next(filter(None, (member.spans(rows) for member in self._members().values())), None)

    @staticmethod
    def _side_by_side(rows: Rows, signals: list[np.ndarray]) -> np.ndarray:
        """With the entropy of the first token, which is known on both sides."""
        return np.column_stack([*signals, rows.matrix("first_token")[:, 0]])

    def _views(self) -> dict[str, list[str]]:
        setup = self.setup
        layers = setup.layers[:: -max(1, len(setup.layers) // MOST_LAYERS)][:MOST_LAYERS]
        taps = ["image_mean", "query", *(["output_last", "output_mean"] if setup.when == "after" else [])]
        views = {tap: [f"{tap}_{layer}" for layer in layers] for tap in taps if has_tap(setup.model_info, tap)}
        return views | ({"vision": ["vision"]} if setup.model_info.sees_images else {})

    def _members(self) -> dict[str, Detector]:
        kinds = [k for k in self.members() if self.setup.when in k.sides and not k.unsupported_reason(self.setup)]
        return {kind.name: kind(self.setup, part(kind.name, self.weights)) for kind in kinds}
