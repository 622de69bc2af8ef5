"""SSP through Ray Tune, Ray Train and DeepSpeed, against one plain process."""

import sys
import threading
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import halu
from halu.cluster.resources import Cluster, Resources
from halu.cluster.train import train_on_ray
from halu.cluster.training_plan import plan_training
from halu.config.experiment import load_experiment
from halu.detectors.calibrated import CalibratedDetector
from halu.errors import HaluError
from halu.pipeline.labelled_splits import labelled_splits
from halu.pipeline.plan import plan
from halu.pipeline.sweep import Sweep
from halu.store.records import fingerprint
from halu.store.store import Store
from halu.store.sweeps import SweepFolder
from tests import servers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only")


@pytest.fixture(scope="module")
def run(checkpoint, photos, tmp_path_factory):
    experiment = {
        "name": "ssp",
        "model": {"name": checkpoint("llava"), "dtype": "float32"},
        "data": str(photos),
        "max_new_tokens": 8,
        "detectors": ["ssp"],
        # Neither count divides among the lanes or the workers.
        "split": {"train_labels": 21, "validation_labels": 19},
        "sweep": {"ssp": {"trials": 3, "settings": {"epochs": 2, "check_every": 1, "width": 16}}},
        "resources": {"max_workers": 1, "train_workers": 2, "gpus_per_worker": 0},
    }
    store = Store.open(tmp_path_factory.mktemp("store"))
    halu.run(experiment, store.root.uri)
    loaded = load_experiment(experiment)
    cluster = Cluster(loaded.resources, store)
    [collection] = plan(loaded, cluster)
    collection.ingest()
    collection.collect()
    collection.run_extra_passes()
    return cluster, Sweep.of(store, collection.detector_plans[-1], labelled_splits(collection, 21))


def assert_matches_one_process(sweep):
    finalist = CalibratedDetector.load(sweep.folder.detector).detector
    alone = sweep.make(finalist.settings)
    alone.fit(sweep.splits.rows("train"), sweep.splits.rows("validation"))
    for name, weight in alone.weights.items():
        np.testing.assert_allclose(finalist.weights[name], weight, atol=2e-4, rtol=1e-4, err_msg=name)
    stored = sweep.folder.scores().to_pandas().query("split == 'test'")
    np.testing.assert_allclose(stored.score, alone.score(sweep.splits.rows("test")), atol=2e-4)


def test_the_sweep_tries_the_papers_point_and_keeps_the_margins_in_order(run):
    trials = halu.results("ssp", run[0].store.root.uri, trials=True).query("detector == 'ssp'")
    assert len(trials) == 5 and (trials.tau_t <= trials.tau_h).all() and trials.tau_t.nunique() == 4
    assert (
        len(trials.query("optimizer == 'sgd' and tau_t == 0.3 and tau_h == 0.7 and mu == 1 and state == 'complete'"))
        == 1
    )


def test_two_workers_under_zero_2_match_one_process(run):
    assert_matches_one_process(run[1])


def test_ray_train_reads_the_last_checks_metrics_and_checkpoint_from_the_store(run):
    from ray.train import Result

    [folder] = Path(run[1].folder.shared.path).glob("training/*/run-*")
    result = Result.from_path(folder)
    assert [path.name for path in folder.glob("checkpoint_0*")] == ["checkpoint_000002"]
    with result.checkpoint.as_directory() as files:
        progress = torch.load(Path(files) / "checkpoint.pt", weights_only=True)["progress"]
    assert (result.metrics["steps"], result.metrics["validation_auroc"]) == (progress["steps"], progress["auroc"])


