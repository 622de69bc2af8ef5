"""Detectors that learn through the frozen model, and the one loop that trains them, alone or on many workers."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halu.detectors.base import Collapsed, Detector, DetectorContext
from halu.evaluation.metrics import auroc
from halu.store.rows import Rows
from halu.training.context import TrainingContext, batches


@dataclass
class Progress:
    """Where a training stands. With the learner and the optimiser, it is all that a checkpoint holds."""

    epoch: int = 0
    steps: int = 0
    auroc: float = -1.0
    """The best on the validation rows so far; the next two are of that epoch."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    scores_N: Tensor | None = None
    history: list[dict[str, float]] = field(default_factory=list)


@dataclass
class ThroughModel(Detector):
    """A subclass gives the learner, its loss and its score. Its learned parts stay in float32."""

    epochs: int = 10
    batch_size: int = 4
    max_steps: int | None = None
    check_every: int = 2
    """Epochs between looks at the validation rows. The best look is kept."""

    def __post_init__(self) -> None:
        self.training: TrainingContext | None = None
        self._learner: nn.Module | None = None

    @classmethod
    def unsupported_reason(cls, setup: DetectorContext) -> str | None:
        if setup.model_info.batchable:
            return None
        return f"it needs a decoder of plain self-attention layers, which {setup.model_info.model_type!r} is not"

    @property
    @abstractmethod
    def depth(self) -> int:
        """How many decoder layers it runs."""

    @abstractmethod
    def build(self, training: TrainingContext) -> nn.Module: ...

    @abstractmethod
    def optimizer_for(self, learner: nn.Module) -> torch.optim.Optimizer: ...

    def begin_epoch(self, training: TrainingContext, learner: Any, train: Rows, epoch: int) -> tuple[Rows, np.ndarray]:
        """The rows and labels to learn from. It may set the learner's buffers."""
        return train, train.labels

    @abstractmethod
    def losses(self, training: TrainingContext, learner: Any, rows: Rows, labels_B: Tensor, real: int) -> Tensor: ...

    @abstractmethod
    def risks(self, training: TrainingContext, learner: Any, rows: Rows) -> Tensor: ...

    def fit(self, train: Rows, validation: Rows) -> np.ndarray:
        *_, progress = self.train(train, validation)
        return self.adopt(progress)

    def train(self, train: Rows, validation: Rows, resume: dict[str, Any] | None = None) -> Iterator[Progress]:
        """Yields after each look at the validation rows, which is when `checkpoint` may be called."""
        training, learner = self._training(), self._new_learner()
        strategy, self._learner = training.strategy, learner
        if resume:
            learner.load_state_dict(resume["learner"])
        strategy.join(learner, self.optimizer_for(learner))
        progress = Progress(**resume["progress"]) if resume else Progress()
        if resume:
            strategy.load_optimizer_state(resume["optimizer"])
        if self.finished(progress):
            yield progress
        while not self.finished(progress):
            loss = self._epoch(training, learner, train, progress)
            if progress.epoch % self.check_every and not self.finished(progress):
                continue
            scores_N = training.map(
                validation.blind(), lambda rows: self.risks(training, learner, rows), self.batch_size
            )
            merit = auroc(validation.labels, scores_N.numpy()) if scores_N.isfinite().all() else -1.0
            spread = {"score_low": float(scores_N.min()), "score_high": float(scores_N.max())}
            progress.history.append({"steps": progress.steps, "loss": loss, "auroc": merit, **spread})
            if merit > progress.auroc:
                progress.auroc, progress.scores_N = merit, scores_N
                progress.weights = {name: value.cpu().clone() for name, value in learner.state_dict().items()}
            yield progress

    def checkpoint(self, progress: Progress) -> dict[str, Any]:
        assert self._learner is not None
        optimizer = self._training().strategy.optimizer_state()
        return {"progress": vars(progress), "learner": self._learner.state_dict(), "optimizer": optimizer}

    def adopt(self, progress: Progress) -> np.ndarray:
        """Keep the best epoch's weights, and return its validation scores."""
        if progress.scores_N is None:
            raise Collapsed("the scores are not finite")
        self.weights = {name: value.numpy() for name, value in progress.weights.items()}
        self._learner = None
        return progress.scores_N.double().numpy()

    def score(self, rows: Rows) -> np.ndarray:
        # New rows are seen once and may reuse an id, so they get a shelf of their own.
        training = TrainingContext.on(self._training().engine, math.inf, self._training().strategy)
        if self._learner is None:
            self._learner = self._new_learner()
            self._learner.load_state_dict({name: torch.tensor(value) for name, value in self.weights.items()})
        scores_N = training.map(
            rows, lambda batch: self.risks(training, self._learner, batch), training.strategy.size, keep=False
        )
        return scores_N.double().numpy()

    def _epoch(self, training: TrainingContext, learner: nn.Module, train: Rows, progress: Progress) -> float:
        strategy, total, count = training.strategy, torch.zeros(()), 0
        rows, labels_N = self.begin_epoch(training, learner, train, progress.epoch)
        label_of = dict(zip(rows.ids, labels_N.tolist(), strict=True))
        for at, (batch, real) in enumerate(batches(rows, self.batch_size, strategy, [self.setup.seed, progress.epoch])):
            labels_B = torch.tensor([label_of[id] for id in batch.ids], device=training.engine.model.device)
            own = self.losses(training, learner, batch.blind(), labels_B, real).sum() * bool(real)
            strategy.step(own * strategy.size / min(self.batch_size, len(rows) - at * self.batch_size))
            total, count, progress.steps = total + own.detach(), count + real, progress.steps + 1
            if progress.steps == self.max_steps:
                break
        progress.epoch += 1
        totals, counts = zip(*strategy.gather((float(total), count)), strict=True)
        return sum(totals) / sum(counts)

    def finished(self, progress: Progress) -> bool:
        return progress.epoch >= self.epochs or progress.steps >= (self.max_steps or math.inf)

    def _training(self) -> TrainingContext:
        self.training = self.training or TrainingContext.load(self.setup.model, self.setup.prompting, self.depth)
        return self.training

    def _new_learner(self) -> nn.Module:
        torch.manual_seed(self.setup.seed)
        return self.build(self._training()).to(self._training().engine.model.device)
