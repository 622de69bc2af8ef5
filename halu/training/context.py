"""What a training run holds: the frozen model, its prefix cache, and the workers that share the batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halu.inference.engine import Engine
from halu.models.config import ModelConfig, Prompting
from halu.models.model import load_model
from halu.store.rows import Rows
from halu.training.prefix_cache import PrefixCache

SCORING_ROWS = 8


class DistributedStrategy:
    """The workers that train together: here one process. DeepSpeed's team overrides each method."""

    rank, size = 0, 1

    def join(self, learner: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def step(self, loss: Tensor) -> None:
        """Gradients are averaged over the workers."""
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def optimizer_state(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)


@dataclass
class TrainingContext:
    """A loaded model with what has been computed on it. Trials that follow each other share one."""

    engine: Engine
    prefix_cache: PrefixCache
    strategy: DistributedStrategy = field(default_factory=DistributedStrategy)

    @staticmethod
    def load(model: ModelConfig, prompting: Prompting, depth: int, cache_gb: float = 8.0) -> "TrainingContext":
        return TrainingContext.on(Engine(load_model(model, depth), prompting), cache_gb)

    @staticmethod
    def on(engine: Engine, cache_gb: float = 8.0, strategy: DistributedStrategy | None = None) -> "TrainingContext":
        return TrainingContext(engine, PrefixCache(engine, cache_gb * 2**30), strategy or DistributedStrategy())

    def kept(self, kind: str, rows: Rows, compute: Callable[[Rows], Sequence[Any]]) -> list[Any]:
        return self.prefix_cache.get(kind, rows, compute, lambda missing: any(self.strategy.gather(missing)))

    def map(self, rows: Rows, function: Callable[[Rows], Tensor], data_shards: int, keep: bool = True) -> Tensor:
        """`function` of every row, shared among the workers as `batches` shares them, and gathered on all."""
        found: dict[str, Tensor] = {}
        for batch, real in batches(
            rows, data_shards, self.strategy, stack=max(1, SCORING_ROWS * self.strategy.size // data_shards)
        ):
            with torch.no_grad():
                found |= dict(zip(batch.ids[:real], function(batch).cpu(), strict=False))
            if not keep:
                self.prefix_cache = PrefixCache(self.engine, math.inf)
        everyone = {id: value for part in self.strategy.gather(found) for id, value in part.items()}
        return torch.stack([everyone[id] for id in rows.ids])


def batches(
    rows: Rows, data_shards: int, strategy: DistributedStrategy, seed: Any = None, stack: int = 1
) -> Iterator[tuple[Rows, int]]:
    """This worker's part of each batch, and how many of its rows are real.

    Rows are dealt into lanes, and a batch takes one from each lane. A worker owns whole lanes, so it caches
    only its own rows, and yet the batches are the same for any number of workers. A worker with nothing in a
    batch runs a stand-in row, which does not count, so that none waits for another.
    """
    dealt = [np.arange(data_shard, len(rows), data_shards) for data_shard in range(data_shards)]
    if seed is not None:
        shuffler = np.random.default_rng(seed)
        dealt = [shuffler.permutation(data_shard) for data_shard in dealt]
    for start in range(0, len(dealt[0]), stack):
        own = [row for data_shard in dealt[strategy.rank :: strategy.size] for row in data_shard[start : start + stack]]
        yield rows.take(own or [strategy.rank % len(rows)]), len(own)
