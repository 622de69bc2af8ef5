"""Calibration, which turns a detector's scores into probabilities."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

MIN_SLOPE = 1e-3


@dataclass(frozen=True)
class Calibrator:
    """A calibrator maps scores to risks by Platt scaling. It is strictly increasing, so it keeps the ranking."""

    centre: float
    spread: float
    slope: float
    intercept: float

    @staticmethod
    def fit(scores_N: np.ndarray, labels_N: np.ndarray) -> "Calibrator":
        """Fit a calibrator to the scores and labels of rows that the detector did not learn from."""
        # scikit-learn's calibrators cannot bound the slope, so a weak detector's ranking could be reversed.
        from scipy.optimize import minimize

        centre, spread = float(np.mean(scores_N)), float(np.std(scores_N)) or 1.0
        x_N = _squash(scores_N, centre, spread)
        # Platt's softened targets keep the fit finite when the classes separate.
        positives = labels_N.sum()
        targets_N = np.where(labels_N, (positives + 1) / (positives + 2), 1 / (len(labels_N) - positives + 2))

        def loss(parameters: np.ndarray) -> float:
            logits_N = parameters[0] * x_N + parameters[1]
            return float(np.sum(np.logaddexp(0, logits_N) - targets_N * logits_N))

        slope, intercept = minimize(loss, [1.0, 0.0], bounds=[(MIN_SLOPE, None), (None, None)]).x
        return Calibrator(centre, spread, float(slope), float(intercept))

    def __call__(self, scores_N: np.ndarray) -> np.ndarray:
        """Return the probability of a hallucination for each score."""
        return expit(self.slope * _squash(scores_N, self.centre, self.spread) + self.intercept)


def _squash(scores_N: np.ndarray, centre: float, spread: float) -> np.ndarray:
    """Standardise the scores, and compress those beyond two spreads so that no outlier rounds to a risk of 1."""
    return 2 * np.arcsinh((np.asarray(scores_N, dtype=np.float64) - centre) / (2 * spread))
