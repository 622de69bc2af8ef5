"""What a released version stored must open in every later one. Never make these files again: add to them."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import halu
from halu.cli import main
from halu.detectors.calibrated import CalibratedDetector
from halu.models.config import ModelConfig, Prompting
from halu.models.info import ModelInfo
from halu.pipeline.generation_spec import GenerationSpec
from halu.store.files import locate
from halu.store.keys import input_key, output_key
from halu.store.records import read_record
from halu.store.rows import Rows, StoredColumns
from halu.store.runs import load_index, read_run
from halu.store.store import Store
from halu.store.sweeps import SweepFolder
from halu.tasks import QA

STORED = sorted((Path(__file__).parent / "stored").glob("format-*"))
LABELLED = {"format-1": 77, "format-2": 76}


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_released_store_and_detector_open_whole(folder, tmp_path):
    store = Store.open(folder / "store")
    run = read_run(store, "tiny")
    index = load_index(store, run.collections[0])
    assert index.pointers.keys() == run.collections[0].artifacts.keys()
    assert all(sum(map(len, index.scan(role))) == 80 for role in index.pointers)
    table = halu.table("tiny", folder / "store", taps="output_mean_2").dropna()
    assert np.stack(table.output_mean_2).shape == (LABELLED[folder.name], 32)
    assert set(halu.results("tiny", folder / "store").detector) == {"constant", "length", "perplexity", "linear"}
    assert len(halu.results("tiny", folder / "store", trials=True)) == 5
    for command in (["report"], ["export", "--detector", "linear"]):
        assert main([*command, "tiny", "--store", str(folder / "store"), "--out", str(tmp_path / command[0])]) == 0

    saved = CalibratedDetector.load(locate(folder / "detector"))
    [sweep] = [sweep for sweep in run.sweeps if sweep.detector == saved.detector.name]
    test = SweepFolder(store.sweeps / sweep.folder).scores().to_pandas().query("split == 'test'")
    rows = Rows(StoredColumns(index), list(test.id))
    np.testing.assert_allclose(saved.calibrator(saved.detector.score(rows)), test.risk, atol=1e-5)
    assert set(table.query("split == 'test'").id) == set(test.id)
    assert CalibratedDetector.load(locate(tmp_path / "export")).detector.setup == saved.detector.setup


def test_todays_recipes_and_keys_find_the_outputs_and_taps_of_format_2(tmp_path):
    """A new setting or a new part of a conversation must change no name and no key while it is at its default."""
    store = Store.open(shutil.copytree(STORED[1] / "store", tmp_path / "store"))
    [collection] = read_run(store, "tiny").collections
    model = ModelConfig(**collection.model_config)
    info = ModelInfo(**read_record(store.model_info_file(model.identity)))
    spec = GenerationSpec(store, model, info, Prompting(QA, QA.prompt, 6))
    questions = halu.table("tiny", store.root.uri, "question").question
    outputs = spec.generations.find(pa.array([input_key(question, None, None, None) for question in questions]))
    assert outputs.stored_N.all()
    keys = zip(*(outputs.values(name).to_pylist() for name in ("key", "token_ids", "text")), strict=True)
    keys = pa.array([output_key(key, output) for key, *output in keys])
    assert all(spec.taps(group).find(keys).stored_N.all() for group in ("logits", "states_2"))
