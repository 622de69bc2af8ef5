"""Writing a run's finalist as a detector to deploy, with its threshold."""

from typing import Any

import pyarrow.compute as pc

from halu.detectors.calibrated import CARD, WEIGHTS, read_card
from halu.errors import HaluError
from halu.evaluation.promises import Promise
from halu.evaluation.selection import Finalist, recommend
from halu.evaluation.thresholds import choose_threshold
from halu.progress import say
from halu.store.files import Location
from halu.store.records import encode_record
from halu.store.run_record import RunRecord
from halu.store.store import Store
from halu.store.sweeps import SweepFolder


def export(store: Store, run: RunRecord, out: Location, promise: Promise | None, **wanted: Any) -> dict[str, Any]:
    """Write the recommended detector to `out`, and return a row that describes it.

    `wanted` narrows the choice by `detector`, `when`, `model` and `data`. A detector that has not beaten chance is
    refused, unless `detector` names it. Of several `seeds`, the first gives the detector and its threshold.
    """
    wanted = {key: value for key, value in wanted.items() if value is not None}
    finalists = _finalists(store, run.first_seed(), wanted)
    best = recommend([finalist for finalist, _ in finalists])
    finalist, folder = next(pair for pair in finalists if pair[0] is best.finalist)
    if not best.beats_chance and "detector" not in wanted:
        narrowed = "".join(f" with {key}={value}" for key, value in wanted.items())
        raise HaluError(
            f'No detector of the run "{run.name}"{narrowed} has beaten chance on its training and validation rows, '
            f"so none is recommended. Run it on more labelled examples, or export one anyway with --detector "
            f"{finalist.detector}."
        )
    card = read_card(folder.detector) or {}
    card |= {"threshold": choose_threshold(finalist.scores, promise), "promise": promise and str(promise)}
    (out / WEIGHTS).write((folder.detector / WEIGHTS).read())
    (out / CARD).write(encode_record(card))
    test = finalist.scores.filter(pc.field("split") == "test")
    flagged_N, hallucinated_N = test["risk"].to_numpy() > card["threshold"], test["label"].to_numpy() == 1
    if len(run.seeds) > 1:
        say(f'This detector is from seed {run.seeds[0]}, the first of the {len(run.seeds)} seeds of "{run.name}".')
    return {
        "detector": finalist.detector,
        "when": finalist.when,
        **({"seed": run.seeds[0]} if run.seeds else {}),
        **{key: card[key] for key in ("threshold", "promise", "labels")},
        "test_caught": f"{flagged_N[hallucinated_N].sum()} of {hallucinated_N.sum()}",
        "test_false_alarms": f"{flagged_N[~hallucinated_N].sum()} of {(~hallucinated_N).sum()}",
    }


def _finalists(store: Store, run: RunRecord, wanted: dict[str, Any]) -> list[tuple[Finalist, SweepFolder]]:
    """Load the finished finalists that match `wanted`, at the largest label budget."""
    folders = [(sweep, SweepFolder(store.sweeps / sweep.folder)) for sweep in run.sweeps]
    if not (finished := [(sweep, folder) for sweep, folder in folders if folder.finalist()]):
        raise HaluError(f'Run "{run.name}" stopped before any detector was fitted. Run `halu run` to finish it.')
    if not (matching := [(sweep, folder) for sweep, folder in finished if wanted.items() <= vars(sweep).items()]):
        options = " ".join(f"--{key} {value}" for key, value in wanted.items())
        names = ", ".join(dict.fromkeys(f"{sweep.detector} ({sweep.when})" for sweep, _ in finished))
        raise HaluError(f'Run "{run.name}" has no finished detector that matches {options}. It has {names}.')
    for key in ("model", "data"):
        if len(choices := dict.fromkeys(getattr(sweep, key) for sweep, _ in matching)) > 1:
            raise HaluError(f'Run "{run.name}" has several to export: choose --{key} from {", ".join(choices)}.')
    budget = max((sweep for sweep, _ in matching), key=lambda sweep: sweep.n_train).train_labels
    return [
        (finalist, folder)
        for sweep, folder in matching
        if sweep.train_labels == budget and (finalist := Finalist.load(sweep.detector, sweep.when, folder))
    ]
