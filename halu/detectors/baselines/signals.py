"""These baselines learn nothing, and need nothing beyond the output."""

from collections.abc import Callable
from typing import Any

import numpy as np

from halu.detectors.base import Detector, ForCaptions
from halu.store.rows import Rows


class Signal(Detector):
    """A signal reduces one per-token column to one number. An empty output scores 0."""

    column: str
    reduce: Callable[[Any], Any]

    def needs(self) -> list[str]:
        return [self.column]

    def score(self, rows: Rows) -> np.ndarray:
        return np.array([self.reduce(value) if len(value) else 0 for value in rows[self.column]], dtype=float)


class Constant(Detector):
    """Every row gets the same score, which shows what chance looks like."""

    name = "constant"
    sides = ("before",)

    def needs(self) -> list[str]:
        return []

    def score(self, rows: Rows) -> np.ndarray:
        return np.zeros(len(rows))


class Length(Signal):
    """The score is the number of output tokens."""

    name, column, reduce = "length", "token_ids", staticmethod(len)


class Perplexity(Signal):
    """The score is the log of the output's perplexity, which ranks outputs in the same order."""

    name, column, reduce = "perplexity", "logprobs", staticmethod(lambda logprobs: -logprobs.mean())


class LeastProbability(Signal):
    """The score is the negative log-probability of the output's least likely token."""

    name, column, reduce = "least_probability", "logprobs", staticmethod(lambda logprobs: -logprobs.min())


class Entropy(Signal):
    """The score is the mean entropy of the distributions that the output's tokens were chosen from."""

    name, column, reduce = "entropy", "entropy", staticmethod(np.mean)


class ObjectCount(ForCaptions):
    """The score is the number of distinct categories that a caption mentions."""

    name = "object_count"

    def needs(self) -> list[str]:
        return ["text"]

    def score(self, rows: Rows) -> np.ndarray:
        vocabulary = self.setup.vocabulary
        return np.array([len({m.category for m in vocabulary.mentions(text)}) for text in rows["text"]], float)
