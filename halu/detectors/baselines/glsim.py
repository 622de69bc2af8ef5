"""GLSim (Park and Li, 2025) expects a real object to resemble the scene, and the patches that show it."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from halu.detectors.base import DetectorContext, ForCaptions, Settings
from halu.detectors.estimators.stack import fit_stack, predict_stack
from halu.detectors.mentions import mention_tokens
from halu.errors import HaluError
from halu.features.columns import upper_layers
from halu.store.rows import Rows
from halu.tasks.span import Span

PENALTY = 1.0


@dataclass
class GlSim(ForCaptions):
    """A mention's risk falls with its similarity to the scene and to its patches. A caption takes its worst."""

    layer: int | None = None
    weight: float = 0.6
    """The weight of the global similarity. The local one has the rest."""

    name = "glsim"
    changed_in = "0.3.0"

    def __post_init__(self) -> None:
        self.layer = self.setup.model_info.n_layers if self.layer is None else self.layer
        if not 0 <= self.weight <= 1:
            raise HaluError(f"glsim's weight lies between 0 and 1. Correct the value {self.weight!r}.")

    @classmethod
    def unsupported_reason(cls, setup: DetectorContext) -> str | None:
        lacks_tokens = None if setup.model_info.has_image_tokens else "it needs image tokens in the decoder"
        return super().unsupported_reason(setup) or lacks_tokens

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        layers = upper_layers(setup.model_info)
        return [{"layer": layer, "weight": weight} for layer in layers for weight in (0.0, 0.3, 0.6, 1.0)]

    def needs(self) -> list[str]:
        return ["text", "token_ends", f"grounding_{self.layer}"]

    def fit(self, train: Rows, validation: Rows) -> np.ndarray:
        """Fit the logistic map from a mention's distance to its risk. The captions' scores do not depend on it."""
        self.weights = {}
        if self.setup.labelled_spans == "object":
            captions = zip(self._distances(train), train["mentions"], train["group"], strict=True)
            labelled = [
                (distances[category], invented, group)
                for distances, mentions, group in captions
                for category, invented in {m["category"]: m["hallucinated"] for m in mentions}.items()
                if invented is not None and category in distances
            ]
            if labelled:
                distance_M, invented_M, groups = zip(*labelled, strict=True)
                x_M1, y_M = np.array(distance_M)[:, None], np.array(invented_M, float)
                self.weights, _ = fit_stack(x_M1, y_M, groups, PENALTY, signed=True)
        return self.score(validation.blind())

    def held_out_scores(self, train: Rows) -> np.ndarray:
        return self.score(train.blind())

    def score(self, rows: Rows) -> np.ndarray:
        return np.array([max(distances.values(), default=0.0) for distances in self._distances(rows)])

    def spans(self, rows: Rows) -> list[list[Span]]:
        mentions = map(self.setup.vocabulary.mentions, rows["text"])
        return [
            [Span(*mention, risk=self._risk(distances[mention.category])) for mention in own]
            for own, distances in zip(mentions, self._distances(rows), strict=True)
        ]

    def _risk(self, distance: float) -> float:
        """Return the probability that a mention is invented. Without labelled mentions, the distance stands in."""
        return float(expit(predict_stack(self.weights, np.array([[distance]]))[0])) if self.weights else distance

    def _distances(self, rows: Rows) -> list[dict[str, float]]:
        """Return (1 - similarity) / 2 for each category that each row mentions."""
        by_row = []
        for text, ends, grounding_T3 in zip(*(rows[column] for column in self.needs()), strict=True):
            distances: dict[str, float] = {}
            for mention in self.setup.vocabulary.mentions(text):
                _, scene, patches = grounding_T3[mention_tokens(mention, ends)[0]]
                similarity = self.weight * scene + (1 - self.weight) * patches
                # A repeat may be copied from the text, so the first mention speaks for its category.
                distances.setdefault(mention.category, float(1 - similarity) / 2)
            by_row.append(distances)
        return by_row
