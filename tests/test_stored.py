"""What a released version stored must open in every later one. Never make these files again: add to them."""

from pathlib import Path

import numpy as np
import pytest

import halu
from halu.cli import main
from halu.detectors.calibrated import CalibratedDetector
from halu.store.files import locate
from halu.store.rows import Rows, StoredColumns
from halu.store.runs import load_index, read_run
from halu.store.store import Store
from halu.store.sweeps import SweepFolder

STORED = sorted((Path(__file__).parent / "stored").glob("format-*"))


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_released_store_and_detector_open_whole(folder, tmp_path):
    store = Store.open(folder / "store")
    run = read_run(store, "tiny")
    index = load_index(store, run.collections[0])
    assert index.pointers.keys() == run.collections[0].artifacts.keys()
    assert all(sum(map(len, index.scan(role))) == 80 for role in index.pointers)
    table = halu.table("tiny", folder / "store", taps="output_mean_2").dropna()
    assert len(table) == 77 and np.stack(table.output_mean_2).shape == (77, 32)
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
