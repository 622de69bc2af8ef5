"""The sweep stage: each detector's trials on the validation rows, and the fit of its finalist."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from halu.cluster.resources import Cluster
from halu.cluster.train import train_on_ray
from halu.cluster.training_plan import plan_training
from halu.cluster.tunable import Search
from halu.cluster.tune import fit_finalists, run_trials, send_by_value
from halu.config.experiment import Experiment
from halu.detectors.base import Collapsed, Detector, DetectorContext, Settings
from halu.detectors.registry import code_digest, is_built_in
from halu.errors import HaluError
from halu.evaluation.metrics import auroc
from halu.pipeline.detector_plans import DetectorPlan
from halu.pipeline.finalise import finalise
from halu.pipeline.labelled_splits import LabelledSplits
from halu.progress import say
from halu.store.records import fingerprint
from halu.store.rows import Rows
from halu.store.store import Store, fingerprinted_name
from halu.store.sweeps import SweepFolder


@dataclass
class Sweep:
    """One detector's search on one set of labelled rows. It is sent to the workers, as a `Tunable`."""

    kind: type[Detector]
    setup: DetectorContext
    search: Search
    splits: LabelledSplits
    folder: SweepFolder
    depth: int = 0
    """The most decoder layers that a trial runs. It is 0 for a detector that only reads stored columns."""

    @staticmethod
    def of(store: Store, plan: DetectorPlan, splits: LabelledSplits) -> "Sweep":
        """Return a plan's sweep, in a folder that is named by everything that decides its trials."""
        recipe = {
            "rows": splits.upstream_digest,
            "features": splits.columns.artifacts_holding(plan.needs),
            "version": [plan.kind.version(), code_digest(plan.kind)],
            "layers": plan.setup.layers,
            "seed": plan.setup.seed,
        }
        name = f"{plan.kind.name}-{plan.setup.when}"
        own = fingerprinted_name(name, recipe | {"search": asdict(plan.search)})
        folder = SweepFolder(store.sweeps / own, store.sweeps / fingerprinted_name(f"{name}-cache", recipe))
        return Sweep(plan.kind, plan.setup, plan.search, splits, folder, plan.depth)

    @property
    def title(self) -> str:
        """What messages call the detector, with its side of generation if it has two."""
        return self.kind.name if len(self.kind.sides) == 1 else f"{self.kind.name} ({self.setup.when})"

    @property
    def has_choices(self) -> bool:
        """Whether there is more than one setting to try."""
        return self.search.size > 1

    def rows(self, side: str) -> Rows:
        return self.splits.rows(side)

    def make(self, settings: Settings) -> Any:
        """Return an unfitted detector with these settings."""
        return self.kind(self.setup, **settings)

    def best_settings(self) -> Settings:
        """Return the settings of the best trial inside the user's space, with the final fit's changes."""
        if not self.has_choices:
            return self.search.grid[0] | self.search.final
        inside = [trial for trial in self.folder.trials() if self.search.admits(trial["settings"])]
        if not (trials := [trial for trial in inside if trial["auroc"] is not None]):
            raise HaluError(f"Every fit of {self.title} collapsed. Check that the states vary between examples.")
        best = max(trials, key=lambda trial: (trial["auroc"], fingerprint(trial["settings"])))
        return best["settings"] | self.search.final

    def run_trial(self, settings: Settings) -> dict[str, Any]:
        """Fit a detector that reads stored columns, and return its validation `auroc` and the trial's `state`."""
        detector, validation = self.make(settings), self.rows("validation")
        try:
            scores_N = detector.fit(self.rows("train"), validation)
            if not np.isfinite(scores_N).all() or np.ptp(scores_N) == 0:
                raise Collapsed("every row got the same score")
        except Collapsed as error:
            return {"auroc": None, "state": f"collapsed: {error}"}
        if self.kind.has_grid_table:
            test = self.rows("test")
            self.folder.write_grid_scores(settings, pa.table({"id": test.ids, "score": detector.score(test)}))
        return {"auroc": auroc(validation.labels, scores_N), "state": "complete"}

    def fit_finalist(self) -> None:
        """Fit the best settings of a detector that reads stored columns, and store it as the finalist."""
        detector = self.make(self.best_settings())
        self.finalise(detector, detector.fit(self.rows("train"), self.rows("validation")))

    def finalise(self, detector: Detector, validation_N: np.ndarray, workers: int = 1, save: bool = True) -> None:
        """Calibrate and test a fitted detector. Of several `workers` that share the scoring, one is to `save` it."""
        finalise(detector, validation_N, self.splits, self.folder if save else None, workers)


def run_sweeps(cluster: Cluster, sweeps: Sequence[Sweep], experiment: Experiment) -> Iterator[None]:
    """Give every sweep a finalist. Yield when the quick detectors are done, and after each that trains on the model."""
    todo = [sweep for sweep in sweeps if sweep.folder.finalist() is None]

    def search(sweep: Sweep) -> None:
        if sweep.has_choices:
            training = plan_training(cluster, sweep, sweep.depth) if sweep.depth else None
            callbacks = experiment.tracking.callbacks(experiment.name, sweep.folder.location.name)
            run_trials(cluster, sweep, training, callbacks)

    for sweep in (sweep for sweep in todo if not is_built_in(sweep.kind)):
        send_by_value(sweep.kind)
    if quick := [sweep for sweep in todo if not sweep.depth]:
        for sweep in quick:
            search(sweep)
        fit_finalists(cluster, quick)
    yield
    for sweep in (sweep for sweep in todo if sweep.depth):
        search(sweep)
        settings = sweep.best_settings()
        training = plan_training(cluster, sweep, sweep.make(settings).depth)
        say(f"The final fit of {sweep.title} runs on Ray Train, on {training}.")
        train_on_ray(sweep, settings, training, final=True)
        yield
