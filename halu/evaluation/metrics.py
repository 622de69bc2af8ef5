"""Ranking metrics, and bootstrap intervals over groups. Label 1 is hallucinated; a higher score is riskier.

Point metrics come from scikit-learn. The bootstrap needs every metric under a thousand weightings of the rows, which
`ranking` computes at once. A shape suffix counts rows (N), resamples (R), thresholds (T) or groups (G).
"""

import math
from collections.abc import Sequence

import numpy as np

RESAMPLES = 1000
RESAMPLES_AT_ONCE = 50
MIN_GROUPS_OF_A_CLASS = 5


def _weighted_counts(
    labels_N: np.ndarray, scores_N: np.ndarray, weights_RN: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted true and false positives at each distinct threshold, from no row flagged to all."""
    order = np.argsort(-scores_N, kind="stable")
    ends = np.flatnonzero(np.append(np.diff(scores_N[order]) != 0, True))
    weights_RN, positive_N = weights_RN[:, order], labels_N[order].astype(bool)
    true_RT, false_RT = ((weights_RN * side).cumsum(1)[:, ends] for side in (positive_N, ~positive_N))
    return np.pad(true_RT, ((0, 0), (1, 0))), np.pad(false_RT, ((0, 0), (1, 0)))


def ranking(labels_N: np.ndarray, scores_N: np.ndarray, weights_RN: np.ndarray) -> dict[str, np.ndarray]:
    """Return AUROC, AUPRC, and the true positive rates at 5% and 10% false positives, for each row of weights.

    AUROC is NaN where the weights leave out a whole class.
    """
    true_RT, false_RT = _weighted_counts(labels_N, scores_N, weights_RN)
    with np.errstate(invalid="ignore", divide="ignore"):
        tpr_RT, fpr_RT = true_RT / true_RT[:, -1:], false_RT / false_RT[:, -1:]
        precision_RT = np.nan_to_num(true_RT / (true_RT + false_RT))
    return {
        "auroc": np.trapezoid(tpr_RT, fpr_RT),
        "auprc": (np.diff(tpr_RT) * precision_RT[:, 1:]).sum(1),
        "tpr_at_5": (tpr_RT * (fpr_RT <= 0.05)).max(1),
        "tpr_at_10": (tpr_RT * (fpr_RT <= 0.10)).max(1),
    }


def auroc(labels_N: np.ndarray, scores_N: np.ndarray) -> float:
    """Return the area under the ROC curve. It is NaN if a class has no row, or if a score is not finite."""
    from sklearn.metrics import auc

    labels_N = np.asarray(labels_N, dtype=bool)
    if labels_N.all() or not labels_N.any() or not np.isfinite(scores_N).all():
        return math.nan
    # Fits call this thousands of times, and `roc_auc_score` spends most of its time inspecting the labels.
    return float(auc(*roc_points(labels_N, scores_N)))


def roc_points(labels_N: np.ndarray, scores_N: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the false and the true positive rate at each distinct threshold, from no row flagged to all.

    Both classes must be present, and the scores finite.
    """
    # scikit-learn takes a second to import, which commands that compute no metric should not pay.
    import sklearn
    from sklearn.metrics import roc_curve

    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        false_T, true_T, _ = roc_curve(labels_N, scores_N, drop_intermediate=False)
    return false_T, true_T


def groups_per_class(labels_N: np.ndarray, groups: Sequence[str]) -> tuple[int, int]:
    """Count the groups that hold a faithful row, and those that hold a hallucinated one."""
    pairs = set(zip(groups, labels_N.tolist(), strict=True))
    hallucinated = sum(label for _, label in pairs)
    return len(pairs) - hallucinated, hallucinated


def too_few(labels_N: np.ndarray, groups: Sequence[str]) -> str | None:
    """Return the reason why these test rows are too few for a figure, or None if they are enough."""
    faithful, hallucinated = groups_per_class(labels_N, groups)
    for count, name in ((hallucinated, "hallucinated"), (faithful, "faithful")):
        if count < MIN_GROUPS_OF_A_CLASS:
            return f"only {count} test groups are {name}; a figure needs {MIN_GROUPS_OF_A_CLASS}"
    return None


class Bootstrap:
    """A bootstrap that resamples whole groups. The same groups give the same resamples, so differences are paired.

    Each method returns statistics: arrays whose first entry is the value on the rows as they are, and whose other
    entries are the values on the resamples.
    """

    def __init__(self, groups: Sequence[str], resamples: int = RESAMPLES) -> None:
        names, self.group_N = np.unique(np.asarray(groups), return_inverse=True)
        draws_RG = np.random.default_rng(0).multinomial(len(names), np.full(len(names), 1 / len(names)), resamples)
        self.counts_RG = np.vstack([np.ones(len(names)), draws_RG]).astype(np.uint8)

    def ranking(self, labels_N: np.ndarray, scores_N: np.ndarray) -> dict[str, np.ndarray]:
        """Return a statistic for each metric of the function `ranking`, by the metric's name."""
        starts = range(0, len(self.counts_RG), RESAMPLES_AT_ONCE)
        weights = (self.counts_RG[at : at + RESAMPLES_AT_ONCE, self.group_N].astype(float) for at in starts)
        parts = [ranking(labels_N, scores_N, weights_RN) for weights_RN in weights]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def mean(self, values_N: np.ndarray, weights_N: np.ndarray | None = None) -> np.ndarray:
        """Return the statistic of the values' sum divided by the weights' sum. The weights are 1 by default."""
        totals_G = np.bincount(self.group_N, values_N)
        with np.errstate(invalid="ignore", divide="ignore"):
            return (self.counts_RG @ totals_G) / (self.counts_RG @ np.bincount(self.group_N, weights_N).astype(float))


def interval(name: str, statistic: np.ndarray) -> dict[str, float]:
    """Return a statistic's value and its 95% percentile interval, as `NAME`, `NAME_low` and `NAME_high`."""
    low, high = np.nanpercentile(statistic[1:], [2.5, 97.5])
    return {name: float(statistic[0]), f"{name}_low": float(low), f"{name}_high": float(high)}
