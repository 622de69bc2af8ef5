"""Thresholds that keep a stated promise, by exact binomial bounds. An output is flagged above the threshold."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

from halu.errors import HaluError
from halu.evaluation.splits import uniform

KINDS = {
    "false-alarms": "at most {:.4g}% of faithful outputs are flagged",
    "catch": "at least {:.4g}% of hallucinations are flagged",
    "passed": "at most {:.4g}% of what passes is hallucinated",
}


@dataclass(frozen=True)
class Promise:
    """A promise bounds one error rate of a deployed detector. `kind` is a key of `KINDS`, and `rate` is a share."""

    kind: str
    rate: float
    confidence: float = 0.9
    """The chance, over draws of the calibration rows, that the promise holds."""

    @staticmethod
    def parse(text: str, confidence: float = 0.9) -> "Promise":
        """Read a promise as `--promise` takes it, such as `false-alarms=10%`."""
        match = re.fullmatch(rf"({'|'.join(KINDS)})\s*=\s*(\d*\.?\d+)\s*(%?)", text.strip().lower())
        rate = float(match[2]) / (100 if match[3] else 1) if match else 0
        if not match or not 0 < rate < 1:
            raise HaluError(f"halu cannot read the promise {text!r}. Write false-alarms=10%, catch=90% or passed=5%.")
        if not 0 < confidence < 1:
            raise HaluError(f"The confidence is {confidence}. Give a number between 0 and 1, such as 0.9.")
        return Promise(match[1], rate, confidence)

    def __str__(self) -> str:
        return f"{KINDS[self.kind].format(100 * self.rate)}, with {self.confidence:.0%} confidence"

    def threshold(self, risks_N: np.ndarray, labels_N: np.ndarray) -> float:
        """Return a threshold that keeps the promise, or raise HaluError if these rows cannot support one.

        The rows must be independent of each other, and must not have been used to fit or choose the detector.
        """
        hallucinated_N = labels_N.astype(bool)
        if self.kind == "false-alarms":
            faithful = np.sort(risks_N[~hallucinated_N])[::-1]
            return float(faithful[self._errors_allowed(len(faithful), "faithful ")])
        if self.kind == "catch":
            hallucinated = np.sort(risks_N[hallucinated_N])
            return float(np.nextafter(hallucinated[self._errors_allowed(len(hallucinated), "hallucinated ")], 0))
        return self._passing_threshold(risks_N, hallucinated_N)

    @property
    def _error_rate(self) -> float:
        """The share of errors that the promise allows: 10% for `catch=90%`."""
        return 1 - self.rate if self.kind == "catch" else self.rate

    @property
    def _fewest_groups(self) -> int:
        """The number of groups that the promise needs even if the detector makes no error on them."""
        return math.ceil(math.log(1 - self.confidence) / math.log(1 - self._error_rate))

    def _errors_allowed(self, count: int, kind: str) -> int:
        """Return how many errors among `count` groups the promise can bear. `kind` describes them in a message."""
        if count < self._fewest_groups:
            raise HaluError(
                f"The promise ({self}) needs {self._fewest_groups} {kind}calibration groups, and the run has {count}. "
                "Use more data, raise split.calibration, or promise less."
            )
        return int(np.sum(binom.cdf(np.arange(count), count, self._error_rate) <= 1 - self.confidence)) - 1

    def _passing_threshold(self, risks_N: np.ndarray, hallucinated_N: np.ndarray) -> float:
        """Return the threshold of a `passed` promise, by fixed-sequence testing.

        It lets more rows pass for as long as the bound holds, and stops at the bound's first failure.
        """
        self._errors_allowed(len(risks_N), "")
        order = np.argsort(risks_N, kind="stable")
        risks_N, errors_N, passed_N = (
            risks_N[order],
            hallucinated_N[order].cumsum(),
            np.arange(len(order)) + 1,
        )
        # The smallest sets could not bear one error, so the sequence starts where they can, if the rows allow.
        start = max(self._fewest_groups, min(len(order) // 5, 4 * self._fewest_groups))
        candidates = np.flatnonzero(np.append(np.diff(risks_N) > 0, True) & (passed_N >= start))
        holds = binom.cdf(errors_N[candidates], passed_N[candidates], self.rate) <= 1 - self.confidence
        if not holds[0]:
            first = candidates[0]
            raise HaluError(
                f"This detector cannot keep the promise ({self}): {errors_N[first]} of its {first + 1} safest "
                "calibration groups are hallucinated. Use more data or a better detector, or promise less."
            )
        return float(risks_N[candidates[holds.cumprod().sum() - 1]])


def one_of_each_group(ids: Sequence[str], groups: Sequence[str]) -> list[int]:
    """Return the indices of independent rows: one from each group, picked without regard to its label or score."""
    order = sorted(range(len(ids)), key=lambda row: uniform(f"pick {ids[row]}"))
    return sorted({groups[row]: row for row in order}.values())
