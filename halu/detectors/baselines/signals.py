"""The baselines that learn nothing and need nothing beyond the output."""

from collections.abc import Callable
from typing import Any

import numpy as np

from halu.detectors.base import Detector, DetectorContext
from halu.store.rows import Rows


class Signal(Detector):
    """One number from one column. An empty output scores 0."""

    column: str
    reduce: Callable[[Any], Any]

    def needs(self) -> list[str]:
        return [self.column]

    def score(self, rows: Rows) -> np.ndarray:
        return np.array([self.reduce(value) if len(value) else 0 for value in rows[self.column]], dtype=float)


class Constant(Detector):
    name = "constant"
    sides = ("before",)

    def needs(self) -> list[str]:
        return []

    def score(self, rows: Rows) -> np.ndarray:
        return np.zeros(len(rows))


class Length(Signal):
    name, column, reduce = "length", "token_ids", staticmethod(len)


class Perplexity(Signal):
    """Its logarithm, which ranks alike."""

    name, column, reduce = "perplexity", "logprobs", staticmethod(lambda logprobs: -logprobs.mean())


class LeastProbability(Signal):
    name, column, reduce = "least_probability", "logprobs", staticmethod(lambda logprobs: -logprobs.min())


class Entropy(Signal):
    name, column, reduce = "entropy", "entropy", staticmethod(np.mean)


class ObjectCount(Detector):
    """How many distinct categories a caption mentions."""

    name = "object_count"

    @classmethod
    def unsupported_reason(cls, setup: DetectorContext) -> str | None:
        return None if setup.prompting.task.span_kind == "object" else "it is for captions"

    def needs(self) -> list[str]:
        return ["text"]

    def score(self, rows: Rows) -> np.ndarray:
        vocabulary = self.setup.vocabulary
        return np.array([len({m.category for m in vocabulary.mentions(text)}) for text in rows["text"]], float)
