"""Whole runs on embedded Ray, with tiny models."""

import io
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest
import yaml
from sklearn.metrics import roc_auc_score

import halu
from halu.cli import main
from halu.errors import HaluError
from halu.store.runs import read_run
from halu.store.store import Store
from halu.store.sweeps import SweepFolder
from tests import servers, tiny


@pytest.fixture
def cli(capsysbinary):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status, capsysbinary.readouterr().err
        printed = capsysbinary.readouterr()
        return printed.err.decode() if status else printed.out

    return run


def written(store, pattern="*"):
    return {file: file.stat().st_mtime_ns for file in store.glob(f"artifacts/{pattern}/*.parquet")}


def as_file(experiment, folder):
    (folder / "experiment.yaml").write_text(yaml.safe_dump(experiment))
    return folder / "experiment.yaml"


def test_results_have_a_finalist_for_each_detector_and_side(caption_run):
    _, store, results = caption_run
    before, after = (set(results[results["when"] == when].detector) for when in ("before", "after"))
    assert before == {"constant", "halp", "objects", "fusion"}
    assert after == {"length", "perplexity", "linear", "objects", "fusion", "opening"}
    assert (results.auroc_low <= results.auroc).all() and (results.auroc <= results.auroc_high).all()
    assert list(results[results.winner]["when"]) == ["before", "after"]
    assert results[results.recommended][["detector", "when", "winner"]].values.tolist() == [["objects", "after", True]]
    opened = Store.open(store)
    for sweep in read_run(opened, "captions").sweeps:
        scores = SweepFolder(opened.sweeps / sweep.folder).scores().to_pandas().query("split == 'test'")
        [row] = results[(results.detector == sweep.detector) & (results["when"] == sweep.when)].itertuples()
        assert (row.auroc, row.n_test) == (
            pytest.approx(roc_auc_score(scores.label, scores.risk)),
            len(scores),
        )
    assert "captions" in (store / "runs/captions/report.html").read_text()


def test_the_papers_grid_is_always_tried_and_validation_chooses_the_finalist(caption_run):
    _, store, results = caption_run
    trials, grid = (halu.results("captions", store, **{kind: True}) for kind in ("trials", "grid"))
    trials = trials[trials.detector == "halp"]
    assert len(grid) == 2 * (2 + 3 * 2) and len(trials) == len(grid) + 3
    assert set(grid.tap) == {"vision", "image", "after_image", "query", "concat"}
    assert grid.query("target == 'chair_i' and note.isna()").constant_mse.nunique() == 1
    assert results.set_index("detector").validation_auroc["halp"] == pytest.approx(trials.validation_auroc.max())
    assert not any("test" in column or column == "auroc" for column in trials.columns)


def test_every_format_holds_the_same_table(caption_run, cli):
    _, store, results = caption_run
    output = {f: cli("results", "captions", "--store", store, "--format", f) for f in halu.cli.FORMATS}
    for read, format in ((pd.read_csv, "csv"), (pd.read_json, "json"), (pd.read_parquet, "parquet")):
        np.testing.assert_allclose(read(io.BytesIO(output[format])).auroc, results.auroc)
    assert all(f"{results.auroc[0]:.3f}".encode() in output[format] for format in ("table", "markdown", "latex"))
    assert b"AUROC by layer" in cli("results", "captions", "--store", store, "--paper")
    assert "Did you mean captions?" in cli("results", "caption", "--store", store, status=1)


def test_a_rerun_needs_no_model_and_no_ray_wherever_the_data_lies(caption_run, photos, tmp_path):
    experiment, store, results = caption_run
    moved = shutil.copytree(photos.parent, tmp_path / "moved") / photos.name
    file, before = (
        as_file(experiment | {"data": str(moved), "resources": {"batch_size": 3}}, tmp_path),
        written(store),
    )
    script = "import sys, halu; print(halu.run(*sys.argv[1:]).auroc.sum(), {'ray', 'transformers'} & set(sys.modules))"
    printed = subprocess.check_output([sys.executable, "-c", script, file, store], text=True)
    assert printed.split(maxsplit=1) == [str(results.auroc.sum()), "set()\n"] and written(store) == before


