"""Stacking fits a small logistic regression over signals that were themselves predicted out of fold.

scikit-learn's logistic regression cannot constrain the slopes' signs, nor fit a fold that has only one class.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from halu.detectors.base import mean_and_spread
from halu.detectors.estimators.ridge import Weights
from halu.evaluation.splits import uniform

FOLDS = 10
CLIP = 5.0


def fit_stack(
    x_NF: np.ndarray, y_N: np.ndarray, groups: Sequence[str], penalty: float, signed: bool = False
) -> tuple[Weights, np.ndarray]:
    """Fit the regression, and return its weights and each row's log odds from a fit without its group's fold.

    `penalty` is the strength of the L2 penalty. `signed` says that every signal is known to rise with the risk, so that
    no slope may be negative.
    """
    mean_F, spread_F = mean_and_spread(x_NF.astype(np.float64))
    weights = {"mean": mean_F, "spread": spread_F}
    z_NF = _standardise(weights, x_NF)
    weights["slope"] = _fit_logistic(z_NF, y_N, penalty, signed, np.zeros(z_NF.shape[1]))
    fold_of = {group: int(FOLDS * uniform(f"fold {group}")) for group in set(groups)}
    fold_N, held_N = np.array([fold_of[group] for group in groups]), np.zeros(len(y_N))
    for fold in np.unique(fold_N):
        out_N = fold_N == fold
        slope_F = _fit_logistic(z_NF[~out_N], y_N[~out_N], penalty, signed, weights["slope"])
        # A fold's own intercept leans away from its labels, which would rank a weak fit below chance.
        held_N[out_N] = z_NF[out_N, :-1] @ slope_F[:-1] + weights["slope"][-1]
    return weights, held_N


def predict_stack(weights: Weights, x_NF: np.ndarray) -> np.ndarray:
    """Return each row's log odds, from the weights that `fit_stack` returned."""
    return _standardise(weights, x_NF) @ weights["slope"]


def _standardise(weights: Weights, x_NF: np.ndarray) -> np.ndarray:
    """Standardise and clip the signals, and add a last column of ones for the intercept."""
    z_NF = np.clip((x_NF - weights["mean"]) / weights["spread"], -CLIP, CLIP)
    return np.column_stack([z_NF, np.ones(len(z_NF))])


def _fit_logistic(z_NF: np.ndarray, y_N: np.ndarray, penalty: float, signed: bool, start_F: np.ndarray) -> np.ndarray:
    """Return the slopes, with the intercept last, that minimise the penalised log loss. L-BFGS starts at `start_F`."""
    penalty_F = np.append(np.full(z_NF.shape[1] - 1, penalty), 1e-3)

    def loss(slope_F: np.ndarray) -> tuple[float, np.ndarray]:
        logits_N = z_NF @ slope_F
        value = np.sum(np.logaddexp(0, logits_N) - y_N * logits_N) + penalty_F @ slope_F**2 / 2
        return value, z_NF.T @ (expit(logits_N) - y_N) + penalty_F * slope_F

    bounds = [(0 if signed else None, None)] * (len(start_F) - 1) + [(None, None)]
    return minimize(loss, start_F, jac=True, method="L-BFGS-B", bounds=bounds).x
