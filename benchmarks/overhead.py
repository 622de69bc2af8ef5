"""What Ray adds in steady state: the generating stage on one actor, beside the same tasks in the driver.

Steady state is from the first segment's landing to the last's.
"""

import tempfile
from pathlib import Path

from halu.cluster.resources import Cluster
from halu.config.experiment import load_experiment
from halu.pipeline.generate import GenerateWorker
from halu.pipeline.plan import plan
from halu.pipeline.stage import run_stage
from halu.store.store import Store

QUESTIONS = 384


class InDriver(GenerateWorker):
    def pool(self, cluster, tasks):
        super().pool(cluster, tasks)


def steady_seconds_per_row(experiment, worker):
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(experiment.resources, Store.open(folder))
        [collection] = plan(experiment, cluster)
        collection.ingest()
        index = collection.index
        keys = index.examples["input_key"].combine_chunks()
        run_stage(cluster, index, keys, worker(collection.spec, collection.taps))
        stored = index.pointers["generations"]
        first, *_, last = (Path(stored.folder.path, name).stat().st_mtime for name in stored.segments)
        return (last - first) / (stored.segment_N > 0).sum()


def main(options):
    rows = options.rows or QUESTIONS
    changes = ["model=HuggingFaceTB/SmolLM2-135M-Instruct", f"data.path={options.questions}", "detectors=halp"]
    experiment = load_experiment("triviaqa", [*changes, f"data.limit={rows}", "resources.max_workers=1"])
    plain, ours = (1000 * steady_seconds_per_row(experiment, worker) for worker in (InDriver, GenerateWorker))
    print(f"{rows} questions: no Ray {plain:.0f} ms each, Ray {ours:.0f} ms, {ours / plain - 1:+.1%}")
