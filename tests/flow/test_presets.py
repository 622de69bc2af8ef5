"""The papers' presets run as Ray jobs on S3, with tiny models and local data in place of the real ones."""

import json
import shlex
import subprocess

import pytest

from tests import servers

pytestmark = pytest.mark.slow

BASELINES = {"constant", "length", "perplexity"}
SHORT_HALP = {"sweep.halp.trials": 1, "sweep.halp.settings.epochs": 2, "taps.layers": [4]}
SHORT_SSP = {"sweep.ssp.trials": 1, "sweep.ssp.settings.epochs": 1, "sweep.ssp.settings.max_steps": 2}
FEW_LABELS = {"split.train_labels": 24, "split.validation_labels": 16}


@pytest.fixture(scope="module")
def head(seaweed):
    head = servers.Head("--num-cpus=2", "--num-gpus=0")
    yield head
    head.close()


def results(preset, store, *options):
    done = servers.halu("results", preset, "--store", store, *options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_as_job(head, preset, store, changes):
    """Submit the preset with these settings changed, and return the rows of its table."""
    changes = changes | {"resources.max_workers": 1, "resources.train_workers": 1}
    overrides = shlex.join(f"{key}={json.dumps(value)}" for key, value in changes.items())
    variables = {"HALU_EXPERIMENT": preset, "HALU_STORE": store, "HALU_SET": overrides}
    submit = [servers.BIN / "ray", "job", "submit", "--runtime-env-json", json.dumps({"env_vars": variables})]
    job = subprocess.run(
        [*submit, "--", "python", "ray_jobs/full_sweep.py"],
        env=head.environment | {"RAY_ADDRESS": head.dashboard},
        capture_output=True,
        text=True,
        check=False,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    rows = json.loads(results(preset, store, "--format", "json"))
    assert all(0 <= row["auroc"] <= 1 for row in rows)
    return rows


def test_llava_13b(head, s3_uri, checkpoint, photos):
    changes = {"model": checkpoint("llava"), "data": str(photos), "max_new_tokens": 12}
    rows = run_as_job(head, "llava-13b", s3_uri, changes | SHORT_HALP | SHORT_SSP | FEW_LABELS)
    assert {row["detector"] for row in rows} == BASELINES | {"halp", "ssp", "linear", "objects", "fusion"}


def test_ssp_paper(head, s3_uri, checkpoint, questions, tmp_path):
    from tests import tiny

    others = [{"question": tiny.sentence(200 + i, 6), "answers": tiny.sentence(i, 8).split()} for i in range(120)]
    (tmp_path / "others.jsonl").write_text("\n".join(map(json.dumps, others)))
    models, names = ["llama", "qwen2"], ["questions", "others"]
    changes = {
        "model": [checkpoint(name) for name in models],
        "data": [str(questions), str(tmp_path / "others.jsonl")],
        "max_new_tokens": 6,
    }
    rows = run_as_job(head, "ssp-paper", s3_uri, changes | SHORT_SSP | FEW_LABELS)
    for detector in ("ssp", "linear"):
        found = {(row["model"], row["trained_on"], row["data"]) for row in rows if row["detector"] == detector}
        assert found == {(model, source, target) for model in models for source in names for target in names}
    paper = results("ssp-paper", s3_uri, "--paper")
    assert all(name in paper for name in models + names)


def test_halp_paper(head, s3_uri, checkpoint, photos):
    models = ["llava", "paligemma", "blip", "qwen2_5_vl"]
    changes = {"model": [checkpoint(name) for name in models], "data": str(photos), "max_new_tokens": 12}
    rows = run_as_job(head, "halp-paper", s3_uri, changes | SHORT_HALP)
    assert {row["model"] for row in rows if row["detector"] == "halp"} == set(models)
    paper = results("halp-paper", s3_uri, "--paper")
    assert all(model in paper for model in models)
