"""The training loop learns a small module through a frozen model, in one process or on many ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halu.evaluation.metrics import auroc
from halu.store.rows import Rows
from halu.training.context import TrainingContext, batches


class Trainable(ABC):
    """A trainable method supplies its learner, its optimiser, its loss and its score. The loop does the rest.

    The learner is the module that holds all that is learned. It stays in float32, whatever the model's type.
    """

    @abstractmethod
    def build(self, training: TrainingContext) -> nn.Module:
        """Return a new learner."""

    @abstractmethod
    def optimizer_for(self, learner: nn.Module) -> torch.optim.Optimizer:
        """Return a new optimiser of the learner's parameters."""

    def begin_epoch(self, training: TrainingContext, learner: Any, train: Rows, epoch: int) -> tuple[Rows, np.ndarray]:
        """Return the rows and labels that this epoch learns from. An override may also set the learner's buffers."""
        return train, train.labels

    @abstractmethod
    def losses(self, training: TrainingContext, learner: Any, rows: Rows, labels_B: Tensor, real: int) -> Tensor:
        """Return each row's loss. Only the first `real` rows count: a rank without any is given a stand-in row."""

    @abstractmethod
    def risks(self, training: TrainingContext, learner: Any, rows: Rows) -> Tensor:
        """Return each row's score. Higher is riskier."""


@dataclass
class Progress:
    """The progress of a training. With the learner and the optimiser, it is all that a checkpoint holds."""

    epoch: int = 0
    steps: int = 0
    auroc: float = -1.0
    """The best validation AUROC so far. `weights` and the validation scores `scores_N` are from the same epoch."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    scores_N: Tensor | None = None
    history: list[dict[str, float]] = field(default_factory=list)
    """The step count, loss, AUROC and range of scores at each validation."""


@dataclass(frozen=True)
class Schedule:
    """A schedule says how long a training runs, in what batches, and after how many epochs it validates."""

    epochs: int
    batch_size: int
    max_steps: int | None
    check_every: int
    seed: int

    def finished(self, progress: Progress) -> bool:
        """Return whether the training has run all its epochs or all its steps."""
        return progress.epoch >= self.epochs or progress.steps >= (self.max_steps or math.inf)


class TrainingLoop:
    """A training loop holds one learner of a method, and trains it or scores with it. Every rank makes its own."""

    def __init__(self, method: Trainable, training: TrainingContext, schedule: Schedule) -> None:
        self.method, self.training, self.schedule = method, training, schedule
        torch.manual_seed(schedule.seed)
        self.learner = method.build(training).to(training.engine.model.device)

    def run(self, train: Rows, validation: Rows, resume: dict[str, Any] | None = None) -> Iterator[Progress]:
        """Train, and yield the progress after each validation. `resume` is a `checkpoint` to continue from."""
        strategy, schedule = self.training.strategy, self.schedule
        if resume:
            self.learner.load_state_dict(resume["learner"])
        strategy.join(self.learner, self.method.optimizer_for(self.learner))
        progress = Progress(**resume["progress"]) if resume else Progress()
        if resume:
            strategy.load_optimizer_state(resume["optimizer"])
        if schedule.finished(progress):
            yield progress
        while not schedule.finished(progress):
            loss = self._run_epoch(train, progress)
            if progress.epoch % schedule.check_every == 0 or schedule.finished(progress):
                self._validate(validation, progress, loss)
                yield progress

    def checkpoint(self, progress: Progress) -> dict[str, Any]:
        """Return what `run` needs to resume from the progress that it just yielded. Call it on every rank."""
        optimizer = self.training.strategy.optimizer_state()
        return {"progress": vars(progress), "learner": self.learner.state_dict(), "optimizer": optimizer}

    def score(self, rows: Rows) -> Tensor:
        """Return the learner's score for each of these new rows. Call it on every rank."""
        # New rows are seen once and may reuse an id, so they bypass the prefix cache.
        uncached = replace(self.training, prefix_cache=None)
        return uncached.map_rows(
            rows, lambda batch: self.method.risks(uncached, self.learner, batch), uncached.strategy.size
        )

    def _run_epoch(self, train: Rows, progress: Progress) -> float:
        """Take one epoch's optimiser steps, count them in `progress`, and return the mean loss over all ranks."""
        training, strategy, size = self.training, self.training.strategy, self.schedule.batch_size
        rows, labels_N = self.method.begin_epoch(training, self.learner, train, progress.epoch)
        label_of = dict(zip(rows.ids, labels_N.tolist(), strict=True))
        total, count = torch.zeros(()), 0
        for at, (batch, real) in enumerate(batches(rows, size, strategy, [self.schedule.seed, progress.epoch])):
            labels_B = torch.tensor([label_of[id] for id in batch.ids], device=training.engine.model.device)
            own = self.method.losses(training, self.learner, batch.blind(), labels_B, real).sum() * bool(real)
            # Gradients are averaged over the ranks, so this scale makes the step that of the whole batch's mean loss.
            strategy.step(own * strategy.size / min(size, len(rows) - at * size))
            total, count, progress.steps = total + own.detach(), count + real, progress.steps + 1
            if progress.steps == self.schedule.max_steps:
                break
        progress.epoch += 1
        totals, counts = zip(*strategy.gather((float(total), count)), strict=True)
        return sum(totals) / sum(counts)

    def _validate(self, validation: Rows, progress: Progress, loss: float) -> None:
        """Score the validation rows and record the result in `progress`, with the weights if they are the best yet."""
        training, learner = self.training, self.learner
        scores_N = training.map_rows(
            validation.blind(), lambda rows: self.method.risks(training, learner, rows), self.schedule.batch_size
        )
        merit = auroc(validation.labels, scores_N.numpy()) if scores_N.isfinite().all() else -1.0
        spread = {"score_low": float(scores_N.min()), "score_high": float(scores_N.max())}
        progress.history.append({"steps": progress.steps, "loss": loss, "auroc": merit, **spread})
        if merit > progress.auroc:
            progress.auroc, progress.scores_N = merit, scores_N
            progress.weights = {name: value.cpu().clone() for name, value in learner.state_dict().items()}
