"""What a natural language inference (NLI) model makes of an example's samples."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from scipy.special import expit
from transformers.models.deberta_v2.modeling_deberta_v2 import DisentangledSelfAttention

from halu.errors import HaluError
from halu.features.columns import NliModel
from halu.inference.engine import Engine
from halu.inference.interfaces import Request, Row
from halu.inference.prefill import batch_by_tokens
from halu.models.config import ModelConfig
from halu.models.model import Prompt, read_config

MAX_TOKENS = 512
# Of a usual pair, and of a batch on a CPU, where more gain nothing.
PAIR_TOKENS, CPU_TOKENS = 128, 1024
Pair = tuple[str, str]


class Nli:
    def __init__(self, nli: NliModel, device: torch.device) -> None:
        config = ModelConfig(*nli)
        labels = {label.lower(): int(at) for at, label in read_config(config).id2label.items()}
        if not {"entailment", "contradiction"} <= set(labels):
            raise HaluError(f"{nli.name} is no NLI model: its labels lack entailment or contradiction")
        self.entailment, self.contradiction = labels["entailment"], labels["contradiction"]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(nli.name, **config.hub_arguments)
        self.module = transformers.AutoModelForSequenceClassification.from_pretrained(
            nli.name, dtype="float32", **config.hub_arguments
        ).to(device)

    @torch.no_grad()
    def logits(self, pairs: Iterable[Pair], batch_size: int) -> dict[Pair, np.ndarray]:
        """Each distinct pair runs once, beside others of its length."""
        longest = min(MAX_TOKENS, self.tokenizer.model_max_length)
        encoded = {
            pair: self.tokenizer([pair[0]], [pair[1]], truncation=True, max_length=longest) for pair in set(pairs)
        }
        lengths = {pair: len(inputs["input_ids"][0]) for pair, inputs in encoded.items()}
        distinct = sorted(encoded, key=lambda pair: (-lengths[pair], pair))
        found: dict[Pair, np.ndarray] = {}
        most = batch_size * PAIR_TOKENS
        most = min(most, CPU_TOKENS) if self.module.device.type == "cpu" else most
        for batch in batch_by_tokens(distinct, lengths.__getitem__, most, lengths.__getitem__):
            rows = [{key: values[0] for key, values in encoded[pair].items()} for pair in batch]
            inputs = self.tokenizer.pad(rows, return_tensors="pt")
            with _distances_below(self.module, inputs["input_ids"].shape[1]):
                logits_BC = self.module(**inputs.to(self.module.device)).logits
            found.update(zip(batch, logits_BC.cpu().numpy(), strict=True))
        return found

    def entailed(self, pairs: Iterable[Pair], batch_size: int) -> set[Pair]:
        return {pair for pair, z in self.logits(pairs, batch_size).items() if z.argmax() == self.entailment}


load_nli = functools.lru_cache(maxsize=1)(Nli)


@contextmanager
def _distances_below(module: Any, length: int) -> Iterator[None]:
    """DeBERTa scores every token against all 512 relative positions. Give it only those that can occur.

    That is tested on a CPU only.
    """
    with ExitStack() as undo:
        for part in module.modules() if module.device.type == "cpu" else ():
            if isinstance(part, DisentangledSelfAttention) and (span := getattr(part, "pos_ebd_size", 0)) > length:
                undo.callback(setattr, part, "pos_ebd_size", span)
                part.pos_ebd_size = length
                near = slice(span - length, span + length)
                undo.enter_context(part.pos_dropout.register_forward_pre_hook(lambda _, args, at=near: args[0][at]))
        yield


def meanings(samples: Sequence[list[str]], entailed: Callable[[list[Pair]], set[Pair]]) -> list[list[int]]:
    """Each sample's class: the first one whose first member it entails, and is entailed by.

    Each round opens one class in every row, so only the pairs that decide something are judged.
    """
    classes: list[dict[str, int]] = [{} for _ in samples]
    for number in itertools.count():
        left = [[t for t in texts if t not in known] for texts, known in zip(samples, classes, strict=True)]
        if not any(left):
            break
        forward = entailed([(texts[0], text) for texts in left for text in texts if text != texts[0]])
        mutual = entailed([(second, first) for first, second in forward])
        for texts, known in zip(left, classes, strict=True):
            known |= {text: number for text in texts if text == texts[0] or (text, texts[0]) in mutual}
    return [[known[text] for text in texts] for texts, known in zip(samples, classes, strict=True)]


def sentences(text: str) -> list[str]:
    """At least one. Initials and short titles, such as "J." and "Dr.", end none."""
    return re.split(r"(?<=\S\S[.!?])(?<!\b[A-Z][a-z]\.)\s+(?=[A-Z])|\s*\n\s*", text.strip())


def judge(engine: Engine, requests: Sequence[Request], sampled: Sequence[Row], nli: Nli, name: str) -> list[Row]:
    """The rows of the `entailment` or the `contradiction` pass, from those of `samples`."""
    by_id, drawn = {request.id: request for request in requests}, {row["id"]: row for row in sampled}

    def stated(id: str, text: str) -> str:
        # "Paris" and "Lyon" contradict each other only as answers to one question.
        return " ".join(filter(None, (by_id[id].question, text)))

    def whole(id: str, text: str) -> str:
        return f"{engine.prompting.reply(by_id[id].question)} {text}".strip()

    def contradictions(ids: list[str], samples: list[list[str]]) -> list[np.ndarray]:
        texts = [engine.model.detokenize(list(by_id[id].token_ids or ()))[0] for id in ids]
        claims = [[stated(id, s) for s in sentences(whole(id, text))] for id, text in zip(ids, texts, strict=True)]
        pairs = [list(itertools.product(*sides)) for sides in zip(claims, samples, strict=True)]
        logits = nli.logits(itertools.chain(*pairs), engine.batch_size)
        odds = {pair: z[nli.contradiction] - z[nli.entailment] for pair, z in logits.items()}
        return [expit([odds[pair] for pair in own]).reshape(-1, len(samples[0])) for own in pairs]

    def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
        ids = [prompt.id for prompt in prompts]
        yield from ({"id": id, "error": drawn[id]["error"]} for id in ids if drawn[id].get("error"))
        ids = [id for id in ids if not drawn[id].get("error")]
        samples = [[stated(id, whole(id, text)) for text in drawn[id]["samples"]] for id in ids]
        if name == "entailment":
            found = meanings(samples, lambda pairs: nli.entailed(pairs, engine.batch_size))
            yield from ({"id": id, "meanings": own} for id, own in zip(ids, found, strict=True))
        else:
            odds = contradictions(ids, samples)
            yield from ({"id": id, "contradictions": own} for id, own in zip(ids, odds, strict=True))

    return engine.run(requests, work)
