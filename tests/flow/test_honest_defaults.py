"""Whole runs in which a careless default would give a plausible wrong answer."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import halu
from halu.cli import main
from halu.detectors import registry
from halu.detectors.base import CrossValidated
from halu.errors import HaluError
from halu.store.rows import HeldColumns, Rows
from halu.store.runs import read_run
from halu.store.store import Store
from halu.store.sweeps import SweepFolder
from tests import tiny
from tests.contexts import setup_for

MINE = """
import numpy as np
from halu.detectors.base import Detector

class Dogs(Detector):
    name, word = "mine", "dog"

    def needs(self):
        return ["text"]

    def score(self, rows):
        return np.array([self.word in text for text in rows["text"]], float)

class Buses(Dogs):
    word = "bus"
"""


def scores_of(store, name, detector):
    store = Store.open(store)
    sweep = [sweep for sweep in read_run(store, name).sweeps if sweep.detector == detector][-1]
    return SweepFolder(store.sweeps / sweep.folder).scores().to_pandas()


def test_copies_of_photos_with_coin_flip_labels_give_nothing_to_export(checkpoint, tmp_path, capsys):
    random, rows = np.random.default_rng(0), []
    for i in range(120):
        picture = Image.open(io.BytesIO(tiny.picture(i, (128, 96))))
        picture.save(tmp_path / f"IMG_{i}.jpg", quality=95)
        picture.resize((96, 72)).save(tmp_path / f"IMG_{i} (1).jpg", quality=70)
        label = {"output": "a dog", "hallucinated": random.random() < 0.5}
        rows += [{"image": f"IMG_{i}{copy}.jpg"} | label for copy in ("", " (1)")]
    (tmp_path / "log.json").write_text(json.dumps(rows))
    experiment = {"name": "coins", "model": checkpoint("llava"), "data": tmp_path / "log.json", "detectors": "fusion"}
    results = halu.run(experiment, tmp_path / "store", **{"resources.max_workers": 1})
    assert "Found 120 duplicate pictures" in capsys.readouterr().err
    sides = scores_of(tmp_path / "store", "coins", "fusion").groupby("group").split
    assert len(sides) == 120 and set(sides.nunique()) == {1}
    assert (results.auroc_low <= 0.5).all() and not results.recommended.any()
    with pytest.raises(HaluError, match=r"has beaten chance.*--detector fusion"):
        halu.export("coins", tmp_path / "out", tmp_path / "store")
    assert not (tmp_path / "out").exists()
    assert halu.export("coins", tmp_path / "out", tmp_path / "store", "fusion")["detector"] == "fusion"


def test_the_table_the_report_and_the_export_agree(caption_run, tmp_path):
    _, store, results = caption_run
    [row] = results[results.recommended].itertuples()
    exported, page = halu.export("captions", tmp_path, store), (store / "runs/captions/report.html").read_text()
    assert (exported["detector"], exported["when"]) == (row.detector, row.when)
    assert f"<strong>{row.detector}</strong> ({row.when} generating) was surest" in page
    assert f"{exported['test_caught']} hallucinated outputs were flagged" in page
    assert f"{exported['test_false_alarms']} faithful outputs were flagged" in page
    for winner in results[results.winner].itertuples():
        # A side's winner that has not beaten chance is refused, and the message then names it.
        try:
            assert halu.export("captions", tmp_path, store, when=winner.when)["detector"] == winner.detector
        except HaluError as refusal:
            assert not winner.recommended and f"with when={winner.when} has beaten chance" in str(refusal)
            assert str(refusal).endswith(f"--detector {winner.detector}.")


def test_no_detector_learns_from_the_validation_labels(checkpoint):
    kind, random = registry.find("linear"), np.random.default_rng(0)
    assert issubclass(kind, CrossValidated)
    rows = [{"id": i, "group": i, "output_mean_2": random.normal(size=8), "hallucinated": i % 2} for i in range(40)]
    everyone, detector = Rows(HeldColumns(rows), range(40)), kind(setup_for(checkpoint("llama")))
    # Blind rows raise an error if their labels are read.
    scores_N = detector.fit(everyone.take(range(30)), everyone.take(range(30, 40)).blind())
    assert scores_N.shape == (10,) and detector.held_out_scores(everyone.take(range(30))).shape == (30,)


@pytest.fixture
def log(checkpoint, tmp_path):
    answers = [tiny.sentence(i, 20) for i in range(140)]
    lines = [f"{tiny.sentence(i, 5)},{text},{'dog' in text}" for i, text in enumerate(answers)]
    (tmp_path / "log.csv").write_text("\n".join(["question,output,hallucinated", *lines]))
    (tmp_path / "mine.py").write_text(MINE)
    return {"name": "log", "model": checkpoint("llama"), "data": tmp_path / "log.csv", "resources": {"max_workers": 1}}


def test_other_code_never_gets_earlier_results_and_the_earlier_run_is_kept(log, tmp_path, capsys):
    store, dogs, buses = tmp_path / "store", *(f"{tmp_path}/mine.py:{name}" for name in ("Dogs", "Buses"))

    def auroc(results):
        return results.set_index("detector").auroc["mine"]

    assert auroc(halu.run(log, store, detectors=[dogs])) == auroc(halu.run(log, store, detectors=[dogs])) == 1
    assert "is kept" not in capsys.readouterr().err
    halu.export("log", tmp_path / "out", store)
    assert auroc(halu.run(log, store, detectors=[buses])) < 0.8
    assert 'is kept, and is now called "log.1"' in capsys.readouterr().err
    assert main(["gc", "--store", str(store), "--delete"]) == 0
    assert auroc(halu.results("log.1", store)) == 1 and halu.export("log.1", tmp_path / "again", store)
    with pytest.raises(HaluError, match="both called 'mine'"):
        halu.run(log, store, detectors=[dogs, buses])

    moved = shutil.copy(tmp_path / "mine.py", tmp_path / "moved.py")
    assert halu.load(tmp_path / "out", code=f"{moved}:Dogs").detector.word == "dog"
    (tmp_path / "mine.py").write_text(MINE.replace('"dog"', '"cat"'))
    for code in (dogs, f"{moved}:Buses"):
        with pytest.raises(HaluError, match="not the code that the detector 'mine' was trained with"):
            halu.load(tmp_path / "out", code=code)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"data.limit": 16}, r"only \d validation rows.*16 examples.*split\.validation"),
        ({"split.validation_labels": 3}, r"only 3 validation rows.*split\.validation_labels"),
        ({"split.train_labels": [3, None]}, r"only 3 train rows.*split\.train_labels"),
    ],
)
def test_a_split_that_cannot_work_is_refused_before_the_model_runs(log, tmp_path, setting, message):
    with pytest.raises(HaluError, match=message):
        halu.run(log, tmp_path / "store", **setting)
    assert not list(tmp_path.glob("store/artifacts/generations*/*.parquet"))
