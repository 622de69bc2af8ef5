"""`fusion`, the default detector, stacks a kernel ridge on each tap with the token probabilities."""

from typing import ClassVar

import numpy as np

from halu.detectors.base import CrossValidated, Detector, When, add_prefix, select_prefix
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
    """Fusion fits an RBF kernel ridge to each tap, and a logistic regression to their out-of-fold predictions.

    The scores of its members are further inputs to that regression, in which no input may have a negative slope.
    """

    name = "fusion"
    sides: ClassVar[tuple[When, ...]] = ("before", "after")

    @classmethod
    def members(cls) -> tuple[type[Detector], ...]:
        return Perplexity, LeastProbability, Entropy, Objects

    def needs(self) -> list[str]:
        columns = [column for of_tap in self._columns_by_tap().values() for column in of_tap]
        of_members = [column for member in self._members().values() for column in member.needs()]
        return list(dict.fromkeys([*columns, "first_token", *of_members]))

    def fit_all(self, rows: Rows) -> np.ndarray:
        labels_N, groups, signals = rows.labels, rows["group"], []
        self.weights = {}
        for name, columns in self._columns_by_tap().items():
            ridge, held_N1 = fit_ridge(rows.matrix(*columns), labels_N[:, None], groups, radial=True)
            self.weights |= add_prefix(name, ridge)
            signals.append(held_N1[:, 0])
        for name, member in self._members().items():
            signals.append(member.fit_all(rows) if isinstance(member, CrossValidated) else member.score(rows))
            self.weights |= add_prefix(name, member.weights)
        stack, held_N = fit_stack(self._stack_inputs(rows, signals), labels_N, groups, PENALTY, signed=True)
        self.weights |= add_prefix("stack", stack)
        return held_N

    def score(self, rows: Rows) -> np.ndarray:
        taps = self._columns_by_tap().items()
        signals = [
            predict_ridge(select_prefix(name, self.weights), rows.matrix(*columns))[:, 0] for name, columns in taps
        ]
        signals += [member.score(rows) for member in self._members().values()]
        return predict_stack(select_prefix("stack", self.weights), self._stack_inputs(rows, signals))

    def spans(self, rows: Rows) -> list[list[Span]] | None:
        return next(filter(None, (member.spans(rows) for member in self._members().values())), None)

    @staticmethod
    def _stack_inputs(rows: Rows, signals: list[np.ndarray]) -> np.ndarray:
        """Return the signals as columns, with the first token's entropy, which is known before generation too."""
        return np.column_stack([*signals, rows.matrix("first_token")[:, 0]])

    def _columns_by_tap(self) -> dict[str, list[str]]:
        """Return the input columns of each tap's ridge: up to four collected layers, evenly spaced from the top."""
        setup = self.setup
        layers = setup.layers[:: -max(1, len(setup.layers) // MOST_LAYERS)][:MOST_LAYERS]
        taps = ["image_mean", "query", *(["output_last", "output_mean"] if setup.when == "after" else [])]
        columns = {tap: [f"{tap}_{layer}" for layer in layers] for tap in taps if has_tap(setup.model_info, tap)}
        return columns | ({"vision": ["vision"]} if setup.model_info.sees_images else {})

    def _members(self) -> dict[str, Detector]:
        """Return the members that suit this side of generation and this task, by name, each with its weights."""
        kinds = [k for k in self.members() if self.setup.when in k.sides and not k.unsupported_reason(self.setup)]
        return {kind.name: kind(self.setup, select_prefix(kind.name, self.weights)) for kind in kinds}
