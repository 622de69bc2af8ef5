"""The one function that sets a detector's threshold. The report and `halu export` both call it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halu.evaluation.promises import Promise, one_of_each_group


def choose_threshold(scores: pa.Table, promise: Promise | None = None) -> float:
    """Return the risk above which an output is flagged, from a finalist's scores. It reads no test row.

    Without a promise, the threshold is the mean risk of the rows that the calibrator was fitted on, which is their
    hallucination rate. For a calibrated risk, that maximises the share caught less the share of false alarms, whether
    hallucinations are rare or common.
    """
    if promise is None:
        risks_N = scores.filter(pc.field("split").isin(["validation", "calibration"]))["risk"].to_numpy()
        # Rounding can put the mean of equal risks below all of them.
        return float(np.clip(risks_N.mean(), risks_N.min(), risks_N.max()))
    rows = scores.filter(pc.field("split") == "calibration")
    rows = rows.take(pa.array(one_of_each_group(rows["id"].to_pylist(), rows["group"].to_pylist()), pa.int64()))
    return promise.threshold(rows["risk"].to_numpy(), rows["label"].to_numpy())
