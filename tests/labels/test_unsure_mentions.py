from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from halu.datasets.example import Example
from halu.detectors.objects import Objects
from halu.labels.rules import LABELS, LabelConfig, Labeller
from halu.report.object_charts import count_mentions
from halu.store.rows import HeldColumns, Rows
from halu.tasks import CAPTION
from tests.contexts import setup_for

PHOTOS = 40


@pytest.fixture(scope="module")
def labels():
    """Every caption has a dog that is there, a cat that half of the photos lack, and an unsure bench with that cat."""
    labeller = Labeller(LabelConfig("chair"), None)
    blank = dict.fromkeys(labeller.vocabulary.categories, 0.0)
    scores = [blank | {"dog": 1.0, "cat": at % 2, "bench": at % 2 or 0.5} for at in range(PHOTOS)]
    return labeller.label([Example(str(at), str(at)) for at in range(PHOTOS)], ["dog cat bench"] * PHOTOS, scores)


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_objects_detector_learns_nothing_from_an_unsure_mention(labels, checkpoint, when):
    detector = Objects(replace(setup_for(checkpoint("llava"), CAPTION), when=when))
    noise = np.random.default_rng(0)

    def value(column):
        if column.startswith("lens_words"):
            return ["dog", "cat", "bench"]
        return noise.normal(size=(3, 4) if column.startswith("output_tokens") else 3).astype(np.float32)

    text = {"text": "dog cat bench", "token_ends": [3, 7, 13]}
    rows = [
        {column: value(column) for column in detector.needs()} | text | row | {"group": row["id"]} for row in labels
    ]
    assert np.isfinite(detector.fit_all(Rows(HeldColumns(rows), [row["id"] for row in rows]))).all()
    cat, bench = map(detector.setup.vocabulary.categories.index, ("cat", "bench"))
    assert detector.weights["invented"][[cat, bench]].tolist() == [20, 0]
    assert detector.weights["cases"][[cat, bench]].tolist() == [40, 20]


def test_the_charts_leave_unsure_mentions_out(labels):
    stored = SimpleNamespace(scan=lambda *_: [pa.Table.from_pylist(labels, LABELS)])
    invented, mentioned = count_mentions(SimpleNamespace(summary={"chair_i": 0}, index=stored))
    assert invented == {"cat": 20} and mentioned == {"dog": 40, "cat": 40, "bench": 20}
