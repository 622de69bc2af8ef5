"""A run's record regrouped for reading: one model on one data set, with all that was found there."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from halu.errors import HaluError
from halu.evaluation.selection import Finalist, Recommendation, recommend
from halu.report.results import Table
from halu.store.index import ExampleIndex
from halu.store.run_record import CollectionRecord, RunRecord
from halu.store.runs import load_index
from halu.store.store import Store
from halu.store.sweeps import SweepFolder

Row = dict[str, Any]


@dataclass
class Findings:
    """The findings of a run for one model on one data set.

    `results`, `grid` and `sweeps` are those of the largest label budget that has results. In a run with `seeds`,
    all but `means` and `by_seed` are the first seed's.
    """

    store: Store
    run: RunRecord
    collection: CollectionRecord

    @property
    def title(self) -> str:
        """The names of the model and the data set, as a heading."""
        return f"{self.collection.model} on {self.collection.data}"

    @property
    def summary(self) -> dict[str, Any]:
        """The counts of examples and labels. It is empty while the run is still collecting."""
        return {} if self.run.state == "collecting" else self.collection.summary

    @cached_property
    def by_budget(self) -> dict[int | None, Table]:
        """The results of each label budget, the smallest first."""
        budgets: dict[int | None, Table] = {}
        for row in sorted(self._trained_here("results"), key=lambda row: row["n_train"]):
            budgets.setdefault(row["train_labels"], []).append(row)
        return budgets

    @cached_property
    def results(self) -> Table:
        """The leaderboard's rows for the detectors that were trained on this data set."""
        return self._at_largest_budget(self._trained_here("results"))

    @cached_property
    def means(self) -> dict[int | None, Table]:
        """The mean results over the seeds for each label budget, the largest first. It is empty without a mean."""
        rows = self._trained_here("mean_results")
        budgets = reversed(self.by_budget) if rows else ()
        return {budget: [row for row in rows if row["train_labels"] == budget] for budget in budgets}

    @property
    def by_seed(self) -> dict[int, Table]:
        """The results of each of the run's `seeds` that has any, at the largest label budget."""
        rows = self._at_largest_budget([row for row in self.run.results if self._is_here(row, "data", "trained_on")])
        return {seed: own for seed in self.run.seeds if (own := [row for row in rows if row["seed"] == seed])}

    def mean_of(self, result: Row) -> Row | None:
        """Return the mean over the seeds of one of `results` or `transfers`, or None if the run has no means."""
        means = self._at_largest_budget(self._tested_here("mean_results"))
        return next((m for m in means if same_detector(m, result) and m["trained_on"] == result["trained_on"]), None)

    @cached_property
    def grid(self) -> Table:
        """The test figures of HALP's layer-by-tap grid."""
        return self._at_largest_budget(self._trained_here("grid"))

    @cached_property
    def sweeps(self) -> Table:
        """The record of each sweep as a dictionary, with its trials under `trials`."""
        return [
            sweep | {"trials": self._folder(sweep).trials()}
            for sweep in self._at_largest_budget(self._trained_here("sweeps"))
        ]

    @property
    def transfers(self) -> Table:
        """The results on this data set of detectors that were trained on another."""
        return self._at_largest_budget(
            [row for row in self._tested_here("results") if row["trained_on"] != row["data"]]
        )

    @property
    def winners(self) -> Table:
        """The result of the winner before generation, and of the winner after it."""
        return [row for row in self.results if row["winner"]]

    @cached_property
    def recommendation(self) -> Recommendation | None:
        """The choice of the rule that `halu export` follows, or None before any detector has been fitted."""
        loaded = (Finalist.load(sweep["detector"], sweep["when"], self._folder(sweep)) for sweep in self.sweeps)
        return recommend(finalists) if (finalists := list(filter(None, loaded))) else None

    @property
    def recommended(self) -> Row | None:
        """The result of the detector that `halu export` writes by default, or None if none has beaten chance.

        It is worked out from the stored scores, since the results of halu 0.2.1 have no column `recommended`.
        """
        if not (best := self.recommendation) or not best.beats_chance:
            return None
        return next((row for row in self.results if same_detector(row, vars(best.finalist))), None)

    @property
    def winners_by_validation_alone(self) -> bool:
        """Whether the stored winners are simply the best on the validation rows, as they were up to halu 0.2.1."""
        return any("recommended" not in row for row in self.results)

    @cached_property
    def index(self) -> ExampleIndex:
        """The examples with their stored rows. They can be read only once there is a `summary`."""
        if not self.summary:
            raise HaluError(f'Run "{self.run.name}" has not labelled its outputs yet. Run it again to finish it.')
        return load_index(self.store, self.collection)

    def scores(self, row: Row, split: str = "test") -> pa.Table:
        """Return the scores that the detector of a result `row` gave to one side of the split."""
        sweep = next(sweep for sweep in self.sweeps if same_detector(sweep, row))
        return self._folder(sweep).scores().filter(pc.field("split") == split)

    def _folder(self, sweep: Row) -> SweepFolder:
        """Return the folder in the store of a sweep that the run's record lists."""
        return SweepFolder(self.store.sweeps / sweep["folder"])

    def _tested_here(self, table: str) -> Table:
        """Return the rows of a table of the run, such as `results` or `sweeps`, that are about this model and data."""
        run = self.run.first_seed()
        rows = map(vars, run.sweeps) if table == "sweeps" else getattr(run, table)
        return [row for row in rows if self._is_here(row, "data")]

    def _is_here(self, row: Row, *data_columns: str) -> bool:
        """Tell whether a row is about this model, and names this data set in each of `data_columns`."""
        return row["model"] == self.collection.model and all(row[c] == self.collection.data for c in data_columns)

    def _trained_here(self, table: str) -> Table:
        """Return the rows of `_tested_here` whose detector also learned from this data set."""
        return [row for row in self._tested_here(table) if row["trained_on"] == row["data"]]

    def _at_largest_budget(self, rows: Table) -> Table:
        """Return the rows of the largest label budget."""
        return [row for row in rows if row["train_labels"] in list(self.by_budget)[-1:]]


def findings_of(store: Store, run: RunRecord) -> list[Findings]:
    """Return the findings for each pair of a model and a data set in the run."""
    return [Findings(store, run, collection) for collection in run.collections]


def same_detector(one: Row, other: Row) -> bool:
    """Tell whether two rows are about the same detector on the same side of generation."""
    return (one["detector"], one["when"]) == (other["detector"], other["when"])


def detector_title(row: Row) -> str:
    """Return a detector's name with its side of generation, such as `halp (before)`."""
    return f"{row['detector']} ({row['when']})"
