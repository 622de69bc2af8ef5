"""These tests plan runs against a mock of the Hugging Face hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from halu.errors import HaluError
from halu.models.access import check_checkpoint
from halu.models.config import ModelConfig
from tests.servers import free_ports, mock_server

COMMIT = "c" * 40
INDEX = json.dumps({"weight_map": {"a": "part-1.safetensors"}}).encode()
FILES = {"config.json": b"{}", "model.safetensors.index.json": INDEX, "part-1.safetensors": b"weights"}
# huggingface_hub reads HF_ENDPOINT when it is imported, so each batch of cases runs in a new process.
SCRIPT = """
import json, os, sys
from halu.cluster.resources import Cluster
from halu.config.experiment import load_experiment
from halu.datasets.sources import HOMES
from halu.errors import HaluError
from halu.pipeline.model_checks import check_models, named_models
from halu.pipeline.plan import plan
from halu.store.store import Store

HOMES["coco"] = os.environ["HF_ENDPOINT"] + "/coco"
for token, settings, whole in json.loads(sys.argv[1]):
    os.environ["HF_TOKEN"] = token
    experiment = load_experiment({"name": "x", "task": "caption", "data": {"source": "coco"}} | settings)
    try:
        cluster = Cluster(experiment.resources, Store.open("store"))
        plan(experiment, cluster, will_run=True) if whole else check_models(named_models(experiment))
        print(json.dumps("fine"))
    except HaluError as error:
        print(json.dumps(str(error)))
assert "ray" not in sys.modules
"""


class Hub:
    def __init__(self):
        self.requests = []

    def __call__(self, method, path, headers, body):
        self.requests.append((method, path))
        repository, _, rest = path.removeprefix("/org/").partition("/resolve/")
        (revision, _, file), token = rest.partition("/"), headers.get("Authorization", "").removeprefix("Bearer ")
        if token == "hf_bad":
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        if repository == "missing":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if token == "hf_narrow":
            return 403, {"X-Error-Message": "Please enable access to public gated repositories"}, b""
        gated = repository.startswith("gated") or (repository == "half-gated" and file == "part-1.safetensors")
        if gated and token != "hf_granted":
            return 403 if token else 401, {"X-Error-Code": "GatedRepo"}, b""
        if revision not in ("main", COMMIT):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if file not in FILES or (repository == "empty" and file != "config.json"):
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(FILES[file]).hexdigest()}, FILES[file]


def outcomes(url, folder, cases):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": url, "HF_HOME": str(folder / "hub"), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", SCRIPT, json.dumps(cases)]
    return list(map(json.loads, subprocess.check_output(command, env=environment, cwd=folder).splitlines()))


def test_each_refusal_is_named_before_any_data_is_fetched_and_a_rerun_needs_no_hub(tmp_path):
    nli = {"detectors": ["selfcheck_nli"], "sweep": {"selfcheck_nli": {"settings": {"nli_model": "org/gated-nli"}}}}
    refused = [
        ("", {"model": ["org/open", "org/gated"]}, "org/gated is gated, and no Hugging Face token is set"),
        ("", {"model": ["org/gated", "org/gated-too"]}, "\nThe model org/gated-too is gated"),
        ("hf_other", {"model": "org/gated"}, "has no access yet. Request it at {url}/org/gated,"),
        ("", {"model": "org/half-gated"}, "org/half-gated is gated"),
        ("", {"model": "org/missing"}, "no such repository"),
        ("hf_bad", {"model": "org/new"}, "does not accept your token"),
        ("hf_narrow", {"model": "org/gated"}, "token may read gated repositories"),
        ("", {"model": {"name": "org/open", "revision": "v9"}}, "has no revision v9"),
        ("", {"model": "org/empty"}, "has no weights"),
        ("", {"model": "org/open", "labels": {"judge": "org/gated-judge"}}, "org/gated-judge is gated"),
        ("", {"model": "org/open", "labels": {"object_detector": "org/gated-detr"}}, "org/gated-detr is gated"),
        ("", {"model": "org/open"} | nli, "org/gated-nli is gated"),
    ]
    granted = ("hf_granted", {"model": "org/gated"}, False)
    cases = [(token, settings, True) for token, settings, _ in refused]
    with mock_server(hub := Hub()) as url:
        *messages, with_access, with_cached_config = outcomes(url, tmp_path, [*cases, granted, cases[0]])
    for message, (_, _, expected) in zip(messages, refused, strict=True):
        assert expected.format(url=url) in message and "hf_" not in message
    assert with_access == "fine" and with_cached_config == messages[0]
    assert not any("coco" in path or (method == "GET" and "part-1" in path) for method, path in hub.requests)
    assert outcomes(f"http://127.0.0.1:{free_ports(1)[0]}", tmp_path, [granted]) == ["fine"]


@pytest.mark.parametrize(
    ("settings", "package"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptqmodel"),
        ({"text_config": {"quantization_config": {"quant_method": "awq", "bits": 4}}}, "gptqmodel"),
    ],
)
def test_a_quantised_checkpoint_names_its_missing_package(tmp_path, settings, package):
    if find_spec(package):
        pytest.skip(f"{package} is installed")
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(HaluError, match=f"is quantised.*{package}"):
        check_checkpoint(ModelConfig(str(tmp_path)))


@pytest.mark.parametrize("method", ["fp8", "fbgemm_fp8"])
def test_a_driver_without_a_gpu_accepts_a_checkpoint_that_needs_one(tmp_path, method):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": method}}))
    assert check_checkpoint(ModelConfig(str(tmp_path))) is None
