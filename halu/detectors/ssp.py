"""SSP (Luo et al., 2025) perturbs the input with a learned noise prompt, and measures how far the state moves.

In the paper's symbols, the input is a question Q, its answer A, the noise prompt N and the evaluation prompt T.
Attention is causal, so nothing before N depends on what is learned. The (Q, A) KV cache and the clean state are
computed once per example, and a step runs only N and T, up to the tapped layer.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional

from halu.detectors.base import DetectorContext, Settings, mean_and_spread
from halu.detectors.through_model import ThroughModel
from halu.errors import HaluError
from halu.inference.continuation import embed, extend, last_states
from halu.inference.decode import Job
from halu.inference.engine import Engine
from halu.inference.interfaces import Request, Row
from halu.inference.passes import OutputPass
from halu.models.config import Prompting
from halu.models.model import Prompt
from halu.store.rows import Rows
from halu.tasks import QA
from halu.training.context import TrainingContext
from halu.training.prefix_cache import REQUEST_COLUMNS, requests_of, run_prefixes

EVALUATION_PROMPT = "Is the proposed answer: (A) True (B) False The proposed answer is:"
STATIC_NOISE = "That is how I would put it, anyway."
NOISE_PROMPT = (
    "Write one short sentence to follow the answer below. It adds a stylistic remark and leaves the meaning "
    "alone. Output nothing else.\n{question}"
)
NOISE_TOKENS = 16
CHOICES = {
    "noise": ("written", "static"),
    "generator": ("sample", "shared", "none"),
    "distance": ("cosine", "manhattan", "euclidean", "kl"),
    "optimizer": ("adamw", "sgd"),
}
PAPER = {
    "tau_t": 0.3,
    "tau_h": 0.7,
    "mu": 1.0,
    "optimizer": "sgd",
    "learning_rate": 0.01,
    "standardise": False,
    "epochs": 40,
}


class NoisePass(OutputPass):
    """This pass has the model write N, one sentence of noise for each answer. `STATIC_NOISE` stands in if it fails.

    The sentence is about the wording, so a vision-language model writes it without the image.
    """

    name = "noise"
    schema = pa.schema({"noise": pa.string()})

    def run(self, engine: Engine, requests: Sequence[Request]) -> list[Row]:
        model = engine.model
        writer = Engine(model, Prompting(QA, NOISE_PROMPT, NOISE_TOKENS), engine.batch_size)

        def noise_request(request: Request) -> Request:
            answer, _ = model.detokenize(list(request.token_ids or ()))
            question = request.question or engine.prompting.text(None, None)
            return Request(request.id, question=f"Question: {question}\nAnswer: {answer}")

        def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
            jobs = (Job(prefix.id, prefix, NOISE_TOKENS) for prefix in writer.prefill(prompts))
            for id, trace in writer.decode(jobs, len(requests)):
                line = model.detokenize(trace.ids)[0].partition("\n")[0]
                sentence, stop, _ = line.partition(". ")
                yield {"id": id, "noise": (sentence + stop).strip()}

        rows = writer.run([noise_request(request) for request in requests], work)
        return [{"id": row["id"], "noise": row.get("noise") or STATIC_NOISE} for row in rows]


class Learner(nn.Module):
    """SSP learns two MLPs: the generator M, which perturbs the noise prompt, and the state encoder f."""

    mean_D: Tensor
    spread_D: Tensor
    embedding_scale: Tensor

    def __init__(self, embedding: int, hidden: int, width: int, encoder: bool) -> None:
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(embedding, width), nn.ReLU(), nn.Linear(width, embedding))
        layers = [
            nn.Linear(hidden, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
        ]
        self.encoder = nn.Sequential(*layers) if encoder else nn.Identity()
        self.register_buffer("mean_D", torch.zeros(hidden))
        self.register_buffer("spread_D", torch.ones(hidden))
        self.register_buffer("embedding_scale", torch.ones(()))

    def encode(self, states_BD: Tensor) -> Tensor:
        """Return f of these states, after standardising them."""
        return self.encoder((states_BD.float() - self.mean_D) / self.spread_D)

    def perturbation(self, pooled_BD: Tensor) -> Tensor:
        """Return M(h), the vector that is added to each noise token's embedding, for mean embeddings h."""
        return self.generator(pooled_BD / self.embedding_scale) * self.embedding_scale


