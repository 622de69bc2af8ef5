"""How much each setting of a sweep mattered, by Optuna's PED-ANOVA.

PED-ANOVA measures how far a setting's values among the best trials differ from its values among all trials. It draws
no random numbers, and it allows for settings that apply to only some trials.
"""

import warnings
from typing import Any

from halu.evaluation.trial_states import is_pruned
from halu.report.results import Table

MIN_TRIALS = 8
BEST_SHARE = 0.25
"""The share of the trials that count as the best. Optuna's default, a tenth, would be one trial of a small sweep."""


def importance(trials: Table) -> dict[str, float]:
    """Return each setting's importance, the largest first. The importances add up to 1.

    A setting is left out unless it varied and applied to `MIN_TRIALS` scored trials. The result is empty if that
    leaves no setting, or if no trials stand out as the best. A pruned trial ranks below every finished one: its AUROC
    is from a shorter training, and leaving it out would hide which settings do badly.
    """
    trials = [trial for trial in trials if trial["auroc"] is not None]
    levels = {}
    for name in dict.fromkeys(name for trial in trials for name in trial["settings"]):
        # None means that the setting does not apply, as a layer does not to the vision tap.
        values = [value for trial in trials if (value := trial["settings"].get(name)) is not None]
        if len(values) >= MIN_TRIALS and len(distinct := _distinct(values)) > 1:
            levels[name] = distinct
    weights = _ped_anova(trials, levels) if levels else {}
    total = sum(weights.values())
    return {name: float(weight / total) for name, weight in weights.items()} if total else {}


def _distinct(values: list[Any]) -> list[Any]:
    """Return each value once, and in order of size if all are numbers. A user's setting may be an unhashable list."""
    return sorted(set(values)) if _are_numbers(values) else list({repr(value): value for value in values}.values())


def _are_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) for value in values)


def _ped_anova(trials: Table, levels: dict[str, list[Any]]) -> dict[str, float]:
    """Replay the trials in an Optuna study, and return the unscaled importance of each setting in `levels`.

    A value is given as its place among the setting's `levels`, so a range drawn on a log scale needs no special care.
    """
    import optuna
    from optuna.distributions import CategoricalDistribution, IntDistribution

    distributions = {
        name: IntDistribution(0, len(values) - 1)
        if _are_numbers(values)
        else CategoricalDistribution(range(len(values)))
        for name, values in levels.items()
    }
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(direction="maximize")
    finally:
        optuna.logging.set_verbosity(verbosity)
    for trial in trials:
        settings = trial["settings"]
        places = {name: levels[name].index(settings[name]) for name in levels if settings.get(name) is not None}
        applied: dict[str, Any] = {name: distributions[name] for name in places}
        value = trial["auroc"] - 1 if is_pruned(trial) else trial["auroc"]
        study.add_trial(optuna.trial.create_trial(params=places, distributions=applied, value=value))
    # Optuna warns where ties make every trial one of the best. Each importance is then 0, which the caller handles.
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=BEST_SHARE)
        return optuna.importance.get_param_importances(study, evaluator=evaluator, normalize=False)
