"""A worker uses only the devices that it reserved, and only CUDA devices count as GPUs."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from halu.cluster import resources, runtime
from halu.cluster.resources import Cluster, Resources
from halu.store.store import Store
from tests.servers import Head

PROGRAM = """
import json, os
from halu.cluster.data import run_functions
from halu.cluster.resources import Pool

def look():
    return os.environ.get("CUDA_VISIBLE_DEVICES"), os.getpid()

print(json.dumps([next(run_functions([(look, Pool(1, 1, gpus))])) for gpus in (0, 1, 1, 0)]))
"""


@pytest.mark.slow
def test_on_a_cluster_a_task_sees_the_gpus_that_it_reserved_and_inherits_no_cuda_context():
    head = Head("--num-cpus=1", "--num-gpus=1", CUDA_VISIBLE_DEVICES="5")
    try:
        environment = head.environment | {"RAY_ADDRESS": head.address}
        printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True, timeout=600)
    finally:
        head.close()
    visible, processes = zip(*json.loads(printed.splitlines()[-1]), strict=True)
    assert visible == ("", "5", "5", "")
    assert processes.count(processes[1]) == processes.count(processes[2]) == 1


@pytest.mark.parametrize("address", ["local", "auto"])
def test_workers_are_told_to_hide_the_gpus_that_they_did_not_reserve(monkeypatch, address):
    started = {}
    ray = SimpleNamespace(is_initialized=lambda: False, init=lambda **options: started.update(options))
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr("os.environ", {"RAY_ADDRESS": address})
    monkeypatch.setattr(runtime, "embedded", False)
    monkeypatch.setattr(runtime, "capture_logger", lambda name: None)
    monkeypatch.setattr(runtime.ray_internals, "redirect_worker_output", lambda handler: None)
    monkeypatch.setattr(runtime.ray_internals, "keep_nodes_on_loopback", lambda: None)
    runtime.connect()
    assert started["runtime_env"]["env_vars"]["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] == "1"


@pytest.mark.parametrize(
    ("kind", "gpus"), [("M1", 0), ("M3-Max", 0), ("Intel-GPU-Max-1550", 0), ("L40S", 1), ("M60", 1)]
)
def test_only_cuda_devices_count_as_gpus(monkeypatch, tmp_path, kind, gpus):
    node = {"Alive": True, "Resources": {"CPU": 8, "GPU": 1, f"accelerator_type:{kind}": 1}}
    monkeypatch.setattr(resources, "connect", lambda: SimpleNamespace(nodes=lambda: [node]))
    monkeypatch.setattr(resources, "_autoscaled_groups", list)
    monkeypatch.setattr(runtime, "embedded", False)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    cluster = Cluster(Resources(), Store.open(tmp_path))
    assert (cluster.model_pool(0, 1).gpus, cluster.dtype) == (gpus, "bfloat16" if gpus else "float32")


def test_starting_the_embedded_ray_does_not_change_the_choice_of_device(monkeypatch, tmp_path):
    node = {"Alive": True, "Resources": {"CPU": 8, "GPU": 1}}
    monkeypatch.setattr(resources, "connect", lambda: SimpleNamespace(nodes=lambda: [node]))
    monkeypatch.setattr(resources, "is_attached", lambda: True)
    monkeypatch.setattr(runtime, "embedded", True)
    monkeypatch.setattr("shutil.which", lambda name: None)
    assert Cluster(Resources(), Store.open(tmp_path)).gpus_per_worker == 0
