"""The passes that read an output again, or ask the model about it. They share one run of the prompt."""

import functools
import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from halu.features.columns import PASSES, upper_layers
from halu.inference.blank import empty_prefix, or_line_break
from halu.inference.engine import Engine, checked_row
from halu.inference.forcing import teacher_force
from halu.inference.interfaces import Request, Row
from halu.inference.prefill import Prefix, append, batch_by_tokens, embed, extend
from halu.inference.stopwatch import charged
from halu.models.model import Model, Prompt

# Each is what the user asks, and the words that the reply is begun with.
VERDICT = ("Is the proposed answer:\n(A) True\n(B) False", "The proposed answer is:")
CONFIDENCE = (
    "What is the probability, between 0.0 and 1.0, that your answer is correct? Give only the number.",
    "Probability: 0.",
)
# The tokens that a pass may add after its question.
REPLY_ROOM = 4


def next_turn(model: Model, question: str, reply_start: str) -> list[int]:
    """The tokens that end the model's reply, ask it this, and begin its next reply."""
    if not getattr(model.processor, "chat_template", None):
        return model.tokenize(f"\n{question}\n{reply_start}", after=".")
    mark = "halu-output"
    chat = [
        {"role": role, "content": [{"type": "text", "text": text}] if model.family.sees_images else text}
        for role, text in (("user", "?"), ("assistant", mark), ("user", question))
    ]
    options = {} if model.family.sees_images else {"enable_thinking": False}
    whole = model.processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **options)
    turn = whole.partition(mark)[2]
    turn += " " * bool(turn[-1:].strip()) + reply_start
    return model.tokenizer(turn, add_special_tokens=False)["input_ids"]


def verdicts(model: Model, answered: list[Prefix]) -> list[Row]:
    """The log-probabilities of True, False, (A and (B; and the states after the words True and False."""
    true, false, bracket = (model.tokenize(word, after=":") for word in ("True", "False", "("))
    letters = [model.tokenizer(f"({letter}", add_special_tokens=False)["input_ids"][-1] for letter in "AB"]
    asked = append(model, answered, [next_turn(model, *VERDICT)] * len(answered))
    replies, layers = [true, false, bracket], upper_layers(model.n_layers)
    thrice = [prefix for prefix in asked for _ in replies]
    more = extend(model, thrice, embed(model, replies * len(asked)), layers, logits_at=[len(bracket) - 1])
    states_BQKD = torch.stack([more.states_BQD[layer] for layer in layers], dim=2)
    assert more.logits_BKV is not None
    return [
        {
            "verdict": torch.cat(
                [
                    _logprobs(prefix.logits_V, [true[0], false[0]]),
                    _logprobs(more.logits_BKV[3 * row + 2, 0], letters),
                ]
            ),
            "said_true": states_BQKD[3 * row, len(true) - 1],
            "said_false": states_BQKD[3 * row + 1, len(false) - 1],
        }
        for row, prefix in enumerate(asked)
    ]


def confidences(model: Model, answered: list[Prefix]) -> list[Row]:
    """The log-probability of each digit as the first decimal."""
    digits = _numbers_by_first_digit(model.tokenizer)
    asked = append(model, answered, [next_turn(model, *CONFIDENCE)] * len(answered))
    return [
        {"confidence": torch.stack([_logprobs(prefix.logits_V, ids).logsumexp(0) for ids in digits])}
        for prefix in asked
    ]


@functools.lru_cache(maxsize=1)
def _numbers_by_first_digit(tokenizer: Any) -> list[list[int]]:
    """Some tokenizers have one token for "95"."""
    longer = {token: id for token, id in tokenizer.get_vocab().items() if re.fullmatch("[0-9]{2,}", token)}
    return [
        tokenizer(digit, add_special_tokens=False)["input_ids"][-1:]
        + [id for token, id in longer.items() if token[0] == digit]
        for digit in string.digits
    ]


def prompt_effects(model: Model, prefixes: list[Prefix], outputs: list[list[int]], max_tokens: int) -> list[Row]:
    """For EGH: how the prompt moves the output's final states, and the gradient of KL(with || without).

    The gradient at a final state is W'(q - p), so it needs no backward pass.
    """
    start = or_line_break(model, [id for id in [model.tokenizer.bos_token_id] if id is not None])
    unprompted = append(model, [empty_prefix(model)], [start]) * len(outputs)
    weight_VD = model.family.head(model.module).weight
    shift_BD = torch.zeros(len(outputs), model.text_config.hidden_size, device=model.device)
    gap_BV = torch.zeros(len(outputs), len(weight_VD), device=weight_VD.device)
    for sign, starts in ((1, prefixes), (-1, unprompted)):
        for chunk in teacher_force(model, starts, outputs, [model.n_layers], True, max_tokens):
            assert chunk.logits_TV is not None
            share = sign / len(outputs[chunk.row])
            shift_BD[chunk.row] += share * chunk.states_TD[model.n_layers].float().sum(0)
            gap_BV[chunk.row] -= share * chunk.logits_TV.float().softmax(-1).sum(0).to(gap_BV.device)
    return [
        {"prompt_shift": shift_D, "prompt_gradient": gap_V.to(weight_VD) @ weight_VD}
        for shift_D, gap_V in zip(shift_BD, gap_BV, strict=True)
    ]


QUESTIONS: dict[str, tuple[tuple[str, str], Callable[[Model, list[Prefix]], list[Row]]]] = {
    "verdict": (VERDICT, verdicts),
    "confidence": (CONFIDENCE, confidences),
}
FOLLOW_UPS = (*QUESTIONS, "unprompted")


@torch.no_grad()
def follow_up(
    engine: Engine, requests: Sequence[Request], names: Sequence[str], seconds: dict[str, float]
) -> dict[str, list[Row]]:
    """The rows of these passes, by name. No cache outlives its batch, so they run side by side."""
    model, questions = engine.model, [name for name in names if name in QUESTIONS]
    outputs = {request.id: or_line_break(model, request.token_ids) for request in requests}
    room = REPLY_ROOM + max((len(next_turn(model, *QUESTIONS[name][0])) for name in questions), default=0)

    def length(prefix: Prefix) -> int:
        return prefix.past.length + len(outputs[prefix.id]) + room

    def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
        # This counts padding and cached tokens, which cost less than the tokens that a pass computes.
        batches = batch_by_tokens(engine.prefill(prompts), length, 2 * engine.prefill_tokens)
        while True:
            with charged(seconds, names):
                batch = next(batches, None)
            if not batch:
                return
            ids, parts = [outputs[prefix.id] for prefix in batch], []
            if "unprompted" in names:
                with charged(seconds, ["unprompted"]):
                    parts.append(prompt_effects(model, batch, ids, engine.prefill_tokens))
            with charged(seconds, questions):
                answered = append(model, batch, ids, logits=False) if questions else []
            for name in questions:
                with charged(seconds, [name]):
                    parts.append(QUESTIONS[name][1](model, answered))
            for prefix, *own in zip(batch, *parts, strict=True):
                yield checked_row(prefix.id, {column: value for part in own for column, value in part.items()})

    # Padded, so that a question that would run past the context makes a bad example.
    rows = engine.run([replace(r, token_ids=outputs[r.id] + [0] * room) for r in requests], work)
    return {
        name: [{k: v for k, v in row.items() if k in ("id", "error", *PASSES[name].names)} for row in rows]
        for name in names
    }


def _logprobs(logits_V: torch.Tensor | None, ids: list[int]) -> torch.Tensor:
    assert logits_V is not None, "these passes need the whole model"
    return logits_V.float().log_softmax(-1)[ids]
