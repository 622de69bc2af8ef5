"""Testing finalists on another data set than they learned from."""

from collections.abc import Sequence

import pyarrow as pa

from halu.cluster.resources import Cluster
from halu.cluster.runtime import connect, worker_errors
from halu.detectors.calibrated import CalibratedDetector
from halu.pipeline.sweep import LabelledSplits, Sweep


def score_elsewhere(cluster: Cluster, sweeps: Sequence[Sweep], other: LabelledSplits) -> list[pa.Table]:
    """Each finalist's scores on the other study's test rows."""
    pending = []
    for sweep in (sweep for sweep in sweeps if not sweep.folder.has_transfer(other.basis)):
        weights = sweep.setup.model_info.weight_bytes(sweep.setup.model.dtype)
        pool = cluster.model_pool(weights, 1) if sweep.through_model else cluster.light_pool(1)
        pending.append(connect().remote(num_cpus=pool.cpus, num_gpus=pool.gpus)(_score).remote(sweep, other))
    if pending:
        with worker_errors():
            connect().get(pending)
    return [sweep.folder.transfer(other.basis) for sweep in sweeps]


def _score(sweep: Sweep, other: LabelledSplits) -> None:
    test = other.rows("test")
    scores_N = CalibratedDetector.load(sweep.folder.detector, sweep.kind).detector.score(test)
    sweep.folder.write_transfer(other.basis, pa.table({"id": test.ids, "score": scores_N}))
