"""Choosing the workers and the ZeRO stage for training through the model."""

from dataclasses import dataclass
from importlib.util import find_spec

from halu.cluster.resources import Cluster, Pool
from halu.cluster.tunable import Tunable
from halu.errors import HaluError

# Beside its weights a GPU holds activations and part of the prefix cache.
WORKING_BYTES = 4 << 30


@dataclass(frozen=True)
class TrainingPlan:
    """How one training is spread over workers."""

    pool: Pool
    zero: int | None
    """The ZeRO stage. None means one worker without DeepSpeed."""
    offload: bool
    cache_gb: float
    weight_bytes: int

    def __str__(self) -> str:
        workers = f"{self.pool.workers} {'GPU' if self.pool.gpus else 'CPU'} worker{'s' * (self.pool.workers > 1)}"
        return f"{workers} with DeepSpeed ZeRO-{self.zero}" if self.zero else workers


def plan_training(cluster: Cluster, sweep: Tunable, depth: int) -> TrainingPlan:
    """Plan the training of a detector that runs `depth` layers: ZeRO-2, or ZeRO-3 if they do not fit one GPU."""
    resources, setup, gpus = cluster.resources, sweep.setup, min(cluster.gpus_per_worker, 1)
    weights = setup.model_info.weight_bytes(setup.model.dtype, depth)
    room = cluster.gpu_bytes - WORKING_BYTES if gpus else float("inf")
    zero: int | None = (2 if weights <= room else 3) if resources.zero == "auto" else resources.zero
    fewest = int(weights // room) + 1 if zero == 3 and not resources.offload else 1
    wanted = resources.train_workers or max(fewest, sweep.make(sweep.search.grid[0]).batch_size)
    if not find_spec("deepspeed"):
        if zero == 3 or resources.zero != "auto" or (resources.train_workers or 1) > 1:
            raise HaluError("Training with ZeRO or several workers needs DeepSpeed, which halu installs on Linux only.")
        zero, wanted = None, 1
    pool = cluster.model_pool(weights, wanted, gpus, capped=not resources.train_workers)
    if pool.workers < (needed := resources.train_workers or fewest):
        raise HaluError(
            f"Training {sweep.title} needs {needed} workers, and this cluster can have {pool.workers}. "
            "Lower resources.train_workers, or set resources.offload=true if the model does not fit."
        )
    held = 0 if resources.offload else weights / (pool.workers if zero == 3 else 1)
    cache_gb = max(0.0, min(resources.prefix_cache_gb, (room - held) / 2**30))
    return TrainingPlan(pool, zero, resources.offload, cache_gb, weights)