def test_a_new_threshold_and_a_new_tap_reuse_the_generations_and_gc_finds_the_leftovers(caption_run, cli, tmp_path):
    experiment, store = caption_run[0], shutil.copytree(caption_run[1], tmp_path / "store")
    before, arguments = written(store), [as_file(experiment, tmp_path), "--store", store, "--format", "json"]
    changes = ["name=other", "labels.threshold=0.5", "taps.layers=[1,2]"]
    states = {row["stage"]: row["state"] for row in json.loads(cli("run", "--dry-run", *arguments, *changes))}
    assert [states[stage] for stage in ("generations", "states_2", "states_1", "labels")] == ["stored"] * 2 + [
        "to do"
    ] * 2
    [summary] = json.loads(cli("collect", *arguments, *changes))
    old = read_run(Store.open(store), "captions").collections[0].summary
    assert summary["hallucinated"] < old["hallucinated"] and summary["chair_i"] == old["chair_i"]
    assert written(store).items() > before.items() and written(store, "generations*").items() <= before.items()

    assert json.loads(cli("gc", "--store", store, "--format", "json")) == []
    shutil.rmtree(store / "runs/other")
    unused = [row["name"] for row in json.loads(cli("gc", "--store", store, "--format", "json"))]
    assert {"labels", "taps-states_1"} <= {name.rpartition("-")[0] for name in unused} and written(store) != before
    cli("gc", "--store", store, "--delete")
    assert written(store) == before
    listed = json.loads(cli("ls", "--store", store, "--format", "json"))
    assert {row["state"] for row in listed if row["kind"] != "artifact" and "-cache-" not in row["name"]} == {
        "complete"
    }
    assert all(row["used_by"] == ["captions"] for row in listed)


def test_embedded_ray_listens_on_loopback_only(caption_run):
    ray = [child for child in psutil.Process().children() if child.name() in ("raylet", "gcs_server")]
    assert len(ray) == 2 and set().union(*map(servers.listening_hosts, ray)) == {"127.0.0.1"}


def rows_with(photos, change, count=20):
    rows = [json.loads(line) for line in photos.read_text().splitlines()[:count]]
    return [row | {"image": str(photos.parent / row["image"])} | change(at) for at, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("change", "setting", "message"),
    [
        (lambda at: {"id": "same"} if at < 2 else {}, "seed=0", "same"),
        (
            lambda at: {"image": "table.jsonl"} if at < 3 else {},
            "seed=0",
            "p1: table.jsonl: cannot decode the image",
        ),
        (lambda at: {"image": "gone.png"} if at < 3 else {}, "seed=0", "3 of 20 examples are bad"),
        (lambda at: {"objects": ["dgo"]} if at == 4 else {}, "seed=0", "example p4"),
        (lambda at: {"hallucinated": True, "output": "A dog."}, "seed=0", "one class: all 20 are hallucinated"),
        (lambda at: {}, "data.path=absent.jsonl", "absent.jsonl"),
        (lambda at: {}, "detectors=[halpp]", "Did you mean halp?"),
        (lambda at: {}, "taps.layers=[9]", "layer 9 is out of range"),
        (lambda at: {}, "sweep.halp.settings.dropuot=0", "Did you mean dropout?"),
        (lambda at: {}, "resources.gpus_per_worker=64", "needs 64 GPUs"),
    ],
)
def test_what_is_knowable_is_refused_before_the_model_loads(
    checkpoint, photos, cli, tmp_path, change, setting, message
):
    (tmp_path / "table.jsonl").write_text("\n".join(map(json.dumps, rows_with(photos, change))))
    file = as_file({"model": checkpoint("llava"), "data": "table.jsonl"}, tmp_path)
    assert message in cli("run", file, "--store", tmp_path / "store", setting, status=1)
    assert not written(tmp_path / "store", "generations*")


def test_a_few_bad_examples_are_counted_and_one_class_of_labels_is_named(checkpoint, photos, tmp_path, capsys):
    rows = rows_with(photos, lambda at: {"objects": tiny.OBJECTS} | ({} if at else {"image": "table.jsonl"}), 100)
    (tmp_path / "table.jsonl").write_text("\n".join(map(json.dumps, rows)))
    experiment = {
        "name": "x",
        "model": checkpoint("llava"),
        "data": tmp_path / "table.jsonl",
        "max_new_tokens": 4,
    }
    with pytest.raises(HaluError, match=r"of one class: all \d+ are faithful.*\n  p1: '\w+"):
        halu.run(experiment, tmp_path / "store", detectors=["halp"])
    assert "1 bad" in (said := capsys.readouterr().err) and "p0: table.jsonl: cannot decode" in said


