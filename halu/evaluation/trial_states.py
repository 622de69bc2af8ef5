"""A sweep's stored trials, and what each one's `state` says of whether its training was cut short."""

import re
from collections.abc import Iterable
from typing import Any

from halu.store.records import fingerprint, read_record
from halu.store.sweeps import SweepFolder


def trials_or_only_fit(folder: SweepFolder) -> list[dict[str, Any]]:
    """Return a sweep's trials. A detector with nothing to sweep has its finalist's fit as its one trial."""
    if (trials := folder.trials()) or not (only := folder.finalist()):
        return trials
    # Ray Train leaves a fit's outcome in a folder that is named by its settings and its number of workers.
    training, prefix = folder.shared / "training", fingerprint(only["settings"])
    outcomes = (read_record(training / name / "outcome.json") for name in training.folders() if name.startswith(prefix))
    state = next((outcome["state"] for outcome in outcomes if outcome), "complete")
    return [only | {"number": 0, "auroc": only["validation_auroc"], "state": state}]


def is_pruned(trial: dict[str, Any]) -> bool:
    """Return whether the trial was stopped for trailing earlier ones. Its AUROC is then the best until it stopped."""
    return trial.get("state") == "pruned"


def capped_at(trials: Iterable[dict[str, Any]]) -> int | None:
    """Return the fewest steps at which `max_steps` ended one of these trials, or None if it ended none."""
    matches = (re.fullmatch(r"capped at (\d+) steps", trial["state"]) for trial in trials)
    return min((int(match[1]) for match in matches if match), default=None)
