"""`ThroughModel` is the base of the detectors that learn through the frozen model, such as SSP and TSV."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from halu.detectors.base import Collapsed, UsesKvCache
from halu.store.rows import Rows
from halu.training.context import TrainingContext
from halu.training.loop import Progress, Schedule, Trainable, TrainingLoop


@dataclass
class ThroughModel(UsesKvCache, Trainable):
    """A detector of this kind is fitted by the `TrainingLoop`. A subclass gives `depth` and the `Trainable` methods."""

    epochs: int = 10
    batch_size: int = 4
    max_steps: int | None = None
    check_every: int = 2
    """The number of epochs between validations. The weights of the best validation are kept."""

    def __post_init__(self) -> None:
        self.training: TrainingContext | None = None
        """The loaded model to run on. If the caller sets none, the model is loaded on first use."""
        self._loop: TrainingLoop | None = None

    @property
    @abstractmethod
    def depth(self) -> int:
        """The number of decoder layers that the detector runs."""

    def fit(self, train: Rows, validation: Rows) -> np.ndarray:
        *_, progress = self.train(train, validation)
        return self.adopt(progress)

    def train(self, train: Rows, validation: Rows, resume: dict[str, Any] | None = None) -> Iterator[Progress]:
        """Train a new learner, or continue from the checkpoint `resume`. Yield the progress after each validation."""
        self._loop = self._new_loop()
        yield from self._loop.run(train, validation, resume)

    def checkpoint(self, progress: Progress) -> dict[str, Any]:
        """Return what `train` needs to resume from the progress that it just yielded."""
        assert self._loop is not None
        return self._loop.checkpoint(progress)

    def finished(self, progress: Progress) -> bool:
        """Return whether the training has run all its epochs or all its steps."""
        return self._schedule.finished(progress)

    def adopt(self, progress: Progress) -> np.ndarray:
        """Keep the best epoch's weights as the detector's own, and return that epoch's validation scores."""
        if progress.scores_N is None:
            raise Collapsed("The scores are not finite. Try a lower learning_rate.")
        self.weights = {name: value.numpy() for name, value in progress.weights.items()}
        self._loop = None
        return progress.scores_N.double().numpy()

    def score(self, rows: Rows) -> np.ndarray:
        if self._loop is None or self._loop.training is not self.training:
            self._loop = self._new_loop()
            self._loop.learner.load_state_dict({name: torch.tensor(value) for name, value in self.weights.items()})
        return self._loop.score(rows).double().numpy()

    @property
    def _schedule(self) -> Schedule:
        return Schedule(self.epochs, self.batch_size, self.max_steps, self.check_every, self.setup.seed)

    def _new_loop(self) -> TrainingLoop:
        """Return a loop with an untrained learner, and load the model if none is loaded."""
        self.training = self.training or TrainingContext.load(self.setup.model, self.setup.prompting, self.depth)
        return TrainingLoop(self, self.training, self._schedule)
