"""What all stages share, with workers that compute nothing costly."""

import numpy as np
import pyarrow as pa
import pytest

from halu.cluster import data, ray_internals
from halu.cluster.resources import Cluster, Resources
from halu.cluster.runtime import connect
from halu.config.experiment import load_experiment
from halu.inference import shared_prefixes
from halu.inference.slots import Slots
from halu.pipeline import stage
from halu.pipeline.generation_spec import GenerationSpec
from halu.pipeline.pictures import hash_pictures, pictures_artifact, store_pictures
from halu.pipeline.plan import plan
from halu.pipeline.run_log import RunLog
from halu.store.index import ExampleIndex
from halu.store.store import Store
from tests.servers import wait_for


class Counting(stage.StageWorker):
    """Takes a second a row by its own clock, and fails once after `fail_after` rows."""

    title = "count"

    def __init__(self, store, fail_after=None):
        self.artifacts = {"things": store.artifact("things", 1, pa.schema({"text": pa.string()}))}
        self.fail_after, self.clock, self.slices, self.done = fail_after, 0, [], []

    def pool(self, cluster, tasks):
        return None

    def compute(self, todo, roles, writer):
        for part in self.paced(todo, writer):
            self.slices.append(len(part))
            for key in part.examples["key"].to_pylist():
                if len(self.done) == self.fail_after:
                    self.fail_after = None
                    raise ConnectionError
                self.clock += 1
                self.done.append(key)
                writer.add({"things": {"key": key, "text": key}})


@pytest.fixture
def cluster(tmp_path):
    return Cluster(Resources(), Store.open(tmp_path / "store"))


def examples(worker, count):
    keys = pa.array([f"k{at}" for at in range(count)])
    return ExampleIndex(pa.table({"id": keys, "group": keys}), {"inputs": worker.artifacts["things"].find(keys)}), keys


def test_no_slice_of_work_is_longer_than_a_kill_may_lose(cluster, monkeypatch):
    worker = Counting(cluster.store)
    monkeypatch.setattr(stage.time, "perf_counter", lambda: worker.clock)
    stage.run_stage(cluster, *examples(worker, 100), worker)
    assert sum(worker.slices) == 100 and 10 < max(worker.slices) <= stage.IN_FLIGHT_SECONDS


def test_a_task_that_ray_runs_again_skips_the_rows_that_it_stored(cluster, monkeypatch):
    def run_twice(_store, work, tasks, _pool, report):
        with pytest.raises(ConnectionError):
            work(*tasks[0], report)
        work(*tasks[0], report)

    monkeypatch.setattr(stage, "run_tasks", run_twice)
    worker = Counting(cluster.store, fail_after=7)
    index, keys = examples(worker, 20)
    stage.run_stage(cluster, index, keys, worker)
    assert worker.done == index.pointers["things"].values("text").to_pylist() == keys.to_pylist()


def test_saved_prefills_survive_a_kill_and_change_no_row(checkpoint, photos, tmp_path, monkeypatch):
    data = {"path": str(photos), "limit": 8}
    experiment = load_experiment({"name": "slow", "model": checkpoint("llava"), "data": data, "max_new_tokens": 4})
    prefilled, counted, prefill = [], [], shared_prefixes.prefill

    def spy(model, prompts, *rest):
        prefilled.extend(prompt.id for prompt in prompts)
        return prefill(model, prompts, *rest)

    def collect(name):
        [collection] = plan(experiment, Cluster(Resources(gpus_per_worker=0), Store.open(tmp_path / name)))
        collection.ingest()
        collection.collect()
        return {role: collection.index.read(role, each.schema.names) for role, each in collection.artifacts.items()}

    monkeypatch.setattr(stage, "run_tasks", lambda _, work, tasks, *rest: [work(*t, counted.append) for t in tasks])
    unsaved = collect("unsaved")
    # Each prefill now seems to take 10 seconds.
    monkeypatch.setattr(GenerationSpec, "estimated_seconds", lambda *_: 10)
    monkeypatch.setattr(shared_prefixes, "prefill", spy)
    counted.clear()
    with monkeypatch.context() as kill, pytest.raises(TypeError):
        kill.setattr(Slots, "step", None)
        collect("saved")
    damaged, *others = tmp_path.glob("saved/artifacts/*/_scratch/*")
    assert len(others) == len(prefilled) - 1 == sum(counted) == 7
    damaged.write_bytes(damaged.read_bytes()[:1000])
    counted.clear()
    saved = collect("saved")
    assert len(prefilled) == 9 and sum(counted) == 8 and not list(tmp_path.glob("saved/artifacts/*/_scratch/*"))
    for role, rows in unsaved.items():
        for row, other in zip(rows, saved[role], strict=True):
            for column, value in row.items():
                close = np.asarray(value).dtype.kind == "f" and np.allclose(value, other[column], atol=2e-3)
                assert close or np.array_equal(value, other[column]), column


def test_rows_are_counted_while_their_task_is_still_running(cluster, tmp_path):
    def work(start, stop, report):
        report(3)
        wait_for((tmp_path / "seen").exists, seconds=60)

    cluster.store.artifact("things", 1, pa.schema([])).create()
    counts = []

    def report(rows):
        counts.append(rows)
        if rows:
            (tmp_path / "seen").touch()

    data.run_tasks(cluster.store, work, [(0, 5)], cluster.light_pool(1), report)
    assert sum(counts) == 3


def test_workers_hash_and_store_the_same_pictures_as_the_driver(cluster, photos, monkeypatch):
    uris = [str(photos.parent / name) for name in (*(f"{i}.png" for i in range(40)), "gone.png", photos.name)]
    in_driver = hash_pictures(cluster, uris, dry_run=True)
    monkeypatch.setattr(data, "MOST_FILES_IN_DRIVER", 0)
    monkeypatch.setattr("halu.datasets.images.locate", None)
    keys, errors = hash_pictures(cluster, uris, dry_run=False)
    assert (keys, errors) == in_driver and list(errors) == [40]
    store_pictures(cluster, uris, keys)
    stored = pictures_artifact(cluster.store).find(keys)
    assert stored.values("image")[39].as_py() == (photos.parent / "39.png").read_bytes()
    assert list(stored.errors) == [41] and "cannot decode" in stored.errors[41]


@pytest.mark.parametrize("verbose", [False, True])
def test_what_a_worker_prints_reaches_the_runs_log(cluster, capfd, verbose):
    ray, words = connect(), f"A worker says {verbose}."
    with RunLog(verbose) as log:
        log.keep_in(cluster.store.runs / "mine")
        ray.get(ray.remote(lambda: print(words, flush=True)).remote())
        wait_for(lambda: words in log._path.read_text(), seconds=30)
    [name] = (logs := cluster.store.runs / "mine/logs").files()
    printed = capfd.readouterr()
    assert words in (logs / name).read().decode() and (words in printed.err, printed.out) == (verbose, "")


def test_rays_private_names_are_still_there(monkeypatch):
    from ray._private import ray_constants
    from ray.serve._private import replica

    bound = []
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda server, address: bound.append(address))
    ray_internals.keep_nodes_on_loopback()
    ray_internals.keep_replica_port_on_loopback()
    replica.add_port_to_grpc_server(None, "[::]:0")
    assert ray_constants.ENABLE_RAY_CLUSTER is False and bound == ["127.0.0.1:0"]
