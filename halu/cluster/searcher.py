"""Choosing and pruning a sweep's trials, so that the result does not depend on which trial ends first.

Trials are numbered. Trial k is drawn, and judged, from the results of the trials up to k - `window` alone, and waits
until those have finished. So a sweep is the same on any number of workers, and after an interruption. Import this
module after `connect`.
"""

import math
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch

from halu.cluster.outcomes import METRIC, checks_of, pruned_at
from halu.cluster.tunable import Tunable, is_within
from halu.detectors.base import Settings, Space

RANDOM_TRIALS = 6
"""Optuna draws at random until it knows this many results."""
GUIDED_DRAWS, MOST_DRAWS = 8, 1000
"""Optuna may keep proposing a point that was tried. After the first count of those, the draws are random."""
COLLAPSED_AUROC = 0.0


class SweepSearcher(Searcher):
    """Suggests a sweep's fixed points, and then Optuna's draws. It never suggests the same settings twice."""

    def __init__(self, sweep: Tunable) -> None:
        super().__init__(metric=METRIC, mode="max")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.sweep, self.search = sweep, sweep.search
        self.suggested: list[Settings] = []
        self.number_of: dict[str, int] = {}
        """The number of each of Tune's trial ids."""
        self.finished: dict[int, dict[str, Any]] = {}
        self.failed, self._told, self._draws = False, 0, 0
        self._drawn: dict[int, tuple[OptunaSearch, str, Settings]] = {}
        if self.search.trials:
            seed, self._space = sweep.setup.seed, _distributions(self.search.space)
            # The constant liar keeps the trials that are in flight from all being drawn in one place.
            guided = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS, constant_liar=True)
            self._guided = OptunaSearch(self._space, METRIC, "max", sampler=guided)
            self._random = OptunaSearch(self._space, METRIC, "max", sampler=optuna.samplers.RandomSampler(seed + 1))

    def suggest(self, trial_id: str) -> Any:
        """Return the next trial's settings, or None while it waits for the results that it is drawn from."""
        number, points = len(self.suggested), self.search.points
        if self.failed or number == self.search.size:
            return Searcher.FINISHED
        if number < len(points):
            settings = points[number]
        elif not all(earlier in self.finished for earlier in self._known_to(number)):
            return None
        elif (drawn := self._draw(number)) is None:
            return Searcher.FINISHED
        else:
            settings = drawn
        self.suggested.append(settings)
        self.number_of[trial_id] = number
        return dict(settings)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Add a trial that has finished or been pruned to the sweep's table in the store."""
        if error or not result:
            self.failed = True
            return
        number = self.number_of[trial_id]
        outcome = self.sweep.folder.cached_outcome(self.suggested[number]) or {}
        outcome = outcome if result["last_check"] else pruned_at(outcome, result["check"])
        trial = {"number": number, "grid": number < len(self.search.grid), "settings": self.suggested[number]}
        self.finished[number] = trial | outcome
        self.sweep.folder.write_trial(self.finished[number])

    def is_poor(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Return whether a drawn trial lies below the median that earlier trials had reached at the same check."""
        number = self.number_of[trial_id]
        if number < len(self.search.points) or result["last_check"]:
            return False
        curves = (checks_of(self.finished[earlier]) for earlier in self._known_to(number))
        rivals = [
            np.nan_to_num(curve[result["check"] - 1][METRIC]) for curve in curves if len(curve) >= result["check"]
        ]
        return len(rivals) > 1 and (math.isnan(result[METRIC]) or result[METRIC] < np.median(rivals))

    def __getstate__(self) -> dict[str, Any]:
        # Tune snapshots its searcher, which would copy the sweep's rows each time. Resuming needs only the store.
        return {key: value for key, value in vars(self).items() if key in ("_metric", "_mode")}

    def _known_to(self, number: int) -> range:
        """Return the numbers of the trials whose results this trial may depend on."""
        return range(max(0, number - self.search.window + 1))

    def _draw(self, number: int) -> Settings | None:
        """Draw settings that lie in the user's space and have not been tried. Return None if none can be found."""
        for earlier in self._known_to(number)[self._told :]:
            self._tell_optuna(earlier)
            self._told += 1
        for attempt in range(MOST_DRAWS):
            source, self._draws = self._guided if attempt < GUIDED_DRAWS else self._random, self._draws + 1
            parameters = source.suggest(name := str(self._draws))
            settings = self.sweep.make(self.search.fixed | parameters).settings
            if settings not in self.suggested and self.search.admits(settings):
                self._drawn[number] = source, name, parameters
                return settings
            source.on_trial_complete(name, error=True)
        return None

    def _tell_optuna(self, number: int) -> None:
        """Tell Optuna about a finished trial. A fixed point outside the search space is skipped."""
        trial = self.finished[number]
        value = COLLAPSED_AUROC if trial["auroc"] is None else trial["auroc"]
        source, name, parameters = self._drawn.get(number, (None, "", {}))
        if source is not None and source is self._guided:
            self._guided.on_trial_complete(name, {METRIC: value})
            return
        parameters = parameters or {key: trial["settings"][key] for key in self._space}
        inside = all(is_within(parameters[key], choices) for key, choices in self.search.space.items())
        if inside and self.sweep.make(self.search.fixed | parameters).settings == trial["settings"]:
            self._guided.add_evaluated_point(parameters, value)


class MedianPruner(FIFOScheduler):
    """Stops the trials that the searcher finds poor."""

    def __init__(self, searcher: SweepSearcher) -> None:
        super().__init__()
        self.searcher = searcher

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self.STOP if self.searcher.is_poor(trial.trial_id, result) else self.CONTINUE


def _distributions(space: Space) -> dict[str, BaseDistribution]:
    """Return a search space as Optuna's distributions."""

    def distribution(choices: Any) -> BaseDistribution:
        if isinstance(choices, list):
            return CategoricalDistribution(choices)
        return (IntDistribution if isinstance(choices["low"], int) else FloatDistribution)(**choices)

    return {key: distribution(choices) for key, choices in space.items()}
