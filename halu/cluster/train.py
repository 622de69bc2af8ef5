"""Training through the model on Ray Train. A worker that restarts goes on from the store's checkpoint."""

import contextlib
import io
import logging
import os
import signal
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from halu.cluster.resources import Cluster, Pool
from halu.cluster.runtime import connect, worker_errors
from halu.detectors.base import Settings
from halu.errors import HaluError
from halu.pipeline.sweep import Sweep
from halu.store.files import Location
from halu.store.records import encode_record, fingerprint, read_record

RETRIES = 3
# Beside its weights a GPU holds activations and the prefixes' share.
WORKING_BYTES = 4 << 30


@dataclass(frozen=True)
class TrainingPlan:
    pool: Pool
    zero: int | None
    """None is one worker without DeepSpeed."""
    offload: bool
    cache_gb: float
    weight_bytes: int

    def __str__(self) -> str:
        workers = f"{self.pool.workers} {'GPU' if self.pool.gpus else 'CPU'} worker{'s' * (self.pool.workers > 1)}"
        return f"{workers} with DeepSpeed ZeRO-{self.zero}" if self.zero else workers


def plan_training(cluster: Cluster, sweep: Sweep, depth: int) -> TrainingPlan:
    """ZeRO-2, unless the layers that are needed do not fit one GPU."""
    resources, setup, gpus = cluster.resources, sweep.setup, min(cluster.gpus_per_worker, 1)
    weights = setup.model_info.weight_bytes(setup.model.dtype, depth)
    room = cluster.gpu_bytes - WORKING_BYTES if gpus else float("inf")
    zero: int | None = (2 if weights <= room else 3) if resources.zero == "auto" else resources.zero
    fewest = int(weights // room) + 1 if zero == 3 and not resources.offload else 1
    wanted = resources.train_workers or max(fewest, sweep.make(sweep.search.grid[0]).batch_size)
    if not find_spec("deepspeed"):
        if zero == 3 or resources.zero != "auto" or (resources.train_workers or 1) > 1:
            raise HaluError("training with ZeRO or several workers needs DeepSpeed, which halu installs on Linux only")
        zero, wanted = None, 1
    pool = cluster.model_pool(weights, wanted, gpus, capped=not resources.train_workers)
    if pool.workers < (needed := resources.train_workers or fewest):
        raise HaluError(
            f"training {sweep.title} needs {needed} workers, and this cluster can have {pool.workers}. "
            "Lower resources.train_workers, or set resources.offload=true if the model does not fit"
        )
    held = 0 if resources.offload else weights / (pool.workers if zero == 3 else 1)
    cache_gb = max(0.0, min(resources.prefix_cache_gb, (room - held) / 2**30))
    return TrainingPlan(pool, zero, resources.offload, cache_gb, weights)


def train_on_ray(sweep: Sweep, settings: Settings, plan: TrainingPlan, final: bool) -> dict[str, Any]:
    """Train, and return the trial's outcome. A `final` fit also stores the sweep's finalist."""
    connect()
    from ray.train import RunConfig, ScalingConfig, WorkerGroupError
    from ray.train.torch import TorchTrainer

    # The optimiser's state is in one part per worker, so it resumes on the same number only.
    folder = sweep.folder.location / "training" / f"{fingerprint(settings)}-{plan.pool.workers}"
    request = {"CPU": plan.pool.cpus, "GPU": plan.pool.gpus}
    if group := os.environ.get("HALU_TRAIN_RESOURCE"):
        request[group] = 1
    scaling = ScalingConfig(num_workers=plan.pool.workers, use_gpu=bool(plan.pool.gpus), resources_per_worker=request)
    job = {"job": (sweep, settings, plan, folder, final)}
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    # An error on any rank makes Ray Train end them all. Its own retries cannot tell which errors are worth one.
    for retries_left in reversed(range(RETRIES + 1)):
        run = RunConfig(name=uuid.uuid4().hex[:8], storage_path=folder.path, storage_filesystem=folder.filesystem)
        try:
            with contextlib.redirect_stdout(io.StringIO()), worker_errors(), _own_interrupts():
                TorchTrainer(_work, train_loop_config=job, scaling_config=scaling, run_config=run).fit()
            break
        except WorkerGroupError as failure:
            for error in failure.worker_failures.values():
                if isinstance(error, HaluError):
                    raise HaluError(str(error)) from None
            if not retries_left:
                raise
    return read_record(folder / "outcome.json") or {}


def outcome_of(detector: Any, progress: Any) -> dict[str, Any]:
    if progress.scores_N is None or progress.scores_N.min() == progress.scores_N.max():
        return {"auroc": None, "state": "collapsed: the scores are not finite, or all the same"}
    state = "complete" if detector.finished(progress) else "stopped early"
    return {"auroc": progress.auroc, "state": state, "history": list(progress.history)}


@contextlib.contextmanager
def _own_interrupts() -> Iterator[None]:
    """Ray Train takes over Ctrl-C for good, and answers it by exiting with the status of success."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


def _work(config: dict[str, Any]) -> None:
    _train(*config["job"])


def _train(sweep: Sweep, settings: Settings, plan: TrainingPlan, folder: Location, final: bool) -> None:
    import torch

    from halu.cluster.zero import load_training_context
    from halu.detectors.through_model import TrainingContext

    torch.set_num_threads(plan.pool.cpus)
    detector = sweep.make(settings)
    job = (sweep.setup, detector.depth)
    detector.training = load_training_context(*job, plan) if plan.zero else TrainingContext.load(*job, plan.cache_gb)
    strategy, file = detector.training.strategy, folder / "checkpoint.pt"
    # One rank reads it, so that all resume from the same one.
    saved = strategy.gather(file.read() if strategy.rank == 0 and file.is_file() else None)[0]
    resume = saved and torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
    for progress in detector.train(sweep.splits.rows("train"), sweep.splits.rows("validation"), resume):
        checkpoint = detector.checkpoint(progress)
        if strategy.rank == 0:
            torch.save(checkpoint, content := io.BytesIO())
            file.write(content.getvalue())
    outcome = outcome_of(detector, progress) | {"resumed_at": resume["progress"]["steps"] if resume else None}
    if final:
        if outcome["auroc"] is None:
            raise HaluError(f"the final fit of {sweep.title} {outcome['state']}")
        sweep.conclude(detector, detector.adopt(progress), strategy.size, save=strategy.rank == 0)
    if strategy.rank == 0:
        (folder / "outcome.json").write(encode_record(outcome))
