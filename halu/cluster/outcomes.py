"""A trial's outcome, as the store keeps it, and the metrics that Tune is told at each check of the validation rows.

An outcome has the best validation `auroc` so far, which is None if the fit collapsed, a `state`, and `seconds`. One
that trains through the model also has the `history` of its checks.
"""

import math
from typing import Any

METRIC = "validation_auroc"
RUNNING, PRUNED = "running", "pruned"

Outcome = dict[str, Any]


def outcome_of(detector: Any, progress: Any) -> Outcome:
    """Return the outcome of a training so far. Its state says if `max_steps` ended it before its last epoch."""
    outcome = {"auroc": progress.auroc, "state": RUNNING, "history": list(progress.history)}
    if not detector.finished(progress):
        return outcome
    if progress.scores_N is None or progress.scores_N.min() == progress.scores_N.max():
        return outcome | {"auroc": None, "state": "collapsed: the scores are not finite, or all the same"}
    return outcome | {"state": f"capped at {progress.steps} steps" if progress.epoch < detector.epochs else "complete"}


def checks_of(outcome: Outcome) -> list[dict[str, Any]]:
    """Return the metrics of each check so far. `validation_auroc` is the best yet, and NaN if there is none."""
    checks, best = [], math.nan
    history = outcome.get("history") or [{"auroc": -1.0 if outcome["auroc"] is None else outcome["auroc"]}]
    for number, check in enumerate(history, 1):
        # A check whose scores were not finite has an AUROC of -1.
        best = best if check["auroc"] < 0 or check["auroc"] < best else check["auroc"]
        last = number == len(history) and outcome["state"] not in (RUNNING, PRUNED)
        progress = {key: check[key] for key in ("steps", "loss") if key in check}
        checks.append({METRIC: best, "auroc_at_check": check["auroc"], **progress, "check": number, "last_check": last})
    return checks


def pruned_at(outcome: Outcome, check: int) -> Outcome:
    """Return the outcome of a trial that is stopped at this check, however far an earlier sweep took its settings."""
    best = checks_of(outcome)[check - 1][METRIC]
    return outcome | {
        "auroc": None if math.isnan(best) else best,
        "state": PRUNED,
        "history": outcome["history"][:check],
    }
