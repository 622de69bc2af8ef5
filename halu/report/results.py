"""A run's result tables as rows, which are read from the store alone."""

from typing import Any

from halu.errors import HaluError
from halu.evaluation.trial_states import trials_or_only_fit
from halu.store.run_record import RunRecord
from halu.store.store import Store
from halu.store.sweeps import SweepFolder

Table = list[dict[str, Any]]


def result_rows(store: Store, run: RunRecord, trials: bool = False, grid: bool = False) -> Table:
    """Return the run's leaderboard, or else every trial, or else HALP's layer-by-tap grid.

    With several seeds, the rows of their mean come first, and have None as their `seed`. Raises HaluError if the run is
    unfinished and has no such rows yet.
    """
    figures = run.mean_grid + run.grid if grid else run.mean_results + run.results
    rows = rectangular(trial_rows(store, run) if trials else list(figures))
    if rows or run.state == "complete":
        return rows
    name = f'Run "{run.name}"'
    if run.state == "collected":
        raise HaluError(f"{name} was only collected, so it has no results. Use `halu run` on the same experiment.")
    raise HaluError(
        f"{name} has no such results yet: it is still {run.state}, or it failed or was stopped at that stage. "
        "Unless it is still running, run the same `halu run` again, which keeps finished work and shows any error."
    )


def rectangular(rows: Table) -> Table:
    """Give every row every column that any row has, with None where it has no value."""
    columns = dict.fromkeys(column for row in rows for column in row)
    return [{column: row.get(column) for column in columns} for row in rows]


def trial_rows(store: Store, run: RunRecord) -> Table:
    """Return a row for each trial of each sweep. A detector with nothing to sweep has its one fit as its trial."""
    rows = []
    for sweep in run.sweeps:
        folder = SweepFolder(store.sweeps / sweep.folder, store.sweeps / (sweep.cache or sweep.folder))
        place = {key: getattr(sweep, key) for key in ("model", "data", "labels", "train_labels", "detector", "when")}
        place |= {"seed": sweep.seed} if run.seeds else {}
        for trial in trials_or_only_fit(folder):
            outcome = {"trial": trial["number"], "state": trial["state"], "validation_auroc": trial["auroc"]}
            rows.append(place | outcome | {"seconds": trial.get("seconds")} | trial["settings"])
    return rows


def summary_rows(run: RunRecord) -> Table:
    """Return the counts of examples and labels for each model and data set, as `halu collect` prints them."""
    return [{"model": c.model, "data": c.data, "labels": c.labels} | c.summary for c in run.collections]
