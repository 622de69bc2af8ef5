"""What Ray adds in steady state: the generating stage, beside the same shards in a plain loop.

Steady state is from the first shard's landing to the last's. These shards take seconds, where real ones take minutes.
"""

import tempfile
from pathlib import Path

from halu.cluster.resources import Cluster
from halu.config.experiment import load_experiment
from halu.pipeline.collection import plan
from halu.pipeline.generate import GenerateShard, generate
from halu.store.artifact import in_chunks
from halu.store.store import Store

SHARDS, ROWS = 8, 48


def steady_seconds(experiment, rows, on_ray):
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(experiment.resources, Store.open(folder))
        [collection] = plan(experiment, cluster)
        collection.ingest()
        spec, taps = collection.spec, collection.taps
        for artifact in (spec.generations, *taps.values()):
            artifact.plan(lambda: in_chunks([example.id for example in collection.data.examples], rows))
        if on_ray:
            generate(cluster, spec, taps)
        else:
            list(map(GenerateShard(spec, taps), range(SHARDS)))
        landed = [file.stat().st_mtime for file in Path(spec.generations.folder.path).glob("*.parquet")]
        return max(landed) - min(landed)


def main(options):
    rows = options.rows or ROWS
    changes = ["model=HuggingFaceTB/SmolLM2-135M-Instruct", f"data.path={options.questions}", "detectors=halp"]
    experiment = load_experiment("triviaqa", [*changes, f"data.limit={SHARDS * rows}", "resources.max_workers=1"])
    plain, ours = (steady_seconds(experiment, rows, on_ray) for on_ray in (False, True))
    print(f"{SHARDS - 1} shards of {rows} questions: no Ray {plain:.1f} s, Ray {ours:.1f} s, {ours / plain - 1:+.1%}")
