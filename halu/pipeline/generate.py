"""The stages that run the model: generating outputs with their taps, and reading taps that stored outputs lack."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from halu.cluster.resources import Cluster, Pool
from halu.inference.interfaces import OutputGenerator, Request, Row, StateReader
from halu.pipeline.generation_spec import GenerationSpec, stored_requests
from halu.pipeline.label import LabelWorker, label_key
from halu.pipeline.stage import IN_FLIGHT_SECONDS, MAX_LOST_SECONDS, TASK_SECONDS, StageWorker
from halu.store.artifact import Artifact
from halu.store.files import Location
from halu.store.index import ExampleIndex
from halu.store.keys import content_key, output_key
from halu.store.writer import SegmentWriter

MAX_BATCHES_PER_TASK = 32
# A smaller decoding batch spends most of each step reading the weights.
EFFICIENT_BATCH = 16


@dataclass
class ModelWorker(StageWorker):
    """A stage that runs the model with continuous batching, so that its rows finish one by one."""

    spec: GenerationSpec
    taps: dict[str, Artifact]

    _slowness = 1.0
    """How many times its estimate the last task took, which corrects the next estimate for this machine."""

    def pool(self, cluster: Cluster, tasks: int) -> Pool:
        self._pool = self.spec.pool(cluster, tasks)
        return self._pool

    def rows_per_task(self, pool: Pool) -> float:
        rows = TASK_SECONDS / self.spec.estimated_seconds(pool)
        return min(rows, MAX_BATCHES_PER_TASK * (self.spec.batch_size or rows))

    def estimated_seconds(self, requests: Sequence[Request]) -> float:
        """Estimate the time for one of these requests, from their lengths alone."""
        characters = sum(len(text or "") for r in requests for text in (r.question, r.context, r.output))
        return self.spec.estimated_seconds(self._pool, characters / len(requests))

    def timed(
        self,
        requests: Sequence[Request],
        writer: SegmentWriter,
        run: Callable[[], Iterator[Row]],
        prefills_are_saved: bool = False,
    ) -> Iterator[Row]:
        """Yield the rows of `run` with their `seconds`, in batches so small that a kill loses little."""
        engine, estimate = self.spec.engine, self.estimated_seconds(requests)
        seconds_at_risk = estimate * self._slowness
        if prefills_are_saved:
            # A task that beat its estimate may have shared its prefills, which says nothing of its decoding.
            seconds_at_risk = self.spec.decoding_seconds(self._pool) * max(self._slowness, 1)
        # The batches are of equal size, since a step over a few last rows costs nearly as much as a full one.
        batches = math.ceil(len(requests) / max(1, int(IN_FLIGHT_SECONDS / seconds_at_risk)))
        engine.max_rows_in_flight = math.ceil(len(requests) / batches)
        in_flight = min(engine.max_rows_in_flight, engine.batch_size) * seconds_at_risk
        writer.flush_seconds = MAX_LOST_SECONDS - min(in_flight, IN_FLIGHT_SECONDS)
        start = last = time.monotonic()
        for row in run():
            yield row | {"seconds": (now := time.monotonic()) - last}
            last = now
        self._slowness = (last - start) / len(requests) / estimate


@dataclass
class GenerateWorker(ModelWorker):
    """Writes the outputs that are missing, or tokenises the logged ones, and keeps the taps from the same pass."""

    labelling: LabelWorker | None = None
    """A label rule that is quick enough to apply here, which spares starting workers for it."""

    title = "generate"

    def __post_init__(self) -> None:
        labels = self.labelling.artifacts if self.labelling else {}
        self.artifacts = {"generations": self.spec.generations, **self.taps, **labels}

    @property
    def required(self) -> list[str]:
        return ["generations"]

    def compute(self, todo: ExampleIndex, roles: list[str], writer: SegmentWriter) -> None:
        generator: OutputGenerator = self.spec.engine
        reader: StateReader = self.spec.engine
        requests, groups = stored_requests(todo, with_outputs=False), list(self.taps)
        position_of = {request.id: at for at, request in enumerate(requests)}
        truths = self.labelling.ground_truth(todo) if self.labelling else []

        def run() -> Iterator[Row]:
            new = generator.generate_outputs([r for r in requests if r.output is None], groups)
            return itertools.chain(new, reader.read_states([r for r in requests if r.output is not None], groups))

        credits = self._save_slow_prefills(requests, writer)
        for row in self.timed(requests, writer, run, prefills_are_saved=credits is not None):
            writer.credit(-credits.pop(row["id"], 0) if credits else 0)
            if "error" in row:
                writer.add({"generations": row | {"key": row["id"]}})
                continue
            key, at = output_key(row["id"], [row["token_ids"], row["text"]]), position_of[row["id"]]
            rows = {"generations": row | {"key": row["id"], "output_key": key}}
            rows |= {role: row | {"key": key} for role, taps in self.taps.items() if taps.schema.names[0] in row}
            if self.labelling:
                [label] = self.labelling.label([truths[at]], [row["text"]])
                rows["labels"] = label | {"key": label_key(key, todo.examples["truth_key"][at]).as_py()}
            writer.add(rows)

    def after_storing(self, keys: list[str]) -> None:
        if self._may_save_prefills:
            left = self.spec.generations.scratch.files()
            for file in (file for file in map(self._prefill_file, keys) if file.name in left):
                file.delete()

    @property
    def _may_save_prefills(self) -> bool:
        """Whether writing a KV cache costs far less than computing it, as it does for a CPU with a local store."""
        return not (self._pool.gpus or self.spec.store.root.on_s3) and self.spec.model_info.batchable

    def _prefill_file(self, key: str) -> Location:
        """Return the file for an example's prefix, which holds its part of this worker's taps."""
        return self.spec.generations.scratch / f"{content_key([key, *(taps.name for taps in self.taps.values())])}.pt"

    def _save_slow_prefills(self, requests: Sequence[Request], writer: SegmentWriter) -> dict[str, float] | None:
        """Have the engine save each prefill, if the work that a kill may lose would not fill an efficient batch.

        Returns:
            None if prefills are not saved. Otherwise, the share of each unfinished row that the progress bar has
            counted, by id. It fills as the engine runs.
        """
        from halu.inference.saved_prefixes import SavedPrefixes

        engine, seconds = self.spec.engine, self.estimated_seconds(requests)
        share, credits = 1 - self.spec.decoding_seconds(self._pool) / seconds, dict[str, float]()
        slow = seconds * self._slowness * min(EFFICIENT_BATCH, engine.batch_size, len(requests)) > IN_FLIGHT_SECONDS
        engine.saved_prefixes = None
        if not (self._may_save_prefills and slow and share > 0.5 and any(r.output is None for r in requests)):
            return None

        def credit(id: str) -> None:
            writer.credit(share - credits.get(id, 0))
            credits[id] = share

        engine.saved_prefixes = SavedPrefixes(self._prefill_file, credit)
        return credits


@dataclass
class ReadWorker(ModelWorker):
    """Reads the tap groups that stored outputs lack, in one teacher-forced pass."""

    title = "read states"

    def __post_init__(self) -> None:
        self.artifacts = self.taps

    def compute(self, todo: ExampleIndex, roles: list[str], writer: SegmentWriter) -> None:
        reader: StateReader = self.spec.engine
        requests = stored_requests(todo, with_outputs=True)
        for row in self.timed(requests, writer, lambda: reader.read_states(requests, roles)):
            writer.add(dict.fromkeys(roles, row | {"key": row["id"]}))
