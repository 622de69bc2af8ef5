"""A run's rows divided into titled tables, for the formats that people read. Files hold the rows as they are."""

from halu.report.results import Table
from halu.store.run_record import RunRecord

SAID_IN_TITLE = ("when", "model", "data", "labels", "train_labels", "seed", "state")


def result_tables(run: RunRecord, rows: Table) -> dict[str, Table]:
    """Return the rows of a leaderboard or a grid by title: the mean of the seeds, and then each seed's own rows.

    A run that has no mean gives one table, whose title is empty.
    """
    if not (means := [row for row in rows if row.get("n_seeds")]):
        return {"": rows}
    title = f"{mean_title(run)}, with 95% intervals of the mean."
    if "winner" in means[0]:
        title += f" The winners and the recommendation are those of seed {run.seeds[0]}."
    return {
        title: [{column: value for column, value in row.items() if column != "n_seeds"} for row in means],
        "The rows of each seed": [row for row in rows if not row.get("n_seeds")],
    }


def mean_title(run: RunRecord) -> str:
    """Return the words that say what the figures of a table of means are."""
    return f"Mean ± standard deviation over seeds {', '.join(map(str, run.seeds))}"


def trial_tables(rows: Table) -> dict[str, Table]:
    """Return a table of trials for each detector, by title, with its AUROC and only the other columns that vary.

    The title says where the trials ran, and their state if they all share it.
    """
    tables = {}
    for detector in dict.fromkeys(row["detector"] for row in rows):
        first, *others = own = [row for row in rows if row["detector"] == detector]
        shown = [c for c in first if c == "validation_auroc" or any(row[c] != first[c] for row in others)]
        shared = [f"{c}: {first[c]}" for c in SAID_IN_TITLE if c not in shown and first.get(c) is not None]
        tables[f"{detector} ({'; '.join(shared)})"] = [{column: row[column] for column in shown} for row in own]
    return tables
