"""The stage that asks the model more. Each extra pass is computed once, for all the detectors that read it."""

from dataclasses import dataclass
from typing import Any

from halu.cluster.resources import Cluster, Pool
from halu.features import columns
from halu.models.config import ModelConfig
from halu.pipeline.generation_spec import OUTPUT_KEY, GenerationSpec, stored_requests
from halu.pipeline.stage import TASK_SECONDS, StageWorker
from halu.store.artifact import Artifact
from halu.store.index import ExampleIndex
from halu.store.keys import output_key
from halu.store.writer import SegmentWriter


def pass_artifacts(spec: GenerationSpec, names: list[str], nli: columns.NliModel | None) -> dict[str, Artifact]:
    """Return the artifact of each of these extra passes."""
    artifacts: dict[str, Artifact] = {}
    for name in names:
        schema, settings = columns.PASSES[name], dict[str, Any]()
        if name in columns.NLI_PASSES and nli:
            judge = ModelConfig(nli.name).short_name
            settings = {"samples": artifacts["samples"].name, "nli": judge, "nli_revision": nli.revision}
        schema = schema.append(OUTPUT_KEY) if name == "samples" else schema
        artifacts[name] = spec.derived(name, columns.version_of(name), schema, asks=name, **settings)
    return artifacts


@dataclass
class PassWorker(StageWorker):
    """Runs extra passes on stored outputs.

    A pass that judges samples is keyed by those exact samples. It runs in passing when they are drawn, and
    `on_samples` makes a stage that fills in the rest.
    """

    spec: GenerationSpec
    artifacts: dict[str, Artifact]
    nli: columns.NliModel | None
    on_samples: bool = False

    def __post_init__(self) -> None:
        self.title = ", ".join(self.required)

    @property
    def required(self) -> list[str]:
        return [name for name in self.artifacts if (name in columns.NLI_PASSES) == self.on_samples]

    def pool(self, cluster: Cluster, tasks: int) -> Pool:
        return self.spec.pool(cluster, tasks)

    def rows_per_task(self, pool: Pool) -> float:
        return TASK_SECONDS / self.spec.estimated_seconds(pool)

    def compute(self, todo: ExampleIndex, roles: list[str], writer: SegmentWriter) -> None:
        from halu.inference.passes import run_passes

        engine = self.spec.engine
        names = roles + [name for name in self.artifacts if name in columns.NLI_PASSES and "samples" in roles]
        for part in self.paced(todo, writer):
            requests, seconds, samples = stored_requests(part, with_outputs=True), dict[str, float](), None
            if self.on_samples:
                samples = [
                    row | {"id": r.id} for r, row in zip(requests, part.read("samples", ["samples"]), strict=True)
                ]
            found: dict[str, dict[str, Any]] = {request.id: {} for request in requests}
            for name, rows in run_passes(engine, requests, names, self.nli, samples, seconds):
                for row in rows:
                    found[row["id"]][name] = row | {"key": row["id"], "seconds": seconds.get(name, 0) / len(rows)}
            for key, own in found.items():
                writer.add(_keyed_by_samples(key, own) if "samples" in own else own)


def _keyed_by_samples(key: str, rows: dict[str, Any]) -> dict[str, Any]:
    if "error" in rows["samples"]:
        return {name: row for name, row in rows.items() if name not in columns.NLI_PASSES}
    rows["samples"]["output_key"] = drawn = output_key(key, [rows["samples"]["samples"]])
    return {name: row | {"key": drawn} if name in columns.NLI_PASSES else row for name, row in rows.items()}
