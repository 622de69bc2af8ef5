"""Asking the model itself whether its output is right."""

import numpy as np
from scipy.special import softmax

from halu.detectors.base import Detector, DetectorContext
from halu.detectors.baselines.variants import Variants
from halu.store.rows import Rows


class AsksAgain(Detector):
    """A detector whose pass goes on from the prompt's cache."""

    @classmethod
    def unsupported_reason(cls, setup: DetectorContext) -> str | None:
        if setup.model_info.batchable:
            return None
        return f"its pass needs plain self-attention layers, which {setup.model_info.model_type!r} lacks"


class PTrue(Variants, AsksAgain):
    """Kadavath et al., 2022: -log P(True); or the log odds of False against True, or of (B) against (A)."""

    name, variants = "p_true", ("true", "words", "letters")

    def needs(self) -> list[str]:
        return ["verdict"]

    def score(self, rows: Rows) -> np.ndarray:
        true_N, false_N, a_N, b_N = rows.matrix("verdict").astype(float).T
        return {"true": -true_N, "words": false_N - true_N, "letters": b_N - a_N}[str(self.variant)]


class Verbalised(Variants, AsksAgain):
    """The probability that the model states, to one decimal: the expected digit, or the likeliest."""

    name, variants = "verbalised", ("expected", "likeliest")

    def needs(self) -> list[str]:
        return ["confidence"]

    def score(self, rows: Rows) -> np.ndarray:
        chances_NK = softmax(rows.matrix("confidence").astype(float), axis=1)
        return 1 - (chances_NK @ np.arange(10) if self.variant == "expected" else chances_NK.argmax(1)) / 10
