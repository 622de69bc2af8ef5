import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from halu.errors import HaluError
from halu.evaluation.calibration import Calibrator
from halu.evaluation.metrics import Bootstrap, auroc, interval, ranking, too_few
from halu.evaluation.promises import Promise, one_of_each_group
from halu.evaluation.splits import SplitConfig, split


def draw(random, count, share=0.3, gap=1.5):
    labels = (random.random(count) < share).astype(int)
    return labels, random.normal(gap * labels)


@pytest.mark.parametrize("seed", range(5))
def test_metrics_equal_scikit_learns_with_ties_and_weights(seed):
    random = np.random.default_rng(seed)
    labels, scores = draw(random, 200)
    scores, weights = scores.round(1), random.integers(1, 4, 200).astype(float)
    ours = {name: value[0] for name, value in ranking(labels, scores, weights[None]).items()}
    false, true, _ = roc_curve(labels, scores, sample_weight=weights, drop_intermediate=False)
    assert ours == pytest.approx(
        {
            "auroc": roc_auc_score(labels, scores, sample_weight=weights),
            "auprc": average_precision_score(labels, scores, sample_weight=weights),
            "tpr_at_5": true[false <= 0.05].max(),
            "tpr_at_10": true[false <= 0.10].max(),
        }
    )


def test_the_point_auroc_is_the_bootstraps_first_entry():
    labels, scores = draw(np.random.default_rng(0), 200)
    scores = scores.round(1).astype(np.float32)
    first = Bootstrap([str(row) for row in range(200)], 2).ranking(labels, scores)["auroc"][0]
    assert auroc(labels, scores) == auroc(labels.astype(float), scores) == pytest.approx(first, abs=1e-12)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("labels", "scores"), [([], []), ([1, 1], [0, 1]), ([0, 0], [0, 1]), ([0, 1], [0, np.nan]), ([0, 1], [0, np.inf])]
)
def test_an_undefined_auroc_is_nan(labels, scores):
    assert np.isnan(auroc(np.array(labels), np.array(scores)))


def test_intervals_cover_the_true_auroc():
    random, truth = np.random.default_rng(0), norm.cdf(1.5 / 2**0.5)
    bootstrap = Bootstrap([str(row) for row in range(200)], resamples=200)
    found = [interval("a", bootstrap.ranking(*draw(random, 200))["auroc"]) for _ in range(150)]
    assert 0.88 < np.mean([each["a_low"] <= truth <= each["a_high"] for each in found]) <= 0.99


def test_copies_within_a_group_do_not_narrow_an_interval():
    labels, scores = draw(np.random.default_rng(0), 100)
    groups = [str(row) for row in range(100)]
    alone = interval("a", Bootstrap(groups).ranking(labels, scores)["auroc"])
    copied = Bootstrap(groups * 5).ranking(np.tile(labels, 5), np.tile(scores, 5))
    assert interval("a", copied["auroc"]) == pytest.approx(alone)


def test_a_handful_of_groups_gives_no_figure():
    labels = np.array([1] * 8 + [0] * 8)
    assert "only 4 test groups are hallucinated" in too_few(labels, list("aabbccddefghijkl"))
    assert too_few(labels, list("abcdeeeefghijklm")) is None


@settings(max_examples=40, derandomize=True)
@given(st.dictionaries(st.text(max_size=6), st.integers(0, 30).map(str), min_size=1), st.integers(0, 99))
def test_splits_keep_groups_whole_and_the_test_rows_never_move(groups, seed):
    sides = vars(split(groups, SplitConfig(), seed))
    assert sorted(id for ids in sides.values() for id in ids) == sorted(groups)
    assert sum(len({groups[id] for id in ids}) for ids in sides.values()) == len(set(groups.values()))
    other = split(groups | {"a later row": "new"}, SplitConfig(), seed + 1, budget=3)
    for side in ("test", "calibration"):
        assert set(getattr(other, side)) - {"a later row"} == set(sides[side])


def test_split_shares_and_nested_budgets():
    groups = {str(row): str(row) for row in range(20_000)}
    sides = split(groups, SplitConfig(), 0)
    assert [len(ids) / 20_000 for ids in vars(sides).values()] == pytest.approx([0.4875, 0.1625, 0.1, 0.25], abs=0.01)
    assert (
        split(groups, SplitConfig(), 0, budget=100).train
        == sides.train[:100]
        != split(groups, SplitConfig(), 1).train[:100]
    )


@pytest.mark.parametrize("gap", [-2, 0, 1.5, 30])
def test_the_calibrator_is_strictly_increasing_whatever_it_saw(gap):
    labels, scores = draw(np.random.default_rng(0), 300, gap=gap)
    risks = Calibrator.fit(scores, labels)(np.linspace(-200, 200, 999))
    assert (np.diff(risks) > 0).all() and risks[0] > 0 and risks[-1] <= 1


def test_calibrated_risks_are_probabilities():
    random = np.random.default_rng(0)
    calibrator = Calibrator.fit(*draw(random, 3000)[::-1])
    labels, scores = draw(random, 50_000)
    risks = calibrator(scores)
    for low in np.arange(0, 1, 0.2):
        near = (low < risks) & (risks <= low + 0.2)
        assert labels[near].mean() == pytest.approx(risks[near].mean(), abs=0.04)


@pytest.mark.parametrize("text", ["false-alarms=10%", "catch=90%", "passed=0.1"])
def test_promises_hold_as_often_as_their_confidence_and_not_by_flagging_all_or_none(text):
    random, promise, share, gap = np.random.default_rng(1), Promise.parse(text), 0.3, 2.0
    errors = []
    for _ in range(600):
        labels, scores = draw(random, 300, share, gap)
        try:
            threshold = promise.threshold(scores + 100, labels) - 100
        except HaluError:
            continue
        passed_bad, passed_good = norm.cdf(threshold - gap), norm.cdf(threshold)
        among_passed = share * passed_bad / (share * passed_bad + (1 - share) * passed_good)
        errors.append({"false-alarms": 1 - passed_good, "catch": passed_bad, "passed": among_passed}[promise.kind])
    assert len(errors) > 500 and np.sum(np.array(errors) > 0.1) / 600 <= 0.12 and np.median(errors) > 0.05


def test_with_too_few_groups_a_promise_says_how_many_it_needs():
    risks, labels = np.linspace(0.1, 0.9, 43), np.array([0] * 22 + [1] * 21)
    assert Promise.parse("false-alarms=10%").threshold(risks, labels) == risks[21]
    with pytest.raises(HaluError, match="needs 22 hallucinated calibration groups, and the run has 21"):
        Promise.parse("catch=90%").threshold(risks, labels)
    with pytest.raises(HaluError, match="cannot keep the promise"):
        Promise.parse("passed=10%").threshold(risks, labels[::-1])
    with pytest.raises(HaluError, match="cannot read the promise"):
        Promise.parse("catch=90")


def test_a_group_counts_once_towards_a_promise():
    groups = list("aaabbc")
    assert [groups[row] for row in one_of_each_group(list("uvwxyz"), groups)] == ["a", "b", "c"]
