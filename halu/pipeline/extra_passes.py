"""The stage that asks the model more: each pass is computed once, for all the detectors that read it."""

import functools
from dataclasses import dataclass
from typing import Any

from halu.cluster.data import run_stage
from halu.cluster.resources import Cluster
from halu.features import columns
from halu.pipeline.generate import GenerationSpec, plan_shards
from halu.store.artifact import Artifact
from halu.store.parquet import to_table


@dataclass
class PassShard:
    spec: GenerationSpec
    passes: dict[str, Artifact]
    nli: columns.NliModel | None = None

    def __call__(self, shard: int) -> None:
        """Those that judge samples come second, so that they judge the shard of samples that the store kept."""
        names = [name for name, artifact in self.passes.items() if artifact.note(shard) is None]
        self._run(shard, [name for name in names if name not in columns.NLI_PASSES], self.spec.generations)
        if judges := [name for name in names if name in columns.NLI_PASSES]:
            samples = self.passes["samples"]
            self._run(shard, judges, samples, samples.read_shard(shard, ["error", "samples"]).to_pylist())

    def _run(self, shard: int, names: list[str], upstream: Artifact, samples: list[Any] | None = None) -> None:
        # The engine comes first, since it has the quick way to import torch.
        spec, engine = self.spec, self.spec.engine
        from halu.inference.passes import run_passes

        requests, failed = spec.requests(spec.generations.shards[shard], generated=True)
        basis = (upstream.note(shard) or {})["digest"]
        seconds: dict[str, float] = {}
        for name, rows in run_passes(engine, requests, names, self.nli, samples, seconds):
            table = to_table(failed + rows, columns.PASSES[name])
            self.passes[name].write(shard, table, basis, seconds.get(name, 0))


def run_extra_passes(
    cluster: Cluster, spec: GenerationSpec, passes: dict[str, Artifact], nli: columns.NliModel | None = None
) -> None:
    if not passes:
        return
    plan_shards(cluster, spec, passes.values())
    outputs = [(a, passes["samples"] if name in columns.NLI_PASSES else spec.generations) for name, a in passes.items()]
    pool = functools.partial(spec.pool, cluster)
    run_stage(cluster, ", ".join(passes), outputs, PassShard(spec, passes, nli), pool)
