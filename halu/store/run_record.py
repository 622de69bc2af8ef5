"""What the store records of a run: its experiment, where its rows and sweeps lie, and its result tables."""

from dataclasses import dataclass, field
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
    """One detector's sweep, on one side of generation, at one label budget."""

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

    @staticmethod
    def from_json(record: dict[str, Any]) -> "RunRecord":
        """Build the record from the content of a `run.json` or an `attempt.json`, of any format."""
        parts: dict[str, Any] = {
            "collections": tuple(CollectionRecord(**collection) for collection in record["collections"]),
            "sweeps": tuple(SweepRecord(**sweep) for sweep in record["sweeps"]),
            "results": tuple(record["results"]),
            "grid": tuple(record["grid"]),
        }
        return RunRecord(**record | parts)
