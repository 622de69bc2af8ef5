"""Testing finalists on another data set than the one that they learned from."""

import functools
from collections.abc import Sequence

import pyarrow as pa

from halu.cluster.data import run_functions
from halu.cluster.resources import Cluster, Pool
from halu.detectors.calibrated import CalibratedDetector
from halu.pipeline.labelled_splits import LabelledSplits
from halu.pipeline.sweep import Sweep


def score_elsewhere(cluster: Cluster, sweeps: Sequence[Sweep], other: LabelledSplits) -> list[pa.Table]:
    """Return each finalist's scores on the other data set's test rows. The scores are stored, and computed once."""

    def pool(sweep: Sweep) -> Pool:
        weights = sweep.setup.model_info.weight_bytes(sweep.setup.model.dtype)
        return cluster.model_pool(weights, 1) if sweep.depth else cluster.light_pool(1)

    todo = [sweep for sweep in sweeps if not sweep.folder.has_transfer(other.upstream_digest)]
    list(run_functions([(functools.partial(_score, sweep, other), pool(sweep)) for sweep in todo]))
    return [sweep.folder.transfer(other.upstream_digest) for sweep in sweeps]


def _score(sweep: Sweep, other: LabelledSplits) -> None:
    """Score the other data set's test rows with the sweep's finalist, and store the scores."""
    test = other.rows("test")
    scores_N = CalibratedDetector.load(sweep.folder.detector, sweep.kind).detector.score(test)
    sweep.folder.write_transfer(other.upstream_digest, pa.table({"id": test.ids, "score": scores_N}))
