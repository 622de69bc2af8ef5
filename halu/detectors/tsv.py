"""TSV (Park et al., 2025) learns one vector that steers the states until the two classes lie apart.

Nothing up to the steered layer depends on what is learned. Its states are computed once per example, and a step runs
only the layers above.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit
from torch import Tensor, nn
from torch.nn import functional

from halu.detectors.base import DetectorContext, Settings, Space
from halu.detectors.through_model import ThroughModel
from halu.errors import HaluError
from halu.inference.blank import empty_prefix, or_line_break
from halu.inference.continuation import embed, extend
from halu.inference.prefill import Prefix, prefill
from halu.inference.steering import finish_from
from halu.store.rows import Rows
from halu.training.context import TrainingContext
from halu.training.prefix_cache import REQUEST_COLUMNS, requests_of


def sinkhorn(logits_N: np.ndarray, share: float, epsilon: float) -> np.ndarray:
    """Return each row's mass in class 1, under the entropic transport plan that gives that class this share.

    With two classes, Sinkhorn's iteration converges to one shift of the sharpened logits, so this solves for the shift.
    """
    sharp_N = logits_N.astype(float) / epsilon
    reach = np.abs(sharp_N).max() + 40
    return expit(sharp_N + brentq(lambda shift: expit(sharp_N + shift).mean() - share, -reach, reach))


class Steering(nn.Module):
    """TSV learns the steering vector and each class's prototype.

    The pool's rows that joined the training, and their pseudo-labels, are buffers too, so that a checkpoint holds them.
    """

    prototypes_2D: Tensor
    joined_J: Tensor
    guesses_J: Tensor

    def __init__(self, hidden: int, joining: int) -> None:
        super().__init__()
        self.vector_D = nn.Parameter(torch.zeros(hidden))
        self.register_buffer("prototypes_2D", torch.zeros(2, hidden))
        self.register_buffer("joined_J", torch.full((joining,), -1))
        self.register_buffer("guesses_J", torch.zeros(joining))

    def update_prototypes(self, units_ND: Tensor, labels_N: Tensor, decay: float) -> None:
        """Move each prototype towards its class's mean. One whose class is absent stays."""
        shares_2N = torch.stack([1 - labels_N, labels_N]).to(units_ND)
        means_2D = (shares_2N @ units_ND / shares_2N.sum(1, keepdim=True).clamp(min=1)).to(self.prototypes_2D)
        moved_2D = functional.normalize(decay * self.prototypes_2D + (1 - decay) * means_2D)
        self.prototypes_2D.copy_(moved_2D.where(means_2D.any(1, keepdim=True), self.prototypes_2D))


