"""Results laid out as the papers print them."""

from collections.abc import Callable
from typing import Any

from halu.report.formats import figure
from halu.report.reading_tables import mean_title
from halu.report.results import Table
from halu.store.run_record import RunRecord


def paper_tables(run: RunRecord) -> dict[str, Table]:
    """Return, by title, HALP's Table 1 and its layer-by-tap appendix tables, and SSP's detector-by-data table.

    With several seeds they hold the mean, or the first seed's figures until all the seeds have finished.
    """
    first = run.first_seed()
    results, cells = run.mean_results or first.results, run.mean_grid or first.grid
    tables: dict[str, Table] = {}
    last = {collection.model: collection.n_layers for collection in run.collections}
    for target, metric, title in (("binary", "auroc", "AUROC"), ("chair_i", "mse", "MSE of CHAIR_i")):
        grid = [row for row in cells if row["target"] == target]
        at_last = [row for row in grid if row["layer"] in (None, last[row["model"]])]
        tables[f"{title} by model, decoder taps at the last layer"] = _pivot(at_last, _model_heading, "tap", metric)
        for model in dict.fromkeys(map(_model_heading, grid)):
            rows = [row for row in grid if _model_heading(row) == model and row["layer"]]
            tables[f"{title} by layer: {model}"] = _pivot(rows, lambda row: row["layer"], "tap", metric, "layer")
    for model in last:
        rows = [row for row in results if row["model"] == model and row["data"] == row["trained_on"]]
        tables[f"AUROC by detector: {model}"] = _pivot(rows, _detector_heading, "data", "auroc", "detector")
    mark = " (model-labelled)" * any("model-labelled" in collection.labels for collection in run.collections)
    if run.seeds:
        mark += f". {mean_title(run)}" if run.mean_results else f". Seed {run.seeds[0]} alone"
    return {title + mark: rows for title, rows in tables.items() if rows}


def _budget(row: dict[str, Any]) -> str:
    """Return the words that add a row's label budget to a heading, if it has one."""
    return f", {row['train_labels']} labels" if row["train_labels"] else ""


def _model_heading(row: dict[str, Any]) -> str:
    return f"{row['model']} on {row['data']}{_budget(row)}"


def _detector_heading(row: dict[str, Any]) -> str:
    return f"{row['detector']} ({row['when']}{_budget(row)})"


def _pivot(rows: Table, down: Callable[[Any], Any], across: str, metric: str, heading: str = "model") -> Table:
    """Tabulate `metric` with a row for each value of `down(row)`, and a column for each value of `row[across]`."""
    columns = dict.fromkeys(row[across] for row in rows)
    table = {down(row): {heading: down(row), **columns} for row in rows}
    for row in rows:
        cap = f" (trials capped at {steps} steps)" if (steps := row.get("capped_at_steps")) else ""
        table[down(row)][row[across]] = (figure(row, metric) or row["note"] or "") + cap
        if metric == "mse" and row.get("constant_mse") is not None:
            table[down(row)]["constant"] = figure(row, "constant_mse")
    return list(table.values())
