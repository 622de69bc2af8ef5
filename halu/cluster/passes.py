"""The stage that asks the model more: each pass is computed once, for all the detectors that read it."""

import functools
from dataclasses import dataclass
from typing import Any

from halu.cluster.generate import Subject, plan_shards
from halu.cluster.resources import Cluster
from halu.cluster.stage import run_stage
from halu.models import columns
from halu.store.artifact import Artifact
from halu.store.tables import to_table


@dataclass
class PassShard:
    subject: Subject
    passes: dict[str, Artifact]
    nli: columns.NliModel | None = None

    def __call__(self, shard: int) -> None:
        """Those that judge samples come second, so that they judge the shard of samples that the store kept."""
        names = [name for name, artifact in self.passes.items() if artifact.note(shard) is None]
        self._run(shard, [name for name in names if name not in columns.NLI_PASSES], self.subject.generations)
        if judges := [name for name in names if name in columns.NLI_PASSES]:
            samples = self.passes["samples"]
            self._run(shard, judges, samples, samples.read_shard(shard, ["error", "samples"]).to_pylist())

    def _run(self, shard: int, names: list[str], upstream: Artifact, samples: list[Any] | None = None) -> None:
        # The engine comes first, since it has the quick way to import torch.
        subject, engine = self.subject, self.subject.engine
        from halu.models.passes import run_passes

        requests, failed = subject.requests(subject.generations.shards[shard], generated=True)
        basis = (upstream.note(shard) or {})["digest"]
        seconds: dict[str, float] = {}
        for name, rows in run_passes(engine, requests, names, self.nli, samples, seconds):
            table = to_table(failed + rows, columns.PASSES[name])
            self.passes[name].write(shard, table, basis, seconds.get(name, 0))


def run_extra_passes(
    cluster: Cluster, subject: Subject, passes: dict[str, Artifact], nli: columns.NliModel | None = None
) -> None:
    if not passes:
        return
    plan_shards(cluster, subject, passes.values())
    outputs = [
        (a, passes["samples"] if name in columns.NLI_PASSES else subject.generations) for name, a in passes.items()
    ]
    pool = functools.partial(subject.pool, cluster)
    run_stage(cluster, ", ".join(passes), outputs, PassShard(subject, passes, nli), pool)
