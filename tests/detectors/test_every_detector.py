"""One test for all detectors, on a tiny VLM's real states, passes and captions."""

import functools
from dataclasses import fields, replace

import numpy as np
import pytest

from halu.datasets.example import Example
from halu.detectors import registry
from halu.detectors.calibrated import CalibratedDetector
from halu.evaluation.calibration import Calibrator
from halu.evaluation.metrics import auroc
from halu.features import columns
from halu.inference.engine import Engine
from halu.inference.interfaces import Request
from halu.inference.passes import run_passes
from halu.labels.rules import LabelConfig, Labeller
from halu.models.loading import load_model
from halu.store.files import locate
from halu.store.rows import LABEL_COLUMNS, HeldColumns, Rows
from halu.tasks import CAPTION
from halu.training.context import TrainingContext
from tests import tiny
from tests.contexts import setup_for

DETECTOR_SIDES = [(name, when) for name in registry.DETECTORS for when in registry.find(name).sides]
LEARNERS = [e for e in DETECTOR_SIDES if e[0] in "halp linear objects fusion opening ssp tsv harp egh".split()]
TRAIN, VALIDATION, TEST = range(48), range(48, 80), range(80, 160)


class World:
    """Photos of two scenes, with a little noise. All that a caption names is in one scene, and nothing in the other."""

    def __init__(self, folder, nli_folder):
        self.setup, self.nli_folder = setup_for(folder, CAPTION), nli_folder
        engine = Engine(load_model(self.setup.model), self.setup.prompting)
        self.training = TrainingContext.on(engine)
        detectors = [self.make(*detector_plan) for detector_plan in DETECTOR_SIDES]
        needs = {column for detector in detectors for column in detector.needs()}
        requests = [
            Request(f"r{i}", tiny.picture(i % 2, noise=i + 1)) for i in range(len([*TRAIN, *VALIDATION, *TEST]))
        ]
        rows = engine.generate(requests, set(map(columns.group_of, needs)) - {None})
        rows = {
            row["id"]: vars(request) | row | {"group": row["id"]} for request, row in zip(requests, rows, strict=True)
        }
        answered = [replace(request, token_ids=rows[request.id]["token_ids"]) for request in requests]
        for _, more in run_passes(engine, answered, registry.passes_for(detectors)):
            for row in more:
                rows[row["id"]] |= row
        examples = [Example(id, id, objects=tuple(tiny.OBJECTS) if at % 2 else ()) for at, id in enumerate(rows)]
        labels = Labeller(LabelConfig("chair", 0.0), None).label(examples, [row["text"] for row in rows.values()])
        self.rows = [row | label for row, label in zip(rows.values(), labels, strict=True)]
        self.fitted = functools.cache(self.fit)

    def make(self, name, when):
        kind = registry.find(name)
        quick = {"tokens": 4, "nli_model": self.nli_folder, "epochs": {"ssp": 4, "tsv": 4, "ccs": 100}.get(name, 10)}
        known = {field.name for field in fields(kind)}
        detector = kind(replace(self.setup, when=when), **{k: v for k, v in quick.items() if k in known})
        detector.training = self.training
        return detector

    def fit(self, detector_plan, rows=None):
        """Return the fitted detector, and the test rows, which it has not seen."""
        everyone = Rows(HeldColumns(rows or self.rows), [row["id"] for row in self.rows])
        detector = self.make(*detector_plan)
        assert detector.fit(everyone.take(TRAIN), everyone.take(VALIDATION)).shape == (len(VALIDATION),)
        return detector, everyone.take(TEST)


@pytest.fixture(scope="module")
def world(checkpoint, nli_folder):
    return World(checkpoint("llava"), nli_folder)


@pytest.mark.parametrize("detector_plan", DETECTOR_SIDES, ids="-".join)
def test_a_saved_detector_scores_the_same_from_its_needs_alone_in_any_batch(world, detector_plan, tmp_path):
    detector, test = world.fitted(detector_plan)
    test = test.take(range(12))
    scores_N = detector.score(test.blind())
    assert scores_N.shape == (12,) and np.isfinite(scores_N).all()
    CalibratedDetector(detector, Calibrator(0, 1, 1, 0)).save(locate(tmp_path))
    assert {file.name for file in tmp_path.iterdir()} == {"detector.json", "weights.safetensors"}
    loaded = CalibratedDetector.load(locate(tmp_path)).detector
    assert not set(loaded.needs()) & set(LABEL_COLUMNS) and loaded.settings == detector.settings
    bare = Rows(HeldColumns([{key: row[key] for key in ("id", *loaded.needs())} for row in world.rows]), test.ids)
    np.testing.assert_allclose(loaded.score(bare), scores_N, atol=1e-4)
    np.testing.assert_allclose(loaded.score(bare.take([7, 2])), scores_N[[7, 2]], atol=1e-3, rtol=1e-3)
    if detector_plan[1] == "before":
        assert not any(
            column.startswith(("output", "text", "token", "logprobs", "entropy")) for column in loaded.needs()
        )


@pytest.mark.parametrize("detector_plan", LEARNERS, ids="-".join)
def test_higher_means_riskier(world, detector_plan):
    detector, test = world.fitted(detector_plan)
    assert auroc(test.labels, detector.score(test.blind())) > 0.75


@pytest.mark.parametrize("detector_plan", DETECTOR_SIDES, ids="-".join)
def test_shuffled_labels_give_chance(world, detector_plan):
    order = np.random.default_rng(0).permutation(len(world.rows))
    labels = ("hallucinated", "chair_i", "present")
    rows = [row | {key: world.rows[at][key] for key in labels} for row, at in zip(world.rows, order, strict=True)]
    detector, test = world.fit(detector_plan, rows)
    assert auroc(test.labels, detector.score(test.blind())) == pytest.approx(0.5, abs=0.17)


@pytest.mark.parametrize("mentioning", [0, 1, 2])
def test_openings_that_name_next_to_no_object_still_fit(world, mentioning):
    texts = ["dog dog"] * mentioning + ["........"] * (len(TRAIN) + len(VALIDATION) - mentioning)
    rows = [row | {"text": text} for row, text in zip(world.rows, texts, strict=False)] + world.rows[len(texts) :]
    detector, test = world.fit(("opening", "after"), rows)
    assert np.isfinite(detector.score(test.blind())).all()


def test_rows_for_scoring_hide_their_labels(world):
    with pytest.raises(PermissionError):
        _ = world.fitted(("length", "after"))[1].blind().labels


@pytest.mark.parametrize(
    ("name", "safe", "risky"),
    [
        ("length", {"token_ids": [1]}, {"token_ids": [1, 2]}),
        ("perplexity", {"logprobs": np.array([-0.1, -0.3])}, {"logprobs": np.array([-0.3])}),
        ("least_probability", {"logprobs": np.array([-0.4, -0.4])}, {"logprobs": np.array([0, -0.5])}),
        ("entropy", {"entropy": np.array([0.1])}, {"entropy": np.array([2.0])}),
        ("object_count", {"text": "A dog and two dogs."}, {"text": "A dog, a cat."}),
    ],
)
def test_each_simple_signal_rises_with_doubt(world, name, safe, risky):
    low, high = world.make(name, "after").score(Rows(HeldColumns([{"id": "a"} | safe, {"id": "b"} | risky]), "ab"))
    assert low < high
