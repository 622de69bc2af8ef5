"""A run's record regrouped for reading: one model on one data set, with all that was found there."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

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
    """`results`, `grid` and `sweeps` are those of the largest label budget that has results."""

    store: Store
    run: RunRecord
    collection: CollectionRecord

    @property
    def title(self) -> str:
        return f"{self.collection.model} on {self.collection.data}"

    @property
    def summary(self) -> dict[str, Any]:
        """Empty until the outputs are labelled."""
        return self.collection.summary

    @cached_property
    def by_budget(self) -> dict[int | None, Table]:
        """The results of each label budget, the smallest first."""
        budgets: dict[int | None, Table] = {}
        for row in sorted(self._own("results"), key=lambda row: row["n_train"]):
            budgets.setdefault(row["train_labels"], []).append(row)
        return budgets

    @cached_property
    def results(self) -> Table:
        return self._main(self._own("results"))

    @cached_property
    def grid(self) -> Table:
        return self._main(self._own("grid"))

    @cached_property
    def sweeps(self) -> Table:
        """Each with its `trials`."""
        return [sweep | {"trials": self._folder(sweep).trials()} for sweep in self._main(self._own("sweeps"))]

    @property
    def transfers(self) -> Table:
        """The results here of finalists that learned from other data."""
        return self._main([row for row in self._here("results") if row["trained_on"] != row["data"]])

    @property
    def winners(self) -> Table:
        return [row for row in self.results if row["winner"]]

    @cached_property
    def recommendation(self) -> Recommendation | None:
        """The detector that `halu export` takes, or None before any has been fitted."""
        loaded = (Finalist.load(sweep["detector"], sweep["when"], self._folder(sweep)) for sweep in self.sweeps)
        return recommend(finalists) if (finalists := list(filter(None, loaded))) else None

    @cached_property
    def index(self) -> ExampleIndex:
        """The examples with their stored rows. Use it only once there is a `summary`."""
        return load_index(self.store, self.collection)

    def scores(self, row: Row, split: str = "test") -> pa.Table:
        sweep = next(sweep for sweep in self.sweeps if same_detector(sweep, row))
        return self._folder(sweep).scores().filter(pc.field("split") == split)

    def _folder(self, sweep: Row) -> SweepFolder:
        return SweepFolder(self.store.sweeps / sweep["folder"])

    def _here(self, table: str) -> Table:
        rows = map(vars, self.run.sweeps) if table == "sweeps" else getattr(self.run, table)
        return [row for row in rows if (row["model"], row["data"]) == (self.collection.model, self.collection.data)]

    def _own(self, table: str) -> Table:
        return [row for row in self._here(table) if row["trained_on"] == row["data"]]

    def _main(self, rows: Table) -> Table:
        return [row for row in rows if row["train_labels"] in list(self.by_budget)[-1:]]


def findings_of(store: Store, run: RunRecord) -> list[Findings]:
    return [Findings(store, run, collection) for collection in run.collections]


def same_detector(one: Row, other: Row) -> bool:
    return (one["detector"], one["when"]) == (other["detector"], other["when"])


def detector_title(row: Row) -> str:
    return f"{row['detector']} ({row['when']})"
