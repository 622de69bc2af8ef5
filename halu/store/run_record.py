"""What the store records of a run: its experiment, where its rows and sweeps lie, and its result tables."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

RunState = Literal["collecting", "collected", "sweeping", "complete"]


@dataclass(frozen=True)
class CollectionRecord:
    """One model on one data set."""

    model: str
    data: str
    labels: str
    """Where the labels come from, as the results state it."""
    model_config: dict[str, Any]
    prompting: dict[str, Any]
    n_layers: int
    artifacts: dict[str, str]
    """The name of the artifact in each role."""
    index: str | None = None
    """The file name of its `ExampleIndex`, once the outputs are labelled. A run of format 1 has none."""
    summary: dict[str, Any] = field(default_factory=dict)
    """Counts of examples and labels, once the outputs are labelled."""


@dataclass(frozen=True)
class SweepRecord:
    """One detector's sweep, on one side of generation, at one label budget and one seed."""

    model: str
    data: str
    trained_on: str
    train_labels: int | None
    n_train: int
    n_validation: int
    detector: str
    when: str
    folder: str
    labels: str | None = None
    cache: str | None = None
    """The folder of the trials' outcomes, which it shares with other searches on the same rows."""
    seed: int | None = None
    """Which of the experiment's `seeds` it belongs to. It is None in a run without `seeds`."""


@dataclass(frozen=True)
class RunRecord:
    """A run, as `runs/NAME/run.json` holds it. Each stage writes a new record in place of the last."""

    name: str
    state: RunState
    version: str
    """The release of halu that made it."""
    experiment: dict[str, Any]
    collections: tuple[CollectionRecord, ...] = ()
    sweeps: tuple[SweepRecord, ...] = ()
    results: tuple[dict[str, Any], ...] = ()
    """The leaderboard: a row of test figures for each finalist."""
    grid: tuple[dict[str, Any], ...] = ()
    """The test figures of HALP's layer-by-tap grid."""
    mean_results: tuple[dict[str, Any], ...] = ()
    """The mean and spread of `results` over the seeds, once a run of several seeds is complete."""
    mean_grid: tuple[dict[str, Any], ...] = ()
    """The mean and spread of `grid` over the seeds."""

    @property
    def seeds(self) -> list[int]:
        """The experiment's `seeds`, or an empty list. With them, each sweep and each result row has a `seed`."""
        return self.experiment.get("seeds") or []

    def first_seed(self) -> "RunRecord":
        """Return the run with only its first seed's sweeps and rows, from which alone a detector is chosen.

        One seed's validation rows are another's training rows, so nothing that chooses may pool the seeds.
        """
        if not self.seeds:
            return self
        return replace(
            self,
            sweeps=tuple(sweep for sweep in self.sweeps if sweep.seed == self.seeds[0]),
            results=tuple(row for row in self.results if row["seed"] == self.seeds[0]),
            grid=tuple(row for row in self.grid if row["seed"] == self.seeds[0]),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the content of the record's file. A run without `seeds` has none of the fields that they need."""
        record = asdict(self)
        if not self.seeds:
            del record["mean_results"], record["mean_grid"]
            for sweep in record["sweeps"]:
                del sweep["seed"]
        return record

    @staticmethod
    def from_json(record: dict[str, Any]) -> "RunRecord":
        """Build the record from the content of a `run.json` or an `attempt.json`, of any format."""
        parts: dict[str, Any] = {
            "collections": tuple(CollectionRecord(**collection) for collection in record["collections"]),
            "sweeps": tuple(SweepRecord(**sweep) for sweep in record["sweeps"]),
        }
        parts |= {table: tuple(record.get(table, ())) for table in ("results", "grid", "mean_results", "mean_grid")}
        return RunRecord(**record | parts)
