"""Real Ray processes and a real S3 server, with things going wrong."""

import json
import shutil
import subprocess
import time

import pytest
import yaml

from halu.features.columns import GENERATIONS
from halu.labels.rules import LABELS
from halu.report.results import trial_rows
from halu.store.parquet import read_parquet
from halu.store.runs import load_index, read_run
from halu.store.store import Store
from tests import servers
from tests.servers import Head, finishes, wait_for

ROWS, TASKS = 768, 12
STAGES = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
SSP = {
    "trials": 0,
    "settings": {
        "epochs": 12,
        "check_every": 1,
        "optimizer": "sgd",
        "learning_rate": 0.01,
        "standardise": False,
    },
}


@pytest.fixture(scope="module")
def experiment(checkpoint, tmp_path_factory):
    from tests import tiny

    folder = tmp_path_factory.mktemp("experiment")
    rows = [{"question": tiny.sentence(i, 8), "answers": tiny.sentence(ROWS + i, 8).split()} for i in range(ROWS)]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "name": "job",
        "model": {"name": checkpoint("llama"), "dtype": "float32"},
        "data": "questions.jsonl",
        "max_new_tokens": 4,
        "taps": {"layers": [2]},
        "detectors": ["halp"],
        "sweep": {"halp": {"trials": 6, "settings": {"epochs": 3}}, "ssp": SSP},
        "split": {"train_labels": 60, "validation_labels": 40},
        "resources": {"batch_size": 2, "max_workers": 1, "train_workers": 1},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(settings))
    return folder / "job.yaml"


def planned(experiment, uri):
    """The store, and the artifact that the run's outputs will go to. Its batches of 2 give `TASKS` tasks."""
    from halu.cluster.resources import Cluster, Resources
    from halu.config.experiment import load_experiment
    from halu.pipeline.plan import plan

    store = Store.open(uri, write=True)
    [collection] = plan(load_experiment(experiment), Cluster(Resources(gpus_per_worker=0), store))
    return store, collection.spec.generations


def is_actor(command):
    return command.startswith("ray::MapWorker")


def stamps(folder):
    infos = folder.filesystem.get_file_info([(folder / name).path for name in folder.files(recursive=True)])
    return {info.path: info.mtime for info in infos if "/artifacts/" in info.path or "/trials/" in info.path}


def content(store, name="job"):
    run = read_run(store, name)
    index = load_index(store, run.collections[0])
    tables = [
        index.read(role, list(schema.names)) for role, schema in (("generations", GENERATIONS), ("labels", LABELS))
    ]
    return tables, [row["detector"] for row in trial_rows(store, run)].count("halp")


@pytest.fixture(scope="module")
def head(seaweed, experiment):
    head = Head("--num-cpus=2", "--num-gpus=0", HALU_EXPERIMENT=str(experiment), HALU_STORE="s3://halu/jobs")
    yield head
    head.close()


@pytest.fixture(scope="module")
def undisturbed(head):
    command = [servers.BIN / "ray", "job", "submit", "--", "python", "ray_jobs/full_sweep.py"]
    job = subprocess.run(
        command,
        env=head.environment | {"RAY_ADDRESS": head.dashboard},
        capture_output=True,
        text=True,
        check=False,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    assert "test-secret" not in job.stdout + job.stderr
    return content(Store.open("s3://halu/jobs"))


def test_the_job_command_then_results_from_another_process(undisturbed, head, tmp_path):
    assert len(undisturbed[0][0]) == ROWS and undisturbed[1] == 2 + 6
    rows = json.loads(servers.halu("results", "job", "--store", "s3://halu/jobs", "--format", "json").stdout)
    assert {row["detector"] for row in rows} == {"constant", "length", "perplexity", "halp"}
    for command, *options in (["report"], ["export", "--detector", "halp"]):
        done = servers.halu(command, "job", *options, "--store", "s3://halu/jobs", "--out", tmp_path / command)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "export/detector.json").exists() and "halp" in (tmp_path / "report").read_text()


def test_an_actor_killed_two_jobs_at_once_and_a_truncated_segment(undisturbed, head, experiment, s3_uri):
    store, generations = planned(experiment, s3_uri)
    drivers = [head.drive("run", "--store", s3_uri) for _ in range(2)]
    wait_for(lambda: len(generations.segments()) >= 3)
    head.running(is_actor)[0].kill()
    assert len(generations.segments()) < TASKS
    for driver in drivers:
        finishes(driver)
    assert content(store) == undisturbed

    used = load_index(store, read_run(store, "job").collections[0]).pointers["generations"].used_segments
    keys = set(read_parquet(generations.folder / used[3])["key"].to_pylist())
    # The other job may have written the same rows.
    for file in (generations.folder / name for name in generations.segments()):
        if keys & set(read_parquet(file)["key"].to_pylist()):
            keys |= set(read_parquet(file)["key"].to_pylist())
            file.write(file.read()[:500])
    before, segments = stamps(store.root), set(generations.segments())
    finishes(head.drive("run", "--store", s3_uri))
    assert content(store) == undisturbed and stamps(store.root).items() >= before.items()
    new = [
        read_parquet(generations.folder / name)["key"].to_pylist() for name in set(generations.segments()) - segments
    ]
    assert new and {key for own in new for key in own} <= keys
    assert not any("/trials/" in path for path in stamps(store.root).keys() - before.keys())


