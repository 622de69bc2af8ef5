"""Sweeps of a detector whose AUROC is a known function of its settings."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest

import halu
from halu.cluster.outcomes import METRIC, checks_of
from halu.cluster.runtime import connect
from halu.config.spaces import SweepConfig, boundary_configs, search_for
from halu.detectors.registry import find
from halu.errors import HaluError
from halu.store.files import locate
from halu.store.runs import read_run
from halu.store.store import Store
from halu.store.sweeps import SweepFolder
from tests.contexts import setup_for


@pytest.fixture(scope="module")
def setup(checkpoint):
    return setup_for(checkpoint("llama"))


def search_of(setup, name="ssp", **config):
    return search_for(find(name), setup, SweepConfig(**config), on_gpu=False)


def test_a_range_has_the_type_of_its_setting_and_its_layers_are_collected(setup):
    space = {"mu": {"low": 0, "high": 4}, "layer": {"low": 1, "high": 3}, "width": {"low": 8.0, "high": 64}}
    search = search_of(setup, space=space)
    assert [type(search.space[key]["high"]) for key in ("mu", "width")] == [float, int]
    linear = search_of(replace(setup, layers=(4,)), "linear", space={"layer": space["layer"]})
    needs = {need for each in boundary_configs(find("linear"), setup, linear) for need in each.needs()}
    assert needs == {"output_last_4", *(f"output_mean_{layer}" for layer in (1, 2, 3, 4))}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"space": {"layer": {"low": 1, "high": 32}}}, "layer 5 is out of range"),
        ({"space": {"layer": {"low": 1, "high": 2.5}}}, "needs whole numbers"),
        ({"space": {"noise": {"low": 1, "high": 2}}}, "needs a list of choices"),
        ({"space": {"mu": {"low": 0, "high": 1, "log": True}}}, "above 0 if log"),
        ({"search": "grid"}, r"list of values for sweep\.ssp\.space\.tau_t"),
        ({"search": "grid", "space": {"width": {"low": 1, "high": 10**9}}}, "past the limit"),
        ({"search": "grid", "space": {"tau_t": [0.9], "tau_h": [0.1]}}, "No combination"),
    ],
)
def test_a_space_that_cannot_work_is_refused(setup, config, message):
    with pytest.raises(HaluError, match=message):
        boundary_configs(find("ssp"), setup, search_of(setup, **config))


def test_a_grid_has_every_combination_once_and_a_small_space_is_enumerated(setup):
    grid = search_of(setup, search="grid", space={"layer": [1, 2], "mu": [0, 1, 1.0], "tau_t": [0.3, 0.8]})
    inside = [(each["layer"], each["mu"], each["tau_t"]) for each in grid.points if each["optimizer"] == "adamw"]
    # A tau_t of 0.8 would be swapped with tau_h, and so leave the space.
    assert sorted(inside) == [(1, 0, 0.3), (1, 1, 0.3), (2, 0, 0.3), (2, 1, 0.3)] and grid.size == 5
    small = search_of(replace(setup, layers=(2,)), "linear", space={"layer": [1, 2, 3]})
    assert (small.trials, small.size) == (0, 4) and not small.admits({"layer": 4})


class Simulated:
    """A sweep without Ray. Its trials have four checks, and end in a random order."""

    def __init__(self, setup, folder, **config):
        self.setup, self.search, self.folder = setup, search_of(setup, **config), SweepFolder(locate(folder))

    def make(self, settings):
        return find("ssp")(self.setup, **settings)

    def run(self, workers, chance):
        connect()
        from halu.cluster.searcher import SweepSearcher

        searcher, running = SweepSearcher(self), {}
        while True:
            while len(running) < workers and isinstance(settings := searcher.suggest(id := str(chance.random())), dict):
                running[id] = settings
            if not running:
                return self.folder.trials()
            settings = running.pop(id := chance.choice(list(running)))
            history = [{"auroc": 0.5 + share * 0.4 * np.exp(-abs(settings["mu"] - 7))} for share in (0.4, 0.6, 0.8, 1)]
            outcome = {"auroc": history[-1]["auroc"], "state": "complete", "history": history}
            self.folder.cache_outcome(settings, outcome)
            last = next(check for check in checks_of(outcome) if check["last_check"] or searcher.is_poor(id, check))
            searcher.on_trial_complete(id, last)


SPACE = {"space": {"mu": {"low": 0, "high": 20}}, "settings": {"layer": 2, "tau_t": 0.3, "tau_h": 0.7}}


def test_the_trials_depend_neither_on_the_workers_nor_on_which_ends_first(setup, tmp_path):
    tables = [Simulated(setup, tmp_path / f"{n}", trials=24, **SPACE).run(n, random.Random(n)) for n in (1, 3, 64)]
    assert tables[0] == tables[1] == tables[2] and len({trial["settings"]["mu"] for trial in tables[0][2:]}) == 24
    assert Simulated(setup, tmp_path / "more", trials=25, **SPACE).run(2, random.Random(0))[:-1] == tables[0]
    assert (
        Simulated(replace(setup, seed=1), tmp_path / "seed", trials=24, **SPACE).run(1, random.Random(0)) != tables[0]
    )


def test_with_many_workers_optuna_learns_and_poor_trials_are_pruned(setup, tmp_path):
    trials = Simulated(setup, tmp_path, trials=60, **SPACE).run(64, random.Random(0))
    distance_T = np.array([abs(trial["settings"]["mu"] - 7) for trial in trials])
    pruned_T = np.array([trial["state"] == "pruned" for trial in trials])
    # Half of random draws would lie within 5 of the best.
    assert np.median(distance_T[-25:]) < 2 and not pruned_T[:2].any()
    assert pruned_T.sum() > 10 and distance_T[pruned_T].mean() > 2 * distance_T[10:][~pruned_T[10:]].mean()
    assert all(len(trial["history"]) < 4 for trial in trials if trial["state"] == "pruned")


def test_a_finite_space_is_never_drawn_twice(setup, tmp_path):
    space = {"space": {"mu": list(range(12))}, "settings": SPACE["settings"]}
    trials = Simulated(setup, tmp_path, trials=11, **space).run(2, random.Random(0))
    assert len({json.dumps(trial["settings"]) for trial in trials}) == len(trials) == 13


COUNTED = """
from dataclasses import dataclass
import numpy as np
from halu.detectors.base import Detector

