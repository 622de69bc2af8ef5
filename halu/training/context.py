"""A training context holds the frozen model, its prefix cache, and the ranks that share the batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halu.inference.engine import Engine
from halu.models.config import ModelConfig, Prompting
from halu.models.loading import load_model
from halu.store.rows import Rows
from halu.training.prefix_cache import PrefixCache

SCORING_ROWS = 8


class DistributedStrategy:
    """A strategy says how ranks train together. This one is a single process, and `ZeroStrategy` uses DeepSpeed."""

    rank, size = 0, 1

    def join(self, learner: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Take the learner and the optimiser that `step` will update."""
        self.optimizer = optimizer

    def step(self, loss: Tensor) -> None:
        """Take one optimiser step on this rank's loss. Gradients are averaged over the ranks."""
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order. All ranks must call it together."""
        return [value]

    def optimizer_state(self) -> dict[str, Any]:
        """Return the optimiser's state for a checkpoint."""
        return self.optimizer.state_dict()

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        """Restore a state that `optimizer_state` returned."""
        self.optimizer.load_state_dict(state)


@dataclass
class TrainingContext:
    """A training context is a loaded model with its prefix cache. Trials that follow each other share one."""

    engine: Engine
    prefix_cache: PrefixCache | None
    """None computes each batch whole and keeps nothing, which suits rows that are seen once."""
    strategy: DistributedStrategy = field(default_factory=DistributedStrategy)

    @staticmethod
    def load(model: ModelConfig, prompting: Prompting, depth: int, cache_gb: float = 8.0) -> "TrainingContext":
        """Load the model's first `depth` decoder layers, and return a single-process context on them."""
        return TrainingContext.on(Engine(load_model(model, depth), prompting), cache_gb)

    @staticmethod
    def on(engine: Engine, cache_gb: float = 8.0, strategy: DistributedStrategy | None = None) -> "TrainingContext":
        """Return a context on a loaded model, with an empty prefix cache that may take `cache_gb` of the device."""
        return TrainingContext(engine, PrefixCache(engine, cache_gb * 2**30), strategy or DistributedStrategy())

    def cached(self, kind: str, rows: Rows, compute: Callable[[Rows], Sequence[Any]]) -> list[Any]:
        """Return each row's value of this kind, from the prefix cache or else from `compute`. See `PrefixCache.get`."""
        if self.prefix_cache is None:
            return list(compute(rows))
        return self.prefix_cache.get(kind, rows, compute, self.strategy.gather)

    def map_rows(self, rows: Rows, function: Callable[[Rows], Tensor], data_shards: int) -> Tensor:
        """Return `function`'s result for every row, in order and without gradients.

        The ranks share the rows as `batches` does for this many `data_shards`, and each gets all the results.
        """
        found: dict[str, Tensor] = {}
        for batch, real in batches(
            rows, data_shards, self.strategy, per_shard=max(1, SCORING_ROWS * self.strategy.size // data_shards)
        ):
            with torch.no_grad():
                found |= dict(zip(batch.ids[:real], function(batch).cpu(), strict=False))
        everyone = {id: value for part in self.strategy.gather(found) for id, value in part.items()}
        return torch.stack([everyone[id] for id in rows.ids])


def batches(
    rows: Rows, data_shards: int, strategy: DistributedStrategy, seed: Any = None, per_shard: int = 1
) -> Iterator[tuple[Rows, int]]:
    """Yield this rank's part of each batch, with the number of its rows that are real.

    Rows are dealt into data shards, which `seed` shuffles, and a batch takes `per_shard` rows from each. A rank owns
    whole shards, so it caches only its own rows, and yet the batches are the same for any number of ranks. A rank with
    nothing in a batch gets a stand-in row, which does not count, so that all ranks make the same collective calls.
    """
    dealt = [np.arange(data_shard, len(rows), data_shards) for data_shard in range(data_shards)]
    if seed is not None:
        shuffler = np.random.default_rng(seed)
        dealt = [shuffler.permutation(data_shard) for data_shard in dealt]
    for start in range(0, len(dealt[0]), per_shard):
        own = [row for shard in dealt[strategy.rank :: strategy.size] for row in shard[start : start + per_shard]]
        yield rows.take(own or [strategy.rank % len(rows)]), len(own)