@dataclass
class Tsv(ThroughModel):
    """The score is how much nearer the steered final state lies to the hallucinated prototype than to the other."""

    epochs: int = 40
    """The first half of the epochs train on the exemplars alone."""
    batch_size: int = 8
    check_every: int = 5
    layer: int | None = None
    """The vector is added to this layer's output."""
    strength: float = 5.0
    kappa: float = 10.0
    """The prototypes' concentration."""
    decay: float = 0.99
    """The decay of the prototypes' moving average."""
    exemplars: int | None = 32
    """How many training rows show their labels; None for all. The others are the unlabelled pool."""
    joining: int = 128
    """How many rows of the pool join them halfway, with the labels that Sinkhorn gives."""
    epsilon: float = 0.05
    learning_rate: float = 5e-3

    name = "tsv"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.layer = max(1, self.depth // 4) if self.layer is None else self.layer
        if not 1 <= self.layer < self.depth:
            raise HaluError(
                f"The layer {self.layer} is out of range: tsv steers 1 to {self.depth - 1}. Choose one of those."
            )
        if not (0 <= self.decay <= 1 and self.epsilon > 0 and self.joining >= 0):
            raise HaluError("Set tsv's decay between 0 and 1, its epsilon above 0, and its joining to 0 or more.")

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        return [{}, {"exemplars": None}]

    @classmethod
    def narrow(cls, setup: DetectorContext, space: Space) -> Space:
        if not isinstance(layers := space.get("layer"), list):
            return space
        return space | {"layer": [layer for layer in layers if layer != setup.model_info.n_layers]}

    @property
    def depth(self) -> int:
        return self.setup.model_info.n_layers

    def needs(self) -> list[str]:
        return list(REQUEST_COLUMNS)

    def build(self, training: TrainingContext) -> Steering:
        return Steering(self.setup.model_info.hidden, self.joining)

    def optimizer_for(self, learner: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(learner.parameters(), lr=self.learning_rate)

    def begin_epoch(
        self, training: TrainingContext, learner: Steering, train: Rows, epoch: int
    ) -> tuple[Rows, np.ndarray]:
        # Rows are labelled in their order, and past the count only until both classes have been seen.
        count = max(self.exemplars or len(train), int(np.argmax(train.labels != train.labels[0])) + 1)
        known, pool = replace(train, ids=train.ids[:count]), replace(train, ids=train.ids[count:]).blind()
        if epoch == 0:
            units_ND = training.map_rows(
                known, lambda rows: self._unit_states(training, learner, rows), self.batch_size
            )
            learner.update_prototypes(units_ND, torch.tensor(known.labels), decay=0)
        if epoch == (self.epochs + 1) // 2 and len(pool) and self.joining:
            self._label_pool(training, learner, pool, known.labels.mean())
        joined = [row for row in learner.joined_J.tolist() if row >= 0]
        guesses_J = learner.guesses_J[: len(joined)].cpu().numpy()
        return known + pool.take(joined), np.concatenate([known.labels, guesses_J])

    def losses(self, training: TrainingContext, learner: Steering, rows: Rows, labels_B: Tensor, real: int) -> Tensor:
        units_BD, labels_B = self._unit_states(training, learner, rows), labels_B.float()
        logits_B = self._logits(learner, units_BD)
        # Every rank updates from the whole batch, so all hold the same prototypes.
        parts = training.strategy.gather((units_BD[:real].detach().cpu(), labels_B[:real].cpu()))
        units, labels = zip(*parts, strict=True)
        learner.update_prototypes(torch.cat(units), torch.cat(labels), self.decay)
        return functional.binary_cross_entropy_with_logits(logits_B, labels_B, reduction="none")

    def risks(self, training: TrainingContext, learner: Steering, rows: Rows) -> Tensor:
        return self._logits(learner, self._unit_states(training, learner, rows))

    def _logits(self, learner: Steering, units_BD: Tensor) -> Tensor:
        """Return the log odds of the hallucinated class. The paper's score is the other class's probability."""
        return self.kappa * units_BD @ (learner.prototypes_2D[1] - learner.prototypes_2D[0])

    def _label_pool(self, training: TrainingContext, learner: Steering, pool: Rows, share: float) -> None:
        """Pseudo-label the unlabelled pool with Sinkhorn, and record its most confident rows in the learner."""
        logits_N = training.map_rows(pool, lambda rows: self.risks(training, learner, rows), self.batch_size).numpy()
        if not np.isfinite(logits_N).all():
            return
        # The most confident rows of each class join, in the exemplars' proportion.
        order, count = np.argsort(logits_N, kind="stable"), min(self.joining, len(pool))
        risky = round(count * share)
        chosen = np.concatenate([order[: count - risky], order[len(pool) - risky :]])
        learner.joined_J[:count] = torch.tensor(chosen)
        learner.guesses_J[:count] = torch.tensor(sinkhorn(logits_N, share, self.epsilon)[chosen])

    def _unit_states(self, training: TrainingContext, learner: Steering, rows: Rows) -> Tensor:
        """Return the steered final state of each row's last token, at unit length."""
        model, (prefixes, states) = training.engine.model, self._cached_inputs(training, rows)
        shift_D = self.strength * learner.vector_D
        steered = [(states_QD.to(model.device) + shift_D).to(model.dtype) for states_QD in states]
        return functional.normalize(finish_from(model, prefixes, steered, self.layer or 0).float())

    def _cached_inputs(self, training: TrainingContext, rows: Rows) -> tuple[list[Prefix], list[Tensor]]:
        """Return the prefix before each row's steered tokens, and those tokens' states at the steered layer.

        A language model has all its tokens steered. After an image only the output's are, so that the prompt's KV cache
        can be kept.
        """
        engine, model, layer = training.engine, training.engine.model, self.layer or 0

        def prompts(rows: Rows) -> list[Prefix]:
            encoded = [engine.encode(request) for request in requests_of(rows)]
            return [replace(prefix, logits_V=None) for prefix in prefill(model, encoded)]

        sees = model.family.sees_images
        prefixes = training.cached("prompt", rows, prompts) if sees else [empty_prefix(model)] * len(rows)

        @torch.no_grad()
        def below(rows: Rows) -> list[Tensor]:
            ids = [
                ([] if sees else engine.encode(request).ids.tolist()) + or_line_break(model, request.token_ids)
                for request in requests_of(rows)
            ]
            # A sharded model cannot be stopped partway.
            depth = None if model.sharded_by else layer
            states_BQD = extend(model, prefixes, embed(model, ids), [layer], depth).states_BQD[layer]
            return [states_QD[: len(own)] for states_QD, own in zip(states_BQD, ids, strict=True)]

        return prefixes, training.cached(f"below_{layer}", rows, below)
