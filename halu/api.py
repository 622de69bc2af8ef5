"""The Python interface: `halu.run`, `halu.results` and so on, which do what the commands of those names do.

`store` is always a folder or an s3:// URI. By default it is `$HALU_STORE`, or else `./halu-store`.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from halu.errors import HaluError
from halu.report.results import result_rows
from halu.store.files import locate
from halu.store.runs import read_run
from halu.store.store import Store

if TYPE_CHECKING:
    import pandas as pd

    from halu.serving.guard import Guard

Path = str | os.PathLike[str]


def run(
    experiment: Path | Mapping[str, Any] | None = None,
    store: Path | None = None,
    verbose: bool = False,
    **settings: Any,
) -> "pd.DataFrame":
    """Run an experiment, which is a preset's name, a YAML file or a dictionary, and return its results.

    `settings` override the experiment's, and their keys may be dotted: `**{"data.limit": 50}`. `verbose` also prints
    Ray's and the workers' logs.
    """
    from halu.config.experiment import load_experiment
    from halu.pipeline.run import run_experiment

    loaded = load_experiment(experiment, list(settings.items()))
    run_experiment(loaded, Store.open(store, write=True), verbose=verbose)
    return results(loaded.name, store)


def results(name: str, store: Path | None = None, trials: bool = False, grid: bool = False) -> "pd.DataFrame":
    """Return a run's leaderboard, or with `trials` every trial, or with `grid` HALP's layer-by-tap grid.

    With `seeds`, each row has a `seed`. The rows of the mean come first: their `seed` is missing, and columns such as
    `auroc_sd` hold the spread. Raises HaluError if the run failed or stopped before it had any such results.
    """
    import pandas as pd

    opened = Store.open(store)
    return pd.DataFrame(result_rows(opened, read_run(opened, name), trials, grid))


def table(name: str, store: Path | None = None, taps: str | Sequence[str] = ()) -> "pd.DataFrame":
    """Return a run's examples: `id`, `group`, `split`, `output`, `hallucinated`, and the stored columns `taps`.

    A tap such as `query_15` holds an array in each row. A value is missing where an example is bad or has no label.
    """
    from halu.report.example_table import example_table

    opened = Store.open(store)
    return example_table(opened, read_run(opened, name), [taps] if isinstance(taps, str) else taps).to_pandas()


def export(
    name: str,
    out: Path,
    store: Path | None = None,
    detector: str | None = None,
    when: str | None = None,
    model: str | None = None,
    data: str | None = None,
    promise: str | None = None,
    confidence: float = 0.9,
) -> dict[str, Any]:
    """Write a run's recommended detector to the folder `out`, and return its name, threshold and test counts.

    `detector`, `when`, `model` and `data` narrow the choice. A detector that has not beaten chance is refused unless
    `detector` names it. A `promise`, such as `false-alarms=10%`, sets a threshold that keeps it with this `confidence`.
    """
    from halu.evaluation.promises import Promise
    from halu.serving.export import export

    opened, promised = Store.open(store), Promise.parse(promise, confidence) if promise else None
    return export(
        opened,
        read_run(opened, name),
        locate(out),
        promised,
        detector=detector,
        when=when,
        model=model,
        data=data,
    )


def load(
    detector: Path,
    model: Any = None,
    processor: Any = None,
    prompt: str | None = None,
    code: str | None = None,
    trust_remote_code: bool = False,
) -> "Guard":
    """Load an exported detector from a folder or S3, and return a `Guard` that scores and generates with it.

    `model` is the transformers model that you have loaded, or the name or folder where it now lies. It, and
    `processor` and `prompt` if given, must be those of the training. `code` is `FILE.py:CLASS` for a detector
    of your own.
    """
    from halu.detectors.calibrated import CalibratedDetector
    from halu.detectors.registry import find

    saved = CalibratedDetector.load(locate(detector), find(code) if code else None)
    if prompt not in (None, trained := saved.detector.setup.prompting.prompt):
        raise HaluError(
            f"The detector was trained for the prompt {trained!r}, not {prompt!r}. "
            "Use that prompt, or train a detector for yours."
        )
    from halu.serving.guard import Guard

    return Guard(saved, os.fspath(model) if isinstance(model, os.PathLike) else model, processor, trust_remote_code)
