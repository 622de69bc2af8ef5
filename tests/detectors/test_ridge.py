import numpy as np
import pytest
from sklearn.linear_model import Ridge

from halu.detectors.estimators import ridge
from halu.detectors.estimators.ridge import fit_ridge, predict_ridge
from halu.evaluation.metrics import auroc


def problem(rows, width, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, width)).astype(np.float32)
    return x, (x[:, :2] + random.normal(size=(rows, 2)))


@pytest.mark.parametrize("width", [5, 80])
def test_left_out_predictions_equal_refitting_without_each_group(width):
    x, y = problem(40, width)
    groups = np.array([f"{row // 3 if row < 20 else row}" for row in range(40)])
    weights, held = fit_ridge(x, y, list(groups), penalty=0.5)
    z = (x - x.mean(0)) / x.std(0) / width**0.5
    np.testing.assert_allclose(predict_ridge(weights, x), Ridge(0.5).fit(z, y).predict(z), atol=1e-3)
    for group in set(groups):
        out = groups == group
        refitted = Ridge(0.5).fit(z[~out], y[~out]).predict(z[out])
        np.testing.assert_allclose(held[out], refitted - y[~out].mean(0) + y.mean(0), atol=1e-3)


@pytest.mark.parametrize("radial", [False, True])
@pytest.mark.parametrize("penalty", [0.01, 100])
def test_left_out_predictions_are_at_chance_on_noise(radial, penalty):
    figures = []
    for seed in range(20):
        x, labels = problem(100, 300, seed)[0], np.random.default_rng(seed).integers(0, 2, 100)
        held = fit_ridge(x, labels[:, None], list(map(str, range(100))), radial, penalty)[1]
        figures.append(auroc(labels, held[:, 0]))
    assert np.mean(figures) == pytest.approx(0.5, abs=0.06)


def test_landmarks_come_near_the_exact_fit(monkeypatch):
    x, y = problem(600, 4)
    groups = list(map(str, range(600)))
    exact = predict_ridge(fit_ridge(x, y, groups, radial=True, penalty=1)[0], x)
    monkeypatch.setattr(ridge, "LANDMARKS", 100)
    weights, _ = fit_ridge(x, y, groups, radial=True, penalty=1)
    assert len(weights["landmarks"]) == 100 and np.abs(predict_ridge(weights, x) - exact).mean() < 0.02


def test_inputs_that_never_vary_give_the_mean():
    _, y = problem(30, 2)
    weights, held = fit_ridge(np.ones((30, 50), np.float32), y, list(map(str, range(30))))
    np.testing.assert_allclose([*held, *predict_ridge(weights, np.ones((1, 50)))], [y.mean(0)] * 31, atol=1e-6)
