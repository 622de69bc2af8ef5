"""What the command line does, for Python. These are `halu.run`, `halu.results` and so on."""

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
    """Run a preset, a YAML file or a dictionary, and return its results. A setting's key may be dotted."""
    from halu.config.experiment import load_experiment
    from halu.pipeline.run import run_experiment

    loaded = load_experiment(experiment, list(settings.items()))
    run_experiment(loaded, Store.open(store, write=True), verbose=verbose)
    return results(loaded.name, store)


def results(name: str, store: Path | None = None, trials: bool = False, grid: bool = False) -> "pd.DataFrame":
    """The finalists, or every trial, or the paper's layer-by-tap grid."""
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
    """Write a run's winner, or the finalist that the other arguments name, to the folder `out`."""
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
    """An exported detector, from a folder or S3.

    `model` is the transformers model that you have loaded, or the name or folder where it now lies. It, and
    `processor` and `prompt` if given, must be those of the training. `code` is `FILE.py:CLASS` for a detector
    of your own.
    """
    from halu.detectors.calibrated import CalibratedDetector
    from halu.detectors.registry import find

    saved = CalibratedDetector.load(locate(detector), find(code) if code else None)
    if prompt not in (None, trained := saved.detector.setup.prompting.prompt):
        raise HaluError(f"the detector was trained for the prompt {trained!r}, not {prompt!r}")
    from halu.serving.guard import Guard

    return Guard(saved, os.fspath(model) if isinstance(model, os.PathLike) else model, processor, trust_remote_code)
