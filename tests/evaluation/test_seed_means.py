import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from halu.evaluation.leaderboard import Result
from halu.evaluation.metrics import Bootstrap
from halu.evaluation.seed_means import mean_of_seeds

LABELS = np.arange(60) % 2
BOOTSTRAP = Bootstrap([str(at) for at in range(60)], 200)


def result(scores, **columns):
    found = Result(columns)
    statistic = BOOTSTRAP.ranking(LABELS, scores)["auroc"]
    found.add_figure("auroc", statistic)
    found.add_figure("vs_winner", 0 * statistic)
    return found


def test_the_mean_is_paired_with_the_first_seeds_winner_whoever_wins_later():
    random = np.random.default_rng(0)
    scores = {name: LABELS * skill + random.normal(size=(3, 60)) for name, skill in (("a", 1), ("b", 2))}
    a, b = mean_of_seeds(
        [
            result(scores[name][at], seed=seed, detector=name, winner=(name == "a") == (at == 0), n_train=10 + at)
            for at, seed in enumerate([5, 0, 1])
            for name in "ab"
        ]
    )
    aurocs = {name: np.array([roc_auc_score(LABELS, each) for each in scores[name]]) for name in "ab"}
    assert (b["auroc"], b["auroc_sd"]) == pytest.approx((aurocs["b"].mean(), aurocs["b"].std(ddof=1)))
    leads = aurocs["b"] - aurocs["a"]
    assert (b["vs_winner"], b["vs_winner_sd"]) == pytest.approx((leads.mean(), leads.std(ddof=1)))
    assert b["auroc_low"] < b["auroc"] < b["auroc_high"] and a["vs_winner_high"] == 0
    assert [(row["winner"], row["seed"], row["n_seeds"], row["n_train"]) for row in (a, b)] == [
        (True, None, 3, 11),
        (False, None, 3, 11),
    ]


def test_seeds_that_agree_do_not_narrow_the_interval():
    scores = LABELS + np.random.default_rng(0).normal(size=60)
    seeds = [result(scores, seed=seed) for seed in range(4)]
    [mean] = mean_of_seeds(seeds)
    for column in ("auroc", "auroc_low", "auroc_high"):
        assert mean[column] == pytest.approx(seeds[0].row[column])
    assert mean["auroc_sd"] == pytest.approx(0)


@pytest.mark.parametrize("column", ["model", "data", "trained_on", "train_labels", "when", "tap", "layer", "target"])
def test_only_seeds_are_averaged(column):
    results = [result(sign * LABELS, seed=seed, **{column: sign}) for seed in (0, 1) for sign in (1, -1)]
    assert [(row[column], row["auroc"]) for row in mean_of_seeds(results)] == [(1, 1), (-1, 0)]


@pytest.mark.parametrize("order", [1, -1])
def test_a_seed_that_collapsed_leaves_no_mean(order):
    [mean] = mean_of_seeds([result(LABELS, seed=0, note=None), Result({"seed": 1, "note": "collapsed"})][::order])
    assert (mean["auroc"], mean["auroc_low"], mean["note"]) == (None, None, "collapsed")
