"""Time and memory at ten times the size, and a probe on features of a 13B model's width."""

import json
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.processes import watch
from benchmarks.timing import timed
from halu.config.spaces import SweepConfig, search_for
from halu.detectors.base import DetectorContext
from halu.detectors.halp import Halp
from halu.evaluation.splits import SplitConfig, split
from halu.features.columns import VECTOR
from halu.models.config import ModelConfig, Prompting
from halu.models.info import ModelInfo
from halu.pipeline.detector_plans import DetectorPlan
from halu.pipeline.labelled_splits import LabelledSplits
from halu.pipeline.sweep import Sweep
from halu.store.index import ExampleIndex
from halu.store.rows import StoredColumns
from halu.store.store import Store
from halu.tasks import QA
from tests import tiny

WIDE_ROWS, WIDTH = 40_000, 5120
COLUMNS = ("image_20", "query_20", "output_mean_20")


def collect(folder, count):
    rows = ({"question": f"{tiny.sentence(i % 997, 6)} {i}", "answers": tiny.OBJECTS[:6]} for i in range(count))
    (table := folder / f"{count}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "model": str(folder / "model"),
        "data": str(table),
        "max_new_tokens": 4,
        "taps": {"layers": [2]},
    }
    (file := folder / "scale.yaml").write_text(json.dumps(settings | {"detectors": ["halp"]}))
    seconds, _, peaks = watch("halu", "collect", file, "--store", folder / "store")
    print(f"halu collect, {count:,} examples: {seconds:.0f} s, peak MB {peaks}", flush=True)


def wide_trial(folder):
    store, random, ids = (
        Store.open(folder / "wide"),
        np.random.default_rng(0),
        list(map(str, range(WIDE_ROWS))),
    )
    schema = pa.schema({"hallucinated": pa.bool_(), **dict.fromkeys(COLUMNS, VECTOR)})
    artifact = store.artifact("wide", 1, schema)
    for own in (ids[at : at + 1024] for at in range(0, WIDE_ROWS, 1024)):
        states = random.standard_normal((len(own), WIDTH), np.float32)
        rows = [
            {"key": id, "hallucinated": bool(x[:64].sum() > 0), **dict.fromkeys(COLUMNS, x)}
            for id, x in zip(own, states, strict=True)
        ]
        artifact.append(rows)
    index = ExampleIndex(pa.table({"id": ids, "group": ids}), {"wide": artifact.find(pa.array(ids))})
    setup = DetectorContext(ModelConfig("wide"), Prompting(QA, "", 1), ModelInfo("wide", 40, WIDTH, 0), (20,), "before")
    splits = LabelledSplits(
        StoredColumns(index),
        split({id: id for id in ids}, SplitConfig(), 0),
        "",
        "",
    )
    sweep = Sweep.of(
        store, DetectorPlan(Halp, setup, search_for(Halp, setup, SweepConfig(trials=0), on_gpu=False)), splits
    )
    outcome, before = {}, psutil.Process().io_counters().read_chars
    seconds, _ = timed(lambda: outcome.update(sweep.run_trial({"tap": "query", "layer": 20, "epochs": 1})))
    read, stored = psutil.Process().io_counters().read_chars - before, sum(artifact.folder.files().values())
    print(
        f"one HALP epoch on {WIDE_ROWS:,} rows of {WIDTH}: {seconds:.0f} s, AUROC {outcome['auroc']:.2f}, "
        f"read {read >> 20} of {stored >> 20} MB"
    )


def main(options):
    with tempfile.TemporaryDirectory() as name:
        tiny.save("llama", Path(name, "model"))
        # Each run has the examples of the one before, which it finds in the store. The first shows the start-up.
        for count in (100, 10_000, 11_000, 100_000):
            collect(Path(name), count)
        wide_trial(Path(name))
