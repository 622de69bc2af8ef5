"""This module loads a natural language inference (NLI) model, and runs an `NliPass` with it."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import transformers

from halu.errors import HaluError
from halu.inference.batching import batch_by_tokens
from halu.inference.engine import Engine
from halu.inference.interfaces import Request, Row
from halu.inference.passes import NliModel, NliPass
from halu.inference.stopwatch import charge_time
from halu.models.config import ModelConfig
from halu.models.loading import read_config
from halu.models.model import Prompt

MAX_TOKENS = 512
TYPICAL_PAIR_TOKENS = 128

Pair = tuple[str, str]
"""A premise and a hypothesis."""


@dataclass(frozen=True)
class Statements:
    """One example's output and samples, as whole replies that include the words that they were begun with."""

    question: str | None
    output: str
    samples: list[str]

    def after_question(self, text: str) -> str:
        """Return a text with the question before it. "Paris" contradicts "Lyon" only as an answer to one question."""
        return " ".join(filter(None, (self.question, text)))


class Nli:
    """A loaded NLI model classifies pairs of texts. `entailment` and `contradiction` are those labels' indices."""

    def __init__(self, nli: NliModel, device: torch.device) -> None:
        config = ModelConfig(*nli)
        labels = {label.lower(): int(at) for at, label in read_config(config).id2label.items()}
        if not {"entailment", "contradiction"} <= set(labels):
            raise HaluError(
                f"{nli.name} is no NLI model, since its labels lack entailment or contradiction. "
                "Set nli_model to a sequence classifier that has both."
            )
        self.entailment, self.contradiction = labels["entailment"], labels["contradiction"]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(nli.name, **config.hub_arguments)
        self.module = transformers.AutoModelForSequenceClassification.from_pretrained(
            nli.name, dtype="float32", **config.hub_arguments
        ).to(device)
        self.batch_tokens = MAX_TOKENS
        """The most tokens in a batch, padding included."""

    @torch.no_grad()
    def logits(self, pairs: Iterable[Pair]) -> dict[Pair, np.ndarray]:
        """Return the class logits of each pair. Each distinct pair runs once, in a batch of pairs of like length."""
        longest = min(MAX_TOKENS, self.tokenizer.model_max_length)
        encoded = {
            pair: self.tokenizer([pair[0]], [pair[1]], truncation=True, max_length=longest) for pair in set(pairs)
        }
        lengths = {pair: len(inputs["input_ids"][0]) for pair, inputs in encoded.items()}
        distinct = sorted(encoded, key=lambda pair: (-lengths[pair], pair))
        found: dict[Pair, np.ndarray] = {}
        for batch in batch_by_tokens(distinct, lengths.__getitem__, self.batch_tokens, lengths.__getitem__):
            rows = [{key: values[0] for key, values in encoded[pair].items()} for pair in batch]
            inputs = self.tokenizer.pad(rows, return_tensors="pt").to(self.module.device)
            found.update(zip(batch, self.module(**inputs).logits.cpu().numpy(), strict=True))
        return found

    def entailed(self, pairs: Iterable[Pair]) -> set[Pair]:
        """Return the pairs whose likeliest class is entailment."""
        return {pair for pair, logits_C in self.logits(pairs).items() if logits_C.argmax() == self.entailment}


load_nli = functools.lru_cache(maxsize=1)(Nli)


def run_nli_pass(
    engine: Engine, requests: Sequence[Request], samples: Sequence[Row], nli_pass: NliPass, seconds: dict[str, float]
) -> list[Row]:
    """Return an NLI pass's row for each request, given the rows of the `samples` pass.

    An example whose sampling failed keeps that error. The time, without the model's loading, is added to `seconds`.
    """
    nli = load_nli(nli_pass.nli_model, engine.model.device)
    by_id, drawn = {request.id: request for request in requests}, {row["id"]: row for row in samples}

    def statements(request: Request) -> Statements:
        texts = [engine.model.detokenize(list(request.token_ids or ()))[0], *drawn[request.id]["samples"]]
        output, *others = (f"{engine.prompting.reply(request.question)} {text}".strip() for text in texts)
        return Statements(request.question, output, others)

    def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
        # The engine halves its batch size and calls this again when memory runs out.
        nli.batch_tokens = engine.batch_size * TYPICAL_PAIR_TOKENS
        ids = [prompt.id for prompt in prompts]
        yield from ({"id": id, "error": drawn[id]["error"]} for id in ids if drawn[id].get("error"))
        ids = [id for id in ids if not drawn[id].get("error")]
        rows = nli_pass.compute(nli, [statements(by_id[id]) for id in ids])
        yield from ({"id": id} | row for id, row in zip(ids, rows, strict=True))

    with charge_time(seconds, [nli_pass.name]):
        return engine.run(requests, work)
