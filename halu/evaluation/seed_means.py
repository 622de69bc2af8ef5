"""The mean and spread of a result table over seeds. They describe the detectors, and choose nothing.

A seed never moves a test row, so all seeds meet the same resamples of the test groups. The mean's interval is over
those resamples, and the spread is the sample standard deviation of the seeds' figures.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from halu.evaluation.leaderboard import Result
from halu.evaluation.metrics import interval

LEADERBOARD_SIDE = ("model", "data", "trained_on", "train_labels", "when")
"""The rows that agree in these columns have one winner."""
IDENTITY = (*LEADERBOARD_SIDE, "detector", "tap", "layer", "target")
"""The rows that agree in these columns differ only in their seed."""
AVERAGED = ("n_train", "n_validation", "validation_auroc", "cost_ms")


def mean_of_seeds(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Return a row for each detector, or each cell of HALP's grid, with its mean over the seeds' `results`.

    Its `seed` is None, `n_seeds` counts the seeds, and each figure `NAME` has its spread in `NAME_sd`. The first seed's
    results must come first. `winner` and `recommended` are that seed's, and `vs_winner` is against its winner.
    """
    groups: dict[tuple[Any, ...], list[Result]] = {}
    for result in results:
        groups.setdefault(_key(result, IDENTITY), []).append(result)
    winners = {_key(seeds[0], LEADERBOARD_SIDE): seeds for seeds in groups.values() if seeds[0].row.get("winner")}
    return [_mean_row(seeds, winners.get(_key(seeds[0], LEADERBOARD_SIDE))) for seeds in groups.values()]


def _key(result: Result, columns: Sequence[str]) -> tuple[Any, ...]:
    """Return a result's values in the columns that identify it across seeds."""
    return tuple(result.row.get(column) for column in columns)


def _mean_row(seeds: Sequence[Result], winner: Sequence[Result] | None) -> dict[str, Any]:
    """Average one detector's results. `winner` has each seed's result of the first seed's winner."""
    figures = _figures(seeds)
    if winner and "vs_winner" in figures:
        figures["vs_winner"] = figures["auroc"] - _figures(winner)["auroc"]
    row: dict[str, Any] = {}
    for column in dict.fromkeys(column for seed in seeds for column in seed.row):
        values = [seed.row.get(column) for seed in seeds]
        if column == "seed":
            row |= {"seed": None, "n_seeds": len(seeds)}
        elif (figure_SR := figures.get(column)) is not None:
            row |= interval(column, figure_SR.mean(0)) | {f"{column}_sd": float(figure_SR[:, 0].std(ddof=1))}
        elif column in AVERAGED:
            mean = float(np.mean(np.array(values)))
            row[column] = round(mean) if isinstance(values[0], int) else mean
        elif column in ("winner", "recommended"):
            row[column] = values[0]
        elif column in ("note", "capped_at_steps"):
            row[column] = next(filter(None, values), None)
        elif column not in row:
            row[column] = values[0] if values.count(values[0]) == len(values) else None
    return row


def _figures(seeds: Sequence[Result]) -> dict[str, np.ndarray]:
    """Stack the statistics that every seed has. A mean without the seeds that collapsed would flatter the detector."""
    names = [name for name in seeds[0].statistics if all(name in seed.statistics for seed in seeds)]
    return {name: np.stack([seed.statistics[name] for seed in seeds]) for name in names}
