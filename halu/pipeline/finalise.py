"""The last stage for a detector: score the held-out rows once, calibrate, and store it as its sweep's finalist."""

import time
import uuid

import numpy as np
import pyarrow as pa

from halu.detectors.base import Detector
from halu.detectors.calibrated import CalibratedDetector
from halu.errors import HaluError
from halu.evaluation.calibration import Calibrator
from halu.evaluation.metrics import auroc
from halu.evaluation.thresholds import choose_threshold
from halu.pipeline.labelled_splits import LabelledSplits
from halu.store.rows import Rows
from halu.store.sweeps import SweepFolder


def finalise(
    detector: Detector, validation_N: np.ndarray, splits: LabelledSplits, folder: SweepFolder | None, workers: int = 1
) -> None:
    """Score the calibration and test rows, and store the calibrated detector with all its scores.

    Args:
        validation_N: The scores that the detector's `fit` returned.
        folder: Where to store it. It is None on the workers that only take part in the scoring.
        workers: How many share the scoring. The detector's cost counts the time of them all.
    """
    held, start = splits.rows("calibration") + splits.rows("test"), time.monotonic()
    held_N = np.asarray(detector.score(held), dtype=float)
    seconds = workers * (time.monotonic() - start) / len(held)
    if held_N.shape != (len(held),) or not np.isfinite(held_N).all():
        raise HaluError(f"The method `score` of the detector {detector.name} must return one finite number a row.")
    if folder is None:
        return
    sides, scores_N = ["validation", "calibration", "test"], np.concatenate([validation_N, held_N])
    if (train_N := detector.held_out_scores(splits.rows("train"))) is not None:
        sides, scores_N = [*sides, "train"], np.append(scores_N, train_N)
    side_N = np.array([side for side in sides for _ in getattr(splits.split, side)])
    rows = Rows(splits.columns, [id for side in sides for id in getattr(splits.split, side)])
    # The calibrator keeps the ranking, so fitting it on the calibration rows leaves them free to set thresholds.
    fitted_N, labels_N = np.isin(side_N, ["validation", "calibration"]), rows.labels
    calibrator = Calibrator.fit(scores_N[fitted_N], labels_N[fitted_N])
    columns = {"id": rows.ids, "split": side_N.tolist(), "group": rows["group"], "label": labels_N}
    columns |= {"score": scores_N, "risk": calibrator(scores_N)}
    if (spans := detector.spans(held)) is not None:
        stored = {id: [span.to_json() for span in own] for id, own in zip(held.ids, spans, strict=True)}
        columns["spans"] = [stored.get(id) for id in rows.ids]
    scores, files = pa.table(columns), uuid.uuid4().hex[:8]
    CalibratedDetector(detector, calibrator, choose_threshold(scores), labels=splits.labels).save(
        folder.location / files
    )
    record = {
        "files": files,
        "settings": detector.settings,
        "needs": detector.needs(),
        "validation_auroc": auroc(labels_N[side_N == "validation"], scores_N[side_N == "validation"]),
        "seconds_per_row": seconds,
    }
    folder.write_finalist(record, scores)
