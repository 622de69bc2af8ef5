"""Lexical similarity (Fomicheva et al., 2020) finds an output risky when other samples share few words."""

import functools
import itertools

import numpy as np

from halu.detectors.base import Detector
from halu.labels.answers import rouge_l
from halu.store.rows import Rows


class LexicalSimilarity(Detector):
    """The score is the mean ROUGE-L between pairs of samples, negated."""

    name = "lexical_similarity"

    def needs(self) -> list[str]:
        return ["samples"]

    def score(self, rows: Rows) -> np.ndarray:
        overlap = functools.cache(lambda first, second: rouge_l(first, [second]))
        pairs = (itertools.combinations(samples, 2) for samples in rows["samples"])
        return np.array([-np.mean([overlap(*pair) for pair in own]) for own in pairs])