def test_two_jobs_with_overlapping_rows(undisturbed, head, experiment, s3_uri, tmp_path):
    lines, parts = (experiment.parent / "questions.jsonl").read_text().splitlines(), [slice(0, 200), slice(100, 300)]
    for name, part in zip("ab", parts, strict=True):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines[part]))
    drivers = [head.drive("collect", "--store", s3_uri, f"name={n}", f"data.path={tmp_path}/{n}.jsonl") for n in "ab"]
    for driver, name, part in zip(drivers, "ab", parts, strict=True):
        finishes(driver)
        assert content(Store.open(s3_uri), name)[0] == [table[part] for table in undisturbed[0]]


@pytest.mark.slow
def test_the_driver_killed_during_collection_the_sweep_and_training(undisturbed, head, experiment, s3_uri):
    store, generations = planned(experiment, s3_uri)

    def count(part):
        return sum(part in name for name in store.sweeps.files(recursive=True))

    kept = {}
    arguments = ["run", "--store", s3_uri, "detectors=[halp,ssp]", "sweep.ssp.settings.noise=static"]
    for moment in (
        lambda: len(generations.segments()) >= 3,
        lambda: count("/trials/") >= 3,
        lambda: count("checkpoint.pt"),
    ):
        driver = head.drive(*arguments)
        wait_for(lambda moment=moment, driver=driver: moment() or driver.poll() is not None)
        driver.kill()
        assert driver.wait() == -9 and stamps(store.root).items() >= kept.items()
        kept = stamps(store.root)
    so_far = servers.halu("results", "job", "--store", s3_uri)
    assert "halp" in so_far.stdout and "not finished" in so_far.stderr
    finishes(head.drive(*arguments))
    assert content(store) == undisturbed and stamps(store.root).items() >= kept.items()
    [outcome] = [name for name in store.sweeps.files(recursive=True) if name.endswith("outcome.json")]
    assert json.loads((store.sweeps / outcome).read())["resumed_at"] > 0


@pytest.mark.slow
def test_s3_down_for_a_minute(undisturbed, head, experiment, s3_uri, seaweed):
    store, generations = planned(experiment, s3_uri)
    driver = head.drive("run", "--store", s3_uri)
    wait_for(lambda: len(generations.segments()) >= 3)
    seaweed.process.terminate()
    seaweed.process.wait()
    time.sleep(60)
    assert driver.poll() is None
    seaweed.start()
    finishes(driver)
    assert content(store) == undisturbed


@pytest.mark.slow
def test_a_full_disk(undisturbed, head, experiment, tmp_path):
    if not shutil.which("mount") or subprocess.call(["mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs", tmp_path]):
        pytest.skip("needs the right to mount a small file system")
    try:
        store, generations = planned(experiment, tmp_path / "store")
        assert "No space left on device" in finishes(head.drive("run", "--store", store.root), status=1)
        kept = stamps(store.root)
        assert 0 < len(generations.segments()) < TASKS
        subprocess.check_call(["mount", "-o", "remount,size=200m", tmp_path])
        finishes(head.drive("run", "--store", store.root))
        assert content(store) == undisturbed and stamps(store.root).items() >= kept.items()
    finally:
        subprocess.check_call(["umount", "--lazy", tmp_path])


@pytest.mark.slow
def test_the_autoscaler_adds_gpu_nodes_replaces_a_lost_one_and_removes_them(undisturbed, experiment, s3_uri):
    from ray.autoscaler._private.fake_multi_node import node_provider

    spot = {"CPU": 1, "GPU": 1, "object_store_memory": 200_000_000}
    config = {
        "cluster_name": "fake",
        "max_workers": 2,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{stage}_commands": [] for stage in STAGES},
        "idle_timeout_minutes": 0.2,
        "provider": {
            "type": "external",
            "module": f"{node_provider.__name__}.FakeMultiNodeProvider",
            "head_node_id": node_provider.FAKE_HEAD_NODE_ID,
            **dict.fromkeys(
                (
                    "use_node_id_as_ip",
                    "disable_node_updaters",
                    "disable_launch_config_check",
                    "launch_multiple",
                ),
                True,
            ),
        },
        "head_node_type": node_provider.FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            node_provider.FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu_spot": {"resources": spot, "node_config": {}, "min_workers": 0, "max_workers": 2},
        },
    }
    ids = dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), node_provider.FAKE_HEAD_NODE_ID)
    settings = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        **ids,
    }
    head = Head("--num-cpus=0", "--num-gpus=0", autoscaling=config, **settings)

    def worker_nodes():
        return head.running(lambda command: "raylet/raylet" in command and "GPU,1" in command)

    try:
        store, generations = planned(experiment, s3_uri)
        impossible = head.drive("run", experiment, "--store", s3_uri, "resources.gpus_per_worker=2")
        assert "needs 2 GPUs, and the largest node that this cluster can have has 1" in finishes(impossible, status=1)
        assert not worker_nodes()
        driver = head.drive("run", experiment, "--store", s3_uri)
        wait_for(lambda: len(generations.segments()) >= 3 or driver.poll() is not None)
        [actor] = head.running(is_actor)
        assert actor.parent() in worker_nodes()
        actor.parent().kill()
        finishes(driver)
        assert content(store) == undisturbed
        wait_for(lambda: not worker_nodes())
    finally:
        head.close()
