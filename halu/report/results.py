"""A run's tables as rows, from the store alone."""

from typing import Any

from halu.store.run_record import RunRecord
from halu.store.store import Store
from halu.store.sweeps import SweepFolder

Table = list[dict[str, Any]]


def result_rows(store: Store, run: RunRecord, trials: bool = False, grid: bool = False) -> Table:
    return rectangular(trial_rows(store, run) if trials else list(run.grid if grid else run.results))


def rectangular(rows: Table) -> Table:
    """Every row with every column."""
    columns = dict.fromkeys(column for row in rows for column in row)
    return [{column: row.get(column) for column in columns} for row in rows]


def trial_rows(store: Store, run: RunRecord) -> Table:
    """A detector with nothing to sweep has its one fit as its one trial."""
    rows = []
    for sweep in run.sweeps:
        folder = SweepFolder(store.sweeps / sweep.folder)
        trials = folder.trials()
        if not trials and (only := folder.finalist()):
            trials = [only | {"number": 0, "auroc": only["validation_auroc"], "state": "complete"}]
        place = {key: getattr(sweep, key) for key in ("model", "data", "labels", "train_labels", "detector", "when")}
        for trial in trials:
            outcome = {"trial": trial["number"], "state": trial["state"], "validation_auroc": trial["auroc"]}
            rows.append(place | outcome | {"seconds": trial.get("seconds")} | trial["settings"])
    return rows


def summary_rows(run: RunRecord) -> Table:
    return [{"model": c.model, "data": c.data, "labels": c.labels} | c.summary for c in run.collections]
