"""This stage runs the extra passes. Each is computed once, for all the detectors that read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from halu.cluster.resources import Cluster, Pool
from halu.inference.passes import ExtraPass, run_passes
from halu.pipeline.generation_spec import OUTPUT_KEY, GenerationSpec, stored_requests
from halu.pipeline.stage import TASK_SECONDS, StageWorker
from halu.store.artifact import Artifact
from halu.store.index import ExampleIndex
from halu.store.keys import output_key
from halu.store.writer import SegmentWriter


def pass_artifacts(spec: GenerationSpec, passes: Sequence[ExtraPass]) -> dict[str, Artifact]:
    """Return the artifact of each of these extra passes, by name. `samples` comes before the passes that read it."""
    artifacts: dict[str, Artifact] = {}
    for each in passes:
        upstream = {"samples": artifacts["samples"].name} if each.keyed_on == "samples" else {}
        schema = each.schema.append(OUTPUT_KEY) if each.name == "samples" else each.schema
        artifacts[each.name] = spec.derived(each.name, each.version, schema, asks=each.name, **upstream, **each.recipe)
    return artifacts


@dataclass
class PassWorker(StageWorker):
    """A pass worker runs extra passes on stored outputs.

    A pass that is keyed on samples runs straight after they are drawn. With `on_samples`, the worker runs only those
    passes, for the examples whose samples were already stored.
    """

    spec: GenerationSpec
    passes: Sequence[ExtraPass]
    on_samples: bool = False

    def __post_init__(self) -> None:
        self.artifacts = pass_artifacts(self.spec, self.passes)
        self.keyed_on_samples = [each.name for each in self.passes if each.keyed_on == "samples"]
        self.title = ", ".join(self.required)

    @property
    def required(self) -> list[str]:
        return [name for name in self.artifacts if (name in self.keyed_on_samples) == self.on_samples]

    def pool(self, cluster: Cluster, tasks: int) -> Pool:
        return self.spec.pool(cluster, tasks)

    def rows_per_task(self, pool: Pool) -> float:
        return TASK_SECONDS / self.spec.estimated_seconds(pool)

    def compute(self, todo: ExampleIndex, roles: list[str], writer: SegmentWriter) -> None:
        engine = self.spec.engine
        names = roles + (self.keyed_on_samples if "samples" in roles else [])
        passes = [each for each in self.passes if each.name in names]
        for part in self.paced(todo, writer):
            requests, seconds, samples = stored_requests(part, with_outputs=True), dict[str, float](), None
            if self.on_samples:
                samples = [
                    row | {"id": r.id} for r, row in zip(requests, part.read("samples", ["samples"]), strict=True)
                ]
            found: dict[str, dict[str, Any]] = {request.id: {} for request in requests}
            for name, rows in run_passes(engine, requests, passes, samples, seconds):
                for row in rows:
                    found[row["id"]][name] = row | {"key": row["id"], "seconds": seconds.get(name, 0) / len(rows)}
            for key, own in found.items():
                writer.add(self._with_sample_keys(key, own) if "samples" in own else own)

    def _with_sample_keys(self, key: str, rows: dict[str, Any]) -> dict[str, Any]:
        """Key one example's rows that were computed from its samples by those samples. Drop them if sampling failed."""
        if "error" in rows["samples"]:
            return {name: row for name, row in rows.items() if name not in self.keyed_on_samples}
        rows["samples"]["output_key"] = drawn = output_key(key, [rows["samples"]["samples"]])
        return {name: row | {"key": drawn} if name in self.keyed_on_samples else row for name, row in rows.items()}
