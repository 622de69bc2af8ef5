"""Ranking metrics, and bootstrap intervals over groups. Label 1 is hallucinated; a higher score is riskier."""

from collections.abc import Sequence

import numpy as np

RESAMPLES = 1000
RESAMPLES_AT_ONCE = 50
MIN_GROUPS_OF_A_CLASS = 5


def curve(labels_N: np.ndarray, scores_N: np.ndarray, weights_RN: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The true and false positives at each distinct threshold, from none flagged to all."""
    order = np.argsort(-scores_N, kind="stable")
    ends = np.flatnonzero(np.append(np.diff(scores_N[order]) != 0, True))
    weights_RN, positive_N = weights_RN[:, order], labels_N[order].astype(bool)
    true_RT, false_RT = ((weights_RN * side).cumsum(1)[:, ends] for side in (positive_N, ~positive_N))
    return np.pad(true_RT, ((0, 0), (1, 0))), np.pad(false_RT, ((0, 0), (1, 0)))


def ranking(labels_N: np.ndarray, scores_N: np.ndarray, weights_RN: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric under each row of weights; NaN where a class has none."""
    true_RT, false_RT = curve(labels_N, scores_N, weights_RN)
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
    return float(ranking(labels_N, scores_N, np.ones((1, len(labels_N))))["auroc"][0])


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
    """Resamples of the groups. Every detector meets the same ones, so their differences are paired.

    A statistic is an array whose first entry is on the rows as they are, and the rest on the resamples.
    """

    def __init__(self, groups: Sequence[str], resamples: int = RESAMPLES) -> None:
        names, self.group_N = np.unique(np.asarray(groups), return_inverse=True)
        draws_RG = np.random.default_rng(0).multinomial(len(names), np.full(len(names), 1 / len(names)), resamples)
        self.counts_RG = np.vstack([np.ones(len(names)), draws_RG]).astype(np.uint8)

    def ranking(self, labels_N: np.ndarray, scores_N: np.ndarray) -> dict[str, np.ndarray]:
        starts = range(0, len(self.counts_RG), RESAMPLES_AT_ONCE)
        weights = (self.counts_RG[at : at + RESAMPLES_AT_ONCE, self.group_N].astype(float) for at in starts)
        parts = [ranking(labels_N, scores_N, weights_RN) for weights_RN in weights]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def mean(self, values_N: np.ndarray, weights_N: np.ndarray | None = None) -> np.ndarray:
        """The sum of the values over the sum of the weights, which are 1 by default."""
        totals_G = np.bincount(self.group_N, values_N)
        with np.errstate(invalid="ignore", divide="ignore"):
            return (self.counts_RG @ totals_G) / (self.counts_RG @ np.bincount(self.group_N, weights_N).astype(float))


def interval(name: str, statistic: np.ndarray) -> dict[str, float]:
    """A figure with its 95% percentile interval, as three columns."""
    low, high = np.nanpercentile(statistic[1:], [2.5, 97.5])
    return {name: float(statistic[0]), f"{name}_low": float(low), f"{name}_high": float(high)}
