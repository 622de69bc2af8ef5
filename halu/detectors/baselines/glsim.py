"""GLSim (Park and Li, 2025) expects a real object to resemble the scene, and the patches that show it."""

from dataclasses import dataclass

import numpy as np

from halu.detectors.base import DetectorContext, ForCaptions, Settings
from halu.detectors.mentions import mention_tokens
from halu.errors import HaluError
from halu.features.columns import upper_layers
from halu.store.rows import Rows
from halu.tasks.span import Span


@dataclass
class GlSim(ForCaptions):
    """A mention's risk falls with its similarity to the scene and to its patches. A caption takes its worst."""

    layer: int | None = None
    weight: float = 0.6
    """The weight of the global similarity. The local one has the rest."""

    name = "glsim"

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

    def score(self, rows: Rows) -> np.ndarray:
        return np.array([max((each.risk or 0.0 for each in row), default=0.0) for row in self.spans(rows)])

    def spans(self, rows: Rows) -> list[list[Span]]:
        vocabulary, spans = self.setup.vocabulary, []
        for text, ends, grounding_T3 in zip(*(rows[column] for column in self.needs()), strict=True):
            mentions, risks = vocabulary.mentions(text), dict[str, float]()
            for mention in mentions:
                _, scene, patches = grounding_T3[mention_tokens(mention, ends)[0]]
                # A repeat may be copied from the text, so the first mention speaks for its category.
                similarity = self.weight * scene + (1 - self.weight) * patches
                risks.setdefault(mention.category, float(1 - similarity) / 2)
            spans.append([Span(*mention, risk=risks[mention.category]) for mention in mentions])
        return spans
