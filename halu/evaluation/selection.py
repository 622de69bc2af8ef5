"""The one rule that recommends a detector. The result table, the report and `halu export` all call it.

With a few dozen validation rows, the best validation figure among many trials is mostly luck. So the rule keeps a
detector that is known to be sound, unless another beats it by more than that luck could. It reads no test row and no
calibration row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import ndtri, stdtrit

from halu.evaluation.metrics import Bootstrap, auroc, groups_per_class
from halu.store.sweeps import SweepFolder

PREFERRED = ("objects", "fusion", "least_probability", "linear")
"""The detectors that are kept by default, best first. `objects` runs only on captions, where it needs fewer labels."""
TRIVIAL = ("perplexity", "length", "constant")
"""These are kept by default only when there is nothing else."""
ERROR_RATE = 0.025
"""The chance that luck alone passes a one-sided test. It is shared among the trials that had a try."""
RESAMPLES = 200


@dataclass
class Finalist:
    """A detector's best trial, with its score for each example."""

    detector: str
    when: str
    settings: dict[str, Any]
    validation_auroc: float
    seconds_per_row: float
    scores: pa.Table
    trials: int = 1
    """How many settings were tried on the validation rows."""

    @staticmethod
    def load(detector: str, when: str, folder: SweepFolder) -> "Finalist | None":
        """Read a sweep's finalist from the store. Return None if the sweep has not finished."""
        if (record := folder.finalist()) is None:
            return None
        figures = {key: record[key] for key in ("settings", "validation_auroc", "seconds_per_row")}
        return Finalist(detector, when, scores=folder.scores(), trials=max(1, folder.trial_count()), **figures)

    @property
    def held_out(self) -> pa.Table:
        """The scores that may choose: the validation rows, and the training rows if it scored them out of fold."""
        return self.scores.filter(pc.field("split").isin(["train", "validation"])).select(
            ["id", "group", "label", "score"]
        )


@dataclass
class Recommendation:
    """A detector that the rule picked, and whether its held-out rows show it to be better than guessing."""

    finalist: Finalist
    beats_chance: bool


def winners(finalists: Sequence[Finalist]) -> dict[str, Recommendation]:
    """Pick one detector for each side of generation: `before` and `after`."""
    sides = dict.fromkeys(finalist.when for finalist in finalists)
    return {when: _pick([finalist for finalist in finalists if finalist.when == when]) for when in sides}


def recommend(finalists: Sequence[Finalist]) -> Recommendation:
    """Pick the one detector to deploy. It is always the winner of its side."""
    by_side = list(winners(finalists).values())
    sound = [winner for winner in by_side if winner.beats_chance] or by_side
    best = _best([winner.finalist for winner in sound])
    return next(winner for winner in sound if winner.finalist is best)


def _pick(finalists: Sequence[Finalist]) -> Recommendation:
    """Apply the rule to the finalists of one side of generation."""
    trials = sum(finalist.trials for finalist in finalists)
    default, best = min(finalists, key=_preference), _best(finalists)
    # The default was named in advance, so only its own trials count against it.
    if _beats_chance(best, best.trials if best is default else trials):
        return Recommendation(best, True)
    sound = [finalist for finalist in finalists if _beats_chance(finalist, trials)]
    return Recommendation(_best(sound) if sound else default, bool(sound))


def _best(finalists: Sequence[Finalist]) -> Finalist:
    """Return the default detector, or the one that is surest to beat it."""
    default, *rivals = sorted(finalists, key=_preference)
    trials = sum(rival.trials for rival in rivals)
    leads = [_least_lead(rival, default, trials) for rival in rivals]
    return rivals[int(np.argmax(leads))] if leads and max(leads) > 0 else default


def _preference(finalist: Finalist) -> tuple[Any, ...]:
    """Sort the preferred detectors first, the trivial ones last, and between them those with the fewest trials."""
    order = [*PREFERRED, None, *TRIVIAL]
    rank = order.index(finalist.detector if finalist.detector in order else None)
    return rank, finalist.when != "after", finalist.trials, finalist.detector


def _least_lead(rival: Finalist, default: Finalist, trials: int) -> float:
    """Return a lower confidence bound on the rival's AUROC less the default's, on the rows that both held out."""
    theirs = default.held_out.select(["id", "score"]).rename_columns(["id", "default"])
    rows = rival.held_out.join(theirs, "id", join_type="inner").sort_by("id")
    labels_N, groups = rows["label"].to_numpy(), rows["group"].to_pylist()
    if (fewest := min(groups_per_class(labels_N, groups))) < 3 or rival.detector == "constant":
        return 0.0
    bootstrap = Bootstrap(groups, RESAMPLES)
    rival_R, default_R = (bootstrap.ranking(labels_N, rows[name].to_numpy())["auroc"] for name in ("score", "default"))
    lead_R = rival_R - default_R
    return float(lead_R[0] + stdtrit(fewest - 1, ERROR_RATE / trials) * np.nanstd(lead_R[1:]))


def _beats_chance(finalist: Finalist, trials: int) -> bool:
    """Apply a one-sided Mann-Whitney test that counts groups, not rows, with Bonferroni's correction for trials."""
    rows = finalist.held_out
    labels_N, scores_N = rows["label"].to_numpy(), rows["score"].to_numpy()
    faithful, hallucinated = groups_per_class(labels_N, rows["group"].to_pylist())
    # Tied scores, as from a yes-or-no detector, leave luck less room.
    untied = 1 - np.sum((np.unique(scores_N, return_counts=True)[1] / len(scores_N)) ** 3)
    luck = np.sqrt(untied * (faithful + hallucinated + 1) / (12 * faithful * hallucinated))
    return bool(auroc(labels_N, scores_N) - 0.5 > -ndtri(ERROR_RATE / trials) * luck + 1e-9)