@dataclass
class Counted(Detector):
    blur: float = 0.0
    name = "counted"

    def needs(self):
        return ["text"]

    def fit(self, train, validation):
        with open({log!r}, "a") as log:
            print(self.blur, file=log)
        return self.score(validation)

    def score(self, rows):
        noise = np.array([int(id[1:]) % 7 for id in rows.ids])
        return np.array([len(set(text.split())) for text in rows["text"]]) + self.blur * noise
"""


def test_one_more_trial_runs_one_more_and_rays_own_tools_read_the_sweep(caption_run, tmp_path):
    experiment, store = caption_run[0], shutil.copytree(caption_run[1], tmp_path / "store")
    (tmp_path / "mine.py").write_text(COUNTED.format(log=str(log := tmp_path / "fits")))
    experiment = experiment | {"detectors": [f"{tmp_path}/mine.py:Counted"], "sweep": {}}
    space = {"sweep.counted.space.blur": {"low": 1, "high": 9}}
    halu.run(experiment, store, trials=5, **space)
    before, fits = halu.results("captions", store, trials=True).query("detector == 'counted'"), log.read_text().split()
    results = halu.run(experiment, store, trials=6, **space)
    after = halu.results("captions", store, trials=True).query("detector == 'counted'")
    # Each run also fits its finalist.
    assert (len(fits), len(log.read_text().split())) == (1 + 5 + 1, 7 + 1 + 1)
    assert after[:6].reset_index(drop=True).equals(before.reset_index(drop=True))
    finalist = json.loads(results.set_index("detector").settings["counted"])
    assert after.blur.iloc[0] == 0 and finalist["blur"] == after[1:].sort_values("validation_auroc").blur.iloc[-1]

    folder = store / "sweeps" / read_run(Store.open(store), "captions").sweeps[-1].folder / "tune"
    table = connect().tune.ExperimentAnalysis(str(folder)).dataframe().sort_values("config/blur")
    np.testing.assert_allclose(
        table[["config/blur", METRIC]], after.sort_values("blur")[["blur", METRIC]].astype(float)
    )
    [events] = folder.glob(f"003-blur={after.blur.iloc[3]:.3g}/events.out.tfevents.*")
    assert METRIC.encode() in events.read_bytes()
