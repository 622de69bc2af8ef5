"""One detector's sweep as it lies in the store: its trials, and its finalist."""

import functools
import time
import uuid
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from halu.config.spaces import Search, deepest
from halu.detectors.base import Collapsed, Detector, DetectorContext, Settings
from halu.detectors.calibrated import CalibratedDetector
from halu.detectors.registry import code_digest
from halu.errors import HaluError
from halu.evaluation.calibration import Calibrator
from halu.evaluation.metrics import auroc
from halu.evaluation.splits import Split
from halu.evaluation.thresholds import choose_threshold
from halu.store.records import fingerprint
from halu.store.rows import Rows, StoredColumns
from halu.store.store import Store, named
from halu.store.sweeps import SweepFolder


@dataclass
class LabelledSplits:
    """The labelled rows that a run's detectors share."""

    columns: StoredColumns
    split: Split
    basis: str
    """A digest of the outputs, their labels and the split."""
    labels: str

    def rows(self, side: str) -> Rows:
        """Test and calibration rows never show a detector their labels."""
        return Rows(self.columns, getattr(self.split, side), labelled=side in ("train", "validation"))


@dataclass
class Sweep:
    kind: type[Detector]
    setup: DetectorContext
    search: Search
    splits: LabelledSplits
    folder: SweepFolder

    @staticmethod
    def of(
        store: Store, kind: type[Detector], setup: DetectorContext, search: Search, splits: LabelledSplits
    ) -> "Sweep":
        code = [kind.changed_in, code_digest(kind)]
        facts = {"layers": setup.layers, "seed": setup.seed}
        spec = {"basis": splits.basis, "code": code, "search": asdict(search), **facts}
        return Sweep(kind, setup, search, splits, SweepFolder(store.sweeps / named(f"{kind.name}-{setup.when}", spec)))

    @property
    def title(self) -> str:
        return self.kind.name if len(self.kind.sides) == 1 else f"{self.kind.name} ({self.setup.when})"

    @property
    def through_model(self) -> bool:
        return hasattr(self.kind, "depth")

    @functools.cached_property
    def depth(self) -> int:
        return deepest(self.kind, self.setup, self.search)

    @property
    def has_choices(self) -> bool:
        return len(self.search.grid) + self.search.trials > 1

    def make(self, settings: Settings) -> Any:
        return self.kind(self.setup, **settings)

    def best_settings(self) -> Settings:
        """The best trial on the validation rows."""
        if not self.has_choices:
            return self.search.grid[0] | self.search.final
        if not (trials := [trial for trial in self.folder.trials() if trial["auroc"] is not None]):
            raise HaluError(f"every fit of {self.title} collapsed. Do the states vary between examples?")
        best = max(trials, key=lambda trial: (trial["auroc"], fingerprint(trial["settings"])))
        return best["settings"] | self.search.final

    def run_trial(self, settings: Settings) -> dict[str, Any]:
        """Fit a detector that reads stored columns."""
        detector, validation = self.make(settings), self.splits.rows("validation")
        try:
            scores_N = detector.fit(self.splits.rows("train"), validation)
            if not np.isfinite(scores_N).all() or np.ptp(scores_N) == 0:
                raise Collapsed("every row got the same score")
        except Collapsed as error:
            return {"auroc": None, "state": f"collapsed: {error}"}
        if self.kind.has_grid_table and settings in self.search.grid:
            test = self.splits.rows("test")
            self.folder.write_grid_scores(settings, pa.table({"id": test.ids, "score": detector.score(test)}))
        return {"auroc": auroc(validation.labels, scores_N), "state": "complete"}

    def fit_finalist(self) -> None:
        detector = self.make(self.best_settings())
        self.conclude(detector, detector.fit(self.splits.rows("train"), self.splits.rows("validation")))

    def conclude(self, detector: Detector, validation_N: np.ndarray, workers: int = 1, save: bool = True) -> None:
        """Score the held-out rows, once, and store the calibrated detector with its scores.

        `workers` share the scoring, and one of them is to `save`.
        """
        split, validation = self.splits.split, self.splits.rows("validation")
        held = self.splits.rows("calibration") + self.splits.rows("test")
        start = time.monotonic()
        scores_N = np.asarray(detector.score(held), dtype=float)
        seconds = workers * (time.monotonic() - start) / len(held)
        if scores_N.shape != (len(held),) or not np.isfinite(scores_N).all():
            raise HaluError(f"{self.title} must give one finite score for each row")
        if not save:
            return
        # The calibrator keeps the ranking, so fitting it here leaves the calibration rows free to set thresholds.
        known = validation + Rows(self.splits.columns, split.calibration)
        scores_N = np.concatenate([validation_N, scores_N])
        calibrator = Calibrator.fit(scores_N[: len(known)], known.labels)
        everyone = known + Rows(self.splits.columns, split.test)
        sides = [side for side in ("validation", "calibration", "test") for _ in getattr(split, side)]
        if (train_N := detector.held_out_scores(train := self.splits.rows("train"))) is not None:
            everyone, sides, scores_N = everyone + train, sides + ["train"] * len(train), np.append(scores_N, train_N)
        columns = {"id": everyone.ids, "split": sides, "group": everyone["group"], "label": everyone.labels}
        columns |= {"score": scores_N, "risk": calibrator(scores_N)}
        if (details := detector.details(held)) is not None:
            columns["details"] = [None] * len(validation) + details + [None] * sides.count("train")
        files, scores = uuid.uuid4().hex[:8], pa.table(columns)
        CalibratedDetector(detector, calibrator, choose_threshold(scores), labels=self.splits.labels).save(
            self.folder.location / files
        )
        record = {
            "files": files,
            "settings": detector.settings,
            "needs": detector.needs(),
            "validation_auroc": auroc(validation.labels, np.asarray(validation_N, dtype=float)),
            "seconds_per_row": seconds,
        }
        self.folder.write_finalist(record, scores)
