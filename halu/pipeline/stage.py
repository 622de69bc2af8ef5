"""What every stage does: find the examples whose rows the store lacks, and have workers compute just those."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halu.cluster.data import run_tasks
from halu.cluster.resources import Cluster, Pool
from halu.errors import HaluError
from halu.progress import bar, say
from halu.store.artifact import Artifact
from halu.store.index import ExampleIndex
from halu.store.keys import content_key
from halu.store.writer import SegmentWriter

# A kill loses the rows that a worker is computing and those that wait to be written: at most the first figure.
MAX_LOST_SECONDS, IN_FLIGHT_SECONDS = 30, 25
TASK_SECONDS = 120
MIN_TASK_ROWS, MAX_TASK_ROWS = 8, 2048


class StageWorker(ABC):
    """The work of one stage. It is sent to each Ray actor, so it loads its model on first use."""

    title: str
    """What the progress bar calls the stage."""
    artifacts: dict[str, Artifact]
    """Everything that it writes, by role. See `SegmentWriter` for the order."""
    seconds_per_row: float | None = None
    """How long one row took in the work that it has done so far."""

    @property
    def required(self) -> list[str]:
        """The roles in which every example must have a row when the stage ends. It may write the others in passing."""
        return list(self.artifacts)

    @abstractmethod
    def pool(self, cluster: Cluster, tasks: int) -> Pool | None:
        """Return the workers to start for up to this many tasks, or None if the driver does them sooner by itself."""

    @abstractmethod
    def compute(self, todo: ExampleIndex, roles: list[str], writer: SegmentWriter) -> None:
        """Compute these roles' rows for the examples, each under its `key`, and add them to the writer."""

    def after_storing(self, keys: list[str]) -> None:  # noqa: B027
        """Delete any partial work that was saved for these rows, which are now in the store."""

    def rows_per_task(self, pool: Pool) -> float:
        """Return how many rows a worker should take at a time."""
        return 256

    def paced(self, todo: ExampleIndex, writer: SegmentWriter) -> Iterator[ExampleIndex]:
        """Cut a task into slices that each take no longer than a kill may lose, for work that ends all at once."""
        writer.flush_seconds, start = MAX_LOST_SECONDS - IN_FLIGHT_SECONDS, 0
        while start < len(todo):
            size = max(1, int(0.8 * IN_FLIGHT_SECONDS / self.seconds_per_row)) if self.seconds_per_row else 4
            began, part = time.perf_counter(), todo.take(range(start, min(start + size, len(todo))))
            yield part
            self.seconds_per_row, start = (time.perf_counter() - began) / len(part), start + len(part)


def run_stage(
    cluster: Cluster, index: ExampleIndex, keys: pa.Array, worker: StageWorker, dry_run: bool = False
) -> None:
    """Compute the rows that the store lacks, and point the index at every example's row.

    Args:
        keys: The key of each example's row in this stage. It is null for an example that the stage passes over.
        dry_run: Only look up what is stored.
    """

    def look_up() -> np.ndarray:
        index.pointers |= {role: worker.artifacts[role].find(keys) for role in worker.required}
        stored_N = np.all([index.pointers[role].stored_N for role in worker.required], axis=0)
        return np.flatnonzero(np.asarray(keys.is_valid()) & ~stored_N)

    missing_M = look_up()
    if dry_run or not len(missing_M):
        return
    todo = _in_reading_order(index, keys, missing_M)
    _say_why(cluster, worker, len(todo))
    for artifact in worker.artifacts.values():
        artifact.create()
    pool, total = worker.pool(cluster, math.ceil(len(todo) / MIN_TASK_ROWS)), pc.count_distinct(keys).as_py()
    # Every worker gets the same number of equal tasks, so that none is left to finish alone.
    most = min(max(worker.rows_per_task(pool), MIN_TASK_ROWS), MAX_TASK_ROWS) if pool else MAX_TASK_ROWS
    workers = pool.workers if pool else 1
    size = math.ceil(len(todo) / (workers * math.ceil(len(todo) / most / workers)))
    tasks = [(start, min(start + size, len(todo))) for start in range(0, len(todo), size)]
    with bar(worker.title, total, total - len(todo)) as progress:
        # A task that is run again after a kill may count a row twice.
        run_tasks(
            cluster.store, _Task(worker, todo), tasks, pool, lambda n: progress.update(min(n, total - progress.n))
        )
        progress.update(total - progress.n)
    if len(lost_M := look_up()):
        raise HaluError(
            f"The rows of {len(lost_M):,} examples left the store {cluster.store.root} during the stage "
            f"{worker.title!r}. Run the same command again to compute them."
        )


@dataclass
class _Task:
    """Runs a worker on one range of the examples that are to do."""

    worker: StageWorker
    todo: ExampleIndex

    def __call__(self, start: int, stop: int, report: Callable[[int], None]) -> None:
        todo, artifacts = self.todo.take(range(start, stop)), self.worker.artifacts
        keys = todo.examples["key"].to_pylist()
        # The tag finds what an earlier try of this task stored before it was killed, or another job with the same one.
        tag, missing = content_key(keys), {}
        for role in self.worker.required:
            stored = artifacts[role].keys_tagged(tag)
            missing[role] = ~todo.pointers[role].stored_N & np.array([key not in stored for key in keys])
        if len(left_M := np.flatnonzero(np.any(list(missing.values()), axis=0))):
            with SegmentWriter(artifacts, tag, report) as writer:
                self.worker.compute(todo.take(left_M), [role for role in missing if missing[role].any()], writer)
        self.worker.after_storing(keys)


def _in_reading_order(index: ExampleIndex, keys: pa.Array, positions: np.ndarray) -> ExampleIndex:
    """Return one example for each of these keys, so ordered that a task reads few segments and shares prefixes."""
    own = keys.take(positions)
    positions = positions[pc.index_in(pc.unique(own), own).to_numpy()]
    source = index.pointers.get("pictures") or index.pointers["inputs"]
    groups = index.examples["group"].take(positions)
    first_of_group_M = pc.index_in(groups, groups).to_numpy()
    positions = positions[np.lexsort([source.row_N[positions], first_of_group_M, source.segment_N[positions]])]
    todo = index.take(positions)
    return ExampleIndex(todo.examples.append_column("key", keys.take(positions)), todo.pointers)


def _say_why(cluster: Cluster, worker: StageWorker, count: int) -> None:
    """Name the setting that keeps earlier work from being reused, if the recipe is new to the store."""
    artifact = worker.artifacts[worker.required[0]]
    changed = [] if artifact.folder.is_folder() else cluster.store.changed_settings(artifact)
    if changed and "generations" not in changed:
        say(
            f"The store has earlier work with another {' and '.join(changed)}, so the stage {worker.title!r} will "
            f"compute {count:,} rows again. The earlier ones are kept."
        )
