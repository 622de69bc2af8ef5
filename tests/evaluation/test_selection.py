"""The rule that recommends a detector, and the default threshold, on simulated scores."""

import numpy as np
import pyarrow as pa
import pytest

from halu.evaluation.calibration import Calibrator
from halu.evaluation.metrics import auroc
from halu.evaluation.selection import Finalist, recommend, winners
from halu.evaluation.thresholds import choose_threshold


def finalist(random, detector, gap, rows, when="after", trials=1, out_of_fold=True):
    """The best of some trials on the validation rows, which are a quarter of the rows. `gap` is its true skill."""
    labels = (np.arange(rows) % 3 == 0).astype(int)
    sides = np.where(np.arange(rows) < rows // 4, "validation", "train")
    held = sides == "validation"
    scores = max((random.normal(gap * labels) for _ in range(trials)), key=lambda s: auroc(labels[held], s[held]))
    ids = list(map(str, range(rows)))
    table = pa.table({"id": ids, "group": ids, "split": sides, "label": labels, "score": scores})
    table = table if out_of_fold else table.filter(held)
    return Finalist(detector, when, {}, auroc(labels[held], scores[held]), 0, table, trials)


def field(random, rows, fusion, halp, perplexity):
    return [
        finalist(random, "halp", halp, rows, "before", trials=30, out_of_fold=False),
        finalist(random, "perplexity", perplexity, rows),
        finalist(random, "linear", fusion / 2, rows, trials=10),
        finalist(random, "fusion", fusion, rows),
    ]


def test_a_lucky_trial_on_few_rows_does_not_displace_fusion():
    random = np.random.default_rng(0)
    fields = [field(random, 56, fusion=1.5, halp=0.4, perplexity=0.2) for _ in range(20)]
    assert sum(max(each, key=lambda f: f.validation_auroc).detector == "fusion" for each in fields) < 8
    assert [recommend(each).finalist.detector for each in fields] == ["fusion"] * 20


@pytest.mark.parametrize(("better", "when"), [("halp", "before"), ("perplexity", "after")])
def test_a_detector_that_is_really_better_is_recommended(better, when):
    finalists = field(np.random.default_rng(0), 600, **{"fusion": 0.7, "halp": 0, "perplexity": 0, better: 3})
    best = recommend(finalists)
    assert best.finalist.detector == better and best.beats_chance and winners(finalists)[when].finalist is best.finalist


def test_noise_seldom_beats_chance():
    random = np.random.default_rng(0)
    assert sum(recommend(field(random, 120, 0, 0, 0)).beats_chance for _ in range(60)) <= 5


def test_objects_is_the_default_where_it_ran():
    random = np.random.default_rng(0)
    finalists = [*field(random, 56, fusion=1.5, halp=0, perplexity=0), finalist(random, "objects", 1.5, 56)]
    assert recommend(finalists).finalist.detector == "objects"


def test_without_fusion_a_sound_detector_is_preferred_to_a_useless_default():
    random = np.random.default_rng(0)
    finalists = [finalist(random, "linear", 0, 90), finalist(random, "mine", 1.3, 90)]
    assert recommend(finalists).finalist.detector == "mine"


def test_copies_within_a_group_are_no_evidence():
    alone = finalist(np.random.default_rng(0), "fusion", 0.6, 24)
    copies = pa.concat_tables([alone.scores] * 20)
    copies = copies.set_column(0, "id", [list(map(str, range(len(copies))))])
    assert auroc(copies["label"].to_numpy(), copies["score"].to_numpy()) > 0.6
    assert not recommend([Finalist("fusion", "after", {}, 0.6, 0, copies)]).beats_chance


@pytest.mark.parametrize("rate", [0.05, 0.5, 0.9])
def test_the_default_threshold_suits_any_base_rate(rate):
    random = np.random.default_rng(0)
    labels = random.random(4000) < rate
    scores, sides = random.normal(1.05 * labels), np.repeat(["validation", "calibration", "test"], [600, 400, 3000])
    risks = Calibrator.fit(scores[:1000], labels[:1000])(scores)
    threshold = choose_threshold(pa.table({"split": sides, "risk": risks}))
    assert threshold == choose_threshold(pa.table({"split": sides[:1000], "risk": risks[:1000]}))
    flagged = risks > threshold
    assert 0.55 < flagged[labels].mean() < 0.85 and 0.15 < flagged[~labels].mean() < 0.45


def test_a_constant_risk_flags_nothing():
    assert choose_threshold(pa.table({"split": ["validation"] * 7, "risk": [0.1] * 7})) == 0.1
