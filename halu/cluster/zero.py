"""DeepSpeed under the one training loop.

The learner is a ZeRO-2 engine in float32. Under ZeRO-3 the frozen model is a second engine, in its own type,
since one bf16 engine would cast the learner too, and near a cosine of .99 bf16 moves in steps of .004.
"""

import os
from typing import Any

import torch
import torch.distributed
from torch import Tensor, nn

from halu.cluster.training_plan import TrainingPlan
from halu.detectors.base import DetectorContext
from halu.inference.engine import Engine
from halu.models.loading import load_model
from halu.training.context import DistributedStrategy, TrainingContext

# DeepSpeed clips gradients at 1.0 unless told not to.
COMMON = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "steps_per_print": 1 << 30}


class ZeroStrategy(DistributedStrategy):
    """Trains the learned parts on all ranks of the process group, with DeepSpeed ZeRO-2."""

    def __init__(self) -> None:
        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def join(self, learner: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        zero = {"stage": 2, "reduce_bucket_size": 1 << 24, "allgather_bucket_size": 1 << 24}
        config = COMMON | {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
        self.optimizer = optimizer
        self.engine, *_ = _deepspeed().initialize(model=learner, optimizer=optimizer, config=config)

    def step(self, loss: Tensor) -> None:
        self.engine.backward(loss)
        self.engine.step()

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        torch.distributed.all_gather_object(values, value)
        return values

    def optimizer_state(self) -> dict[str, Any]:
        return {"parts": self.gather(self.optimizer.state_dict())}

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["parts"][self.rank])


def load_training_context(setup: DetectorContext, depth: int, plan: TrainingPlan) -> TrainingContext:
    """Load `depth` layers of the frozen model on this rank, sharded under ZeRO-3.

    Call it on every rank of an initialised process group.
    """
    deepspeed = _deepspeed()
    deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)
    if plan.zero == 2:
        model = load_model(setup.model, depth, f"cuda:{torch.cuda.current_device()}" if plan.pool.gpus else "cpu")
        return TrainingContext.on(Engine(model, setup.prompting), plan.cache_gb, ZeroStrategy())
    from transformers.integrations import HfDeepSpeedConfig

    # Prefill, scoring and training call the layers in different orders, so nothing is fetched ahead or kept.
    sizes = (
        "param_persistence_threshold",
        "max_reuse_distance",
        "max_live_parameters",
        "prefetch_bucket_size",
    )
    zero: dict[str, Any] = {"stage": 3, **{f"stage3_{size}": 0 for size in sizes}}
    if plan.offload:
        zero["offload_param"] = {"device": "cpu"}
    types = {
        "bf16": {"enabled": setup.model.dtype == "bfloat16"},
        "fp16": {"enabled": setup.model.dtype == "float16"},
    }
    config = COMMON | types | {"zero_optimization": zero}
    # While this object lives, transformers shards the weights as it loads them.
    sharded = HfDeepSpeedConfig(config)
    model = load_model(setup.model, depth, device=None)
    engine, *_ = deepspeed.initialize(model=model.module, config=config)
    del sharded
    model.module.eval()
    model.device, model.sharded_by = engine.device, engine
    return TrainingContext.on(Engine(model, setup.prompting), plan.cache_gb, ZeroStrategy())


def _deepspeed() -> Any:
    """Import DeepSpeed. This function holds the one private name of it that halu uses."""
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    # On a CPU it would otherwise spend over a minute compiling an optional faster all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
