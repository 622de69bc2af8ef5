"""How much each setting of a sweep mattered."""

from typing import Any

import numpy as np
from scipy.special import fdtri

from halu.report.results import Table

MIN_TRIALS = 8
MOST_LEVELS = 8
BINS = 4


def importance(trials: Table) -> dict[str, float]:
    """The share of the variance in validation AUROC that each setting explains alone, the largest first.

    It is epsilon squared, or 0 where an F-test at 5% cannot tell it from luck, as is common in small sweeps.
    Interactions are not counted, and settings that moved together each get credit. Empty with few trials.
    """
    trials = [trial for trial in trials if trial["auroc"] is not None]
    shares = {}
    for name in dict.fromkeys(name for trial in trials for name in trial["settings"]):
        # None means that it does not apply, as a layer to the vision tap, and would take the tap's credit.
        own = [trial for trial in trials if trial["settings"].get(name) is not None]
        if len(own) >= MIN_TRIALS and (level_T := _levels([trial["settings"][name] for trial in own])).any():
            shares[name] = _explained(np.array([trial["auroc"] for trial in own]), level_T)
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _explained(auroc_T: np.ndarray, level_T: np.ndarray) -> float:
    levels, count = level_T.max() + 1, len(level_T)
    if levels == count or np.ptp(auroc_T) == 0:
        return 0.0
    fitted_T = (np.bincount(level_T, auroc_T) / np.bincount(level_T))[level_T]
    batch_by_tokens = np.sum((auroc_T - fitted_T) ** 2) / (count - levels)
    between = np.sum((fitted_T - auroc_T.mean()) ** 2) / (levels - 1)
    clear = between > batch_by_tokens * fdtri(levels - 1, count - levels, 0.95)
    return float(1 - batch_by_tokens / auroc_T.var(ddof=1)) if clear else 0.0


def _levels(values: list[Any]) -> np.ndarray:
    """Each trial's level of one setting. Numbers that seldom repeat are cut at their quartiles."""
    numbers = [value for value in values if isinstance(value, int | float)]
    if len(set(numbers)) > min(MOST_LEVELS, len(values) / 2):
        edges = np.quantile(sorted(set(numbers)), np.arange(1, BINS) / BINS)
        values = [np.digitize(v, edges) if isinstance(v, int | float) else v for v in values]
    return np.unique([repr(value) for value in values], return_inverse=True)[1]