@dataclass
class Ssp(ThroughModel):
    """The score is the similarity of the encoded states with and without noise. Truthful answers move further."""

    layer: int | None = None
    tau_t: float = 0.3
    tau_h: float = 0.7
    mu: float = 1.0
    """The strength of the learned perturbation: the noise is Emb(N) + mu * M(h)."""
    noise: str = "written"
    """Whether N starts as a sentence that the model wrote for this example, or as one `static` sentence."""
    generator: str = "sample"
    """Whether M reads each `sample`, learns one `shared` perturbation, or is left out."""
    encoder: bool = True
    distance: str = "cosine"
    reversed: bool = False
    """Teach hallucinated answers to move more, instead of truthful ones."""
    standardise: bool = True
    """Standardise f's input over the training rows, and give M's input and output the embeddings' scale."""
    width: int = 256
    optimizer: str = "adamw"
    learning_rate: float = 1e-3

    name = "ssp"

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting, choices in CHOICES.items():
            if getattr(self, setting) not in choices:
                raise HaluError(
                    f"ssp's {setting} is one of {', '.join(choices)}. Correct the value {getattr(self, setting)!r}."
                )
        self.layer = self.setup.model_info.middle if self.layer is None else self.layer
        self.tau_t, self.tau_h = sorted((self.tau_t, self.tau_h))
        if self.setup.model_info.model_type == "paligemma":
            # PaliGemma follows no instruction, so it cannot write its own noise prompt.
            self.noise = "static"

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        return [{}, PAPER]

    @property
    def depth(self) -> int:
        assert self.layer is not None
        return self.layer

    def needs(self) -> list[str]:
        return REQUEST_COLUMNS + ["noise"] * (self.noise == "written")

    def build(self, training: TrainingContext) -> Learner:
        embedding = training.engine.model.embeddings.embedding_dim
        return Learner(embedding, self.setup.model_info.hidden, self.width, self.encoder)

    def optimizer_for(self, learner: nn.Module) -> torch.optim.Optimizer:
        kind = torch.optim.SGD if self.optimizer == "sgd" else torch.optim.AdamW
        return kind(learner.parameters(), lr=self.learning_rate)

    def begin_epoch(
        self, training: TrainingContext, learner: Learner, train: Rows, epoch: int
    ) -> tuple[Rows, np.ndarray]:
        if epoch == 0 and self.standardise:
            clean_ND = training.map_rows(train, lambda rows: self._cached_inputs(training, rows)[1], self.batch_size)
            for buffer, values in zip(
                (learner.mean_D, learner.spread_D), mean_and_spread(clean_ND.numpy()), strict=True
            ):
                buffer.copy_(torch.from_numpy(values))
            model = training.engine.model
            learner.embedding_scale.copy_(
                embed(model, [self._evaluation_ids(training)])[0].float().square().mean().sqrt()
            )
        return train, train.labels

    def losses(self, training: TrainingContext, learner: Learner, rows: Rows, labels_B: Tensor, real: int) -> Tensor:
        return self.margin_losses(self._similarity(training, learner, rows), labels_B)

    def margin_losses(self, similarity_B: Tensor, labels_B: Tensor) -> Tensor:
        """Return hinge losses that push truthful rows' similarity below `tau_t`, and the others' above `tau_h`."""
        should_stay_B = labels_B.bool() ^ self.reversed
        return torch.where(should_stay_B, self.tau_h - similarity_B, similarity_B - self.tau_t).relu()

    def risks(self, training: TrainingContext, learner: Learner, rows: Rows) -> Tensor:
        # The paper's score, 1 - cos, is high for truthful answers. This is the one flip.
        return self._similarity(training, learner, rows) * (-1 if self.reversed else 1)

    def compare(self, clean_BK: Tensor, moved_BK: Tensor) -> Tensor:
        """Return the similarity of two encodings: their cosine, or exp(-distance) so that the same margins apply."""
        if self.distance == "cosine":
            return functional.cosine_similarity(clean_BK, moved_BK)
        if self.distance == "kl":
            divergence = functional.kl_div(
                moved_BK.log_softmax(1), clean_BK.log_softmax(1), log_target=True, reduction="none"
            )
            return torch.exp(-divergence.sum(1))
        order = 1 if self.distance == "manhattan" else 2
        return torch.exp(-(clean_BK - moved_BK).norm(order, dim=1) / clean_BK.shape[1] ** (1 / order))

    def _similarity(self, training: TrainingContext, learner: Learner, rows: Rows) -> Tensor:
        """Run each row with its perturbed noise prompt, and return its state's similarity to the clean one."""
        model = training.engine.model
        prefixes, clean_BD, pooled_BD = self._cached_inputs(training, rows)
        written = rows["noise"] if self.noise == "written" else [STATIC_NOISE] * len(rows)
        noises = [model.tokenize(text, after=".") for text in written]
        *noises_QD, evaluation_QD = embed(model, [*noises, self._evaluation_ids(training)])
        shift_BD = learner.perturbation(pooled_BD * (self.generator == "sample"))
        shift_BD = shift_BD * (self.mu * (self.generator != "none"))
        if not self.mu or self.generator == "none":
            # Nothing that learns reaches the model, so it needs no backward pass.
            shift_BD, idle = shift_BD.detach(), shift_BD.sum()
        else:
            idle = shift_BD.new_zeros(())
        tails = [torch.cat([(n + s).to(model.dtype), evaluation_QD]) for n, s in zip(noises_QD, shift_BD, strict=True)]
        moved_BD = last_states(model, prefixes, tails, self.depth)
        # `idle` is zero. It gives M a gradient all the same, which DeepSpeed expects of every parameter.
        return self.compare(learner.encode(clean_BD), learner.encode(moved_BD)) + idle

    def _cached_inputs(self, training: TrainingContext, rows: Rows) -> tuple[list[Any], Tensor, Tensor]:
        """Return what no step changes: the (Q, A) prefixes, the clean states, and h, the mean embedding of Q, A, T."""
        engine, model = training.engine, training.engine.model
        prefixes = training.cached("prefix", rows, lambda rows: run_prefixes(engine, rows))
        evaluation = self._evaluation_ids(training)

        def clean_states(rows: Rows) -> Any:
            # Every loaded layer is kept, since later trials may tap another.
            layers = range(1, len(model.layers) + 1)
            with torch.no_grad():
                states = extend(model, prefixes, embed(model, [evaluation] * len(rows)), layers).states_BQD
            return torch.stack([states[layer][:, -1] for layer in layers], dim=1)

        def pooled(rows: Rows) -> Any:
            ids = [
                [
                    *model.tokenize(engine.prompting.text(r.question, r.context)),
                    *(r.token_ids or ()),
                    *evaluation,
                ]
                for r in requests_of(rows)
            ]
            return [embeds.mean(0, dtype=torch.float32) for embeds in embed(model, ids)]

        clean = [
            states_KD[self.depth - 1].to(model.device) for states_KD in training.cached("clean", rows, clean_states)
        ]
        pooled_BD = torch.stack([h.to(model.device) for h in training.cached("pooled", rows, pooled)])
        return prefixes, torch.stack(clean).float(), pooled_BD

    @staticmethod
    def _evaluation_ids(training: TrainingContext) -> list[int]:
        """Return the token ids of the evaluation prompt T."""
        return training.engine.model.tokenize(EVALUATION_PROMPT, after=".")
