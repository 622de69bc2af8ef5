"""The stages that run the model: generating outputs with their taps, and reading taps that stored outputs lack."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from halu.cluster.resources import Cluster, Pool
from halu.inference.interfaces import OutputGenerator, Request, Row, StateReader
from halu.pipeline.generation_spec import GenerationSpec, stored_requests
from halu.pipeline.label import LabelWorker, label_key
from halu.pipeline.stage import IN_FLIGHT_SECONDS, MAX_LOST_SECONDS, TASK_SECONDS, StageWorker
from halu.store.artifact import Artifact
from halu.store.index import ExampleIndex
from halu.store.keys import output_key
from halu.store.writer import SegmentWriter

MAX_BATCHES_PER_TASK = 32


@dataclass
class ModelWorker(StageWorker):
    """A stage that runs the model with continuous batching, so that its rows finish one by one."""

    spec: GenerationSpec
    taps: dict[str, Artifact]

    def pool(self, cluster: Cluster, tasks: int) -> Pool:
        self._pool = self.spec.pool(cluster, tasks)
        return self._pool

    def rows_per_task(self, pool: Pool) -> float:
        rows = TASK_SECONDS / self.spec.estimated_seconds(pool)
        return min(rows, MAX_BATCHES_PER_TASK * (self.spec.batch_size or rows))

    def timed(
        self, requests: Sequence[Request], writer: SegmentWriter, run: Callable[[], Iterator[Row]]
    ) -> Iterator[Row]:
        """Yield the rows of `run` with their `seconds`, in batches so small that a kill loses little."""
        engine = self.spec.engine
        characters = sum(len(text or "") for r in requests for text in (r.question, r.context, r.output))
        estimate = self.spec.estimated_seconds(self._pool, characters / len(requests))
        # The estimate knows how long these inputs are, and the last task shows how far off it is on this machine.
        seconds_per_row = estimate * getattr(self, "_slowness", 1.0)
        engine.max_rows_in_flight = max(1, int(IN_FLIGHT_SECONDS / seconds_per_row))
        in_flight = min(engine.max_rows_in_flight, engine.batch_size) * seconds_per_row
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

        for row in self.timed(requests, writer, run):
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
