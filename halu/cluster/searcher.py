"""Optuna as Tune's searcher, for several sweeps at once. Import it after `connect`.

Each finished trial goes to the store at once, and that is all that a later run resumes from.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from halu.cluster.tunable import Tunable
from halu.detectors.base import Space

# Ray Tune and Optuna want a number from every trial.
FAILED_AUROC = 0.0


class SweepSearcher(Searcher):
    """Suggests the trials that the store lacks: first each sweep's fixed grid, then Optuna's draws."""

    def __init__(self, sweeps: Sequence[Tunable]) -> None:
        super().__init__(metric="auroc", mode="max")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.sweeps, self.studies = sweeps, []
        self.todo: deque[tuple[int, int]] = deque()
        self.running: dict[str, tuple[dict[str, Any], Any]] = {}
        for index, sweep in enumerate(sweeps):
            done = sweep.folder.trials()
            startup = max(2, sweep.search.trials // 3)
            sampler = optuna.samplers.TPESampler(seed=sweep.setup.seed + 1000 * len(done), n_startup_trials=startup)
            self.studies.append(optuna.create_study(direction="maximize", sampler=sampler))
            for trial in done:
                self._tell_optuna(index, trial)
            numbers = set(range(len(sweep.search.grid) + sweep.search.trials)) - {t["number"] for t in done}
            self.todo += [(index, number) for number in sorted(numbers)]

    def suggest(self, trial_id: str) -> Any:
        if not self.todo:
            return Searcher.FINISHED
        index, number = self.todo.popleft()
        sweep, asked = self.sweeps[index], None
        if in_grid := number < len(sweep.search.grid):
            settings = sweep.search.grid[number]
        else:
            asked = self.studies[index].ask(_distributions(sweep.search.space))
            settings = sweep.make(sweep.search.fixed | asked.params).settings
        config = {"sweep": index, "number": number, "grid": in_grid, "settings": settings}
        self.running[trial_id] = config, asked
        return config

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        config, asked = self.running.pop(trial_id)
        if error or not result:
            return
        trial = {key: config[key] for key in ("number", "grid", "settings")} | result["outcome"][0]
        self.sweeps[config["sweep"]].folder.write_trial(trial)
        if asked:
            self.studies[config["sweep"]].tell(asked, result["auroc"])
        else:
            self._tell_optuna(config["sweep"], trial)

    def __getstate__(self) -> dict[str, Any]:
        # Tune snapshots its searcher, and would copy every row's id each time.
        return {key: value for key, value in vars(self).items() if key not in ("sweeps", "studies", "running")}

    def _tell_optuna(self, index: int, trial: dict[str, Any]) -> None:
        """Tell Optuna about a finished trial. Trials outside the current search space are skipped."""
        sweep = self.sweeps[index]
        distributions = _distributions(sweep.search.space)
        params = {key: value for key, value in trial["settings"].items() if key in distributions and value is not None}
        if sweep.make(sweep.search.fixed | params).settings != trial["settings"]:
            return
        try:
            known = {key: distributions[key] for key in params}
            finished = optuna.trial.create_trial(
                params=params, distributions=known, value=trial["auroc"] or FAILED_AUROC
            )
        except ValueError:
            return
        self.studies[index].add_trial(finished)


class StopPoorTrials(ASHAScheduler):
    """Successive halving, which never stops a trial of the fixed grid."""

    def __init__(self) -> None:
        super().__init__(metric="auroc", mode="max", max_t=1 << 20, grace_period=1, reduction_factor=2)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        return self.CONTINUE if trial.config["grid"] else decision


def _distributions(space: Space) -> dict[str, BaseDistribution]:
    """Return a search space as Optuna's distributions."""

    def distribution(choices: Any) -> BaseDistribution:
        if isinstance(choices, list):
            return CategoricalDistribution(choices)
        whole = isinstance(choices["low"], int) and isinstance(choices["high"], int) and choices["high"] > 1
        return (IntDistribution if whole else FloatDistribution)(**choices)

    return {key: distribution(choices) for key, choices in space.items()}