def test_halp_paper_runs_through_with_tiny_models(checkpoint, photos, tmp_path, cli):
    models = [checkpoint(name) for name in ("llava", "paligemma", "blip", "qwen2_5_vl")]
    changes = {"model": models, "data": photos, "max_new_tokens": 6, "trials": 0, "taps.layers": [4]}
    changes |= {"sweep.halp.settings.epochs": 1, "resources.max_workers": 1}
    results = halu.run("halp-paper", tmp_path, **changes)
    assert list(results.query("detector == 'halp'").model) == ["llava", "paligemma", "blip", "qwen2_5_vl"]
    table = cli("results", "halp-paper", "--store", tmp_path, "--paper", "--format", "markdown").decode()
    assert "MSE of CHAIR_i by model" in table and "AUROC by layer: paligemma on photos" in table
    assert set(halu.results("halp-paper", tmp_path, grid=True).query("model == 'blip'").tap) == {
        "vision",
        "query",
        "concat",
    }


OWN_DETECTOR = """
from dataclasses import dataclass
import numpy as np
from halu.detectors.base import Detector

@dataclass
class Dogs(Detector):
    word: str = "cat"
    name = "dogs"

    def needs(self):
        return ["text"]

    def score(self, rows):
        return np.array([self.word in text for text in rows["text"]], float)
"""


def test_logged_answers_with_verdicts_give_a_curve_transfer_and_a_users_detector(checkpoint, tmp_path):
    for start, name in enumerate(("first", "second")):
        answers = [tiny.sentence(1000 * start + i, 20) for i in range(140)]
        lines = [f"{tiny.sentence(i, 5)};{text};{'YES' if 'dog' in text else 'no'}" for i, text in enumerate(answers)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["Question;Output;Hallucinated", *lines]))
    (tmp_path / "dogs.py").write_text(OWN_DETECTOR)
    experiment = {
        "model": checkpoint("llama"),
        "data": ["first.csv", "second.csv"],
        "detectors": ["dogs.py:Dogs"],
        "sweep": {"dogs": {"space": {"word": ["dog"]}, "trials": 1}},
        "split": {"train_labels": [20, None]},
        "transfer": True,
        "resources": {"max_workers": 1},
    }
    results = halu.run(as_file(experiment, tmp_path), tmp_path / "store").query("detector == 'dogs'")
    assert len(results) == 8 and set(results.auroc) == {1.0} and set(results.labels) == {"given"}
    assert (results.data != results.trained_on).sum() == (results.n_train == 20).sum() == 4
    halu.export("experiment", tmp_path / "out", tmp_path / "store", data="first")
    with pytest.raises(HaluError, match="not a built-in detector"):
        halu.load(tmp_path / "out")
    guard = halu.load(tmp_path / "out", code=f"{tmp_path}/dogs.py:Dogs")
    assert [row["flagged"] for row in guard.score([{"question": "a", "output": o} for o in ("a dog", "a bus")])] == [
        True,
        False,
    ]


@pytest.mark.skipif("HALU_TEST_DATA" not in os.environ, reason="needs POPE's files")
def test_pope_gets_through_collect(checkpoint, cli, tmp_path):
    data = f"{os.environ['HALU_TEST_DATA']}/coco/pope/coco_pope_random.json"
    file = as_file({"model": checkpoint("llava"), "task": "vqa", "data": data, "max_new_tokens": 3}, tmp_path)
    [summary] = json.loads(cli("collect", file, "resources.max_workers=1", "--store", tmp_path, "--format", "json"))
    # A random model's words are mostly neither yes nor no, and those get no label.
    assert (summary["examples"], summary["bad"]) == (120, 0) and summary["labelled"] > 0
    assert summary["labelled"] + summary["empty"] + summary["unlabelled"] == 120


def test_chair_alone_loads_neither_torch_nor_ray(tmp_path):
    (tmp_path / "c.csv").write_text("id,caption,objects\n007,Two men ride a bus past dogs.,person; bus\n")
    script = "import sys, halu.cli; halu.cli.main(sys.argv[1:]); assert not {'ray', 'torch'} & set(sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, "chair", tmp_path / "c.csv", "--format", "json"])
    [row] = json.loads(printed)
    assert (row["id"], row["mentions"], row["hallucinated"]) == ("007", ["person", "bus", "dog"], ["dog"])
    assert row["chair_i"] == pytest.approx(1 / 3)