def test_two_workers_under_zero_3_match_one_process_though_one_is_killed(run):
    cluster, sweep = run
    sweep = replace(sweep, folder=SweepFolder(sweep.folder.location / "zero-3"))
    settings = sweep.search.grid[0] | {"epochs": 6}
    training = plan_training(Cluster(replace(cluster.resources, zero=3), cluster.store), sweep, 2)

    def kill_a_worker():
        servers.wait_for(
            lambda: any(name.endswith("checkpoint.pt") for name in sweep.folder.location.files(True)),
            pause=0.02,
        )
        children = psutil.Process().children(recursive=True)
        next(child for child in children if child.name().startswith("ray::RayTrainW")).kill()

    killer = threading.Thread(target=kill_a_worker)
    killer.start()
    outcome = train_on_ray(sweep, settings, training, final=True)
    killer.join()
    assert 0 < outcome["resumed_at"] < 36 and len(outcome["history"]) == 6
    assert_matches_one_process(sweep)


def test_an_error_on_one_rank_ends_the_others_and_is_not_retried(run, monkeypatch):
    cluster, sweep = run
    sweep = replace(sweep, folder=SweepFolder(sweep.folder.location / "one-rank-fails"))
    settings = sweep.search.grid[0]
    # Only rank 0 writes the checkpoint, and a folder is in its way. Rank 1 goes on to the next collective.
    folder = sweep.folder.location / "training" / f"{fingerprint(settings)}-2"
    (folder / "first" / "checkpoint_000001" / "checkpoint.pt" / "file").write(b"")
    # A second attempt would find nothing in its way, and succeed.
    monkeypatch.setattr("halu.cluster.train._new_run_name", iter(["first", "second"]).__next__)
    job = (sweep, settings, plan_training(cluster, sweep, 2), True)
    # A collective would wait for half an hour, and leaving the pool abandons its thread.
    with ThreadPool(1) as pool, pytest.raises(HaluError, match=r"checkpoint\.pt"):
        pool.apply_async(train_on_ray, job).get(timeout=400)


def test_deepspeeds_private_name_is_still_there():
    import deepspeed

    assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__ or torch.cuda.is_available()


def test_more_workers_than_the_cluster_can_have_fail_at_once(run):
    with pytest.raises(HaluError, match=r"needs 999 workers, and this cluster can have \d+"):
        plan_training(Cluster(Resources(gpus_per_worker=0, train_workers=999), run[0].store), run[1], 2)


def test_without_deepspeed_one_worker_trains_and_more_are_refused(run, monkeypatch):
    monkeypatch.setattr("halu.cluster.training_plan.find_spec", lambda name: None)
    cluster, sweep = run
    with pytest.raises(HaluError, match="several workers needs DeepSpeed"):
        plan_training(cluster, sweep, 2)
    sweep = replace(sweep, folder=SweepFolder(sweep.folder.location / "alone"))
    training = plan_training(Cluster(Resources(gpus_per_worker=0), cluster.store), sweep, 2)
    assert str(training) == "1 CPU worker"
    train_on_ray(sweep, sweep.search.grid[0], training, final=True)
    assert_matches_one_process(sweep)


def test_an_exported_ssp_scores_as_it_did_in_the_run(run, photos, tmp_path):
    halu.export("ssp", tmp_path, run[0].store.root.uri, detector="ssp")
    stored = run[1].folder.scores().to_pandas().query("split == 'test'")[:6]
    scored = halu.load(tmp_path).score([photos.parent / f"{id[1:]}.png" for id in stored.id])
    np.testing.assert_allclose([row["risk"] for row in scored], stored.risk, atol=1e-3)


@pytest.mark.slow
def test_trials_that_do_not_fit_one_device_go_through_ray_train(checkpoint, questions, tmp_path):
    experiment = {
        "name": "large",
        "model": checkpoint("llama"),
        "data": questions,
        "max_new_tokens": 4,
        "detectors": ["ssp"],
        "sweep": {"ssp": {"trials": 0, "settings": {"max_steps": 2, "noise": "static"}}},
        "resources": {"max_workers": 1, "train_workers": 1, "zero": 3},
    }
    assert "ssp" in set(halu.run(experiment, tmp_path).detector)
    assert (
        list(halu.results("large", tmp_path, trials=True).query("detector == 'ssp'").state) == ["capped at 2 steps"] * 2
    )
    assert len(list(tmp_path.glob("sweeps/ssp*/training/*/run-*/checkpoint_*/checkpoint.pt"))) == 2
