"""This module runs the follow-up passes, which read an output again or ask about it, from one prefill."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from halu.inference.batching import batch_by_tokens
from halu.inference.blank import or_line_break
from halu.inference.continuation import append
from halu.inference.engine import Engine, checked_row
from halu.inference.interfaces import Request, Row
from halu.inference.passes import FollowUpPass, Question
from halu.inference.prefill import Prefix
from halu.inference.stopwatch import charge_time
from halu.models.model import Model, Prompt

# A pass may add this many tokens after its question.
REPLY_ROOM = 4


@dataclass
class FollowUpBatch:
    """A follow-up batch holds some examples' prefilled prompts, and the token ids of their outputs."""

    engine: Engine
    prompts: list[Prefix]
    outputs: list[list[int]]

    @functools.cached_property
    def answered(self) -> list[Prefix]:
        """Each prompt followed by its output. The outputs run once, however many questions are asked."""
        return append(self.engine.model, self.prompts, self.outputs, logits=False)

    def ask(self, question: Question) -> list[Prefix]:
        """Return each conversation up to the start of the reply to this question, with the next token's logits."""
        model = self.engine.model
        return append(model, self.answered, [next_turn(model, *question)] * len(self.prompts))


def next_logprobs(prefix: Prefix) -> torch.Tensor:
    """Return the log-probabilities of the token after a prefix, in float32."""
    assert prefix.logits_V is not None, "Follow-up passes need the whole model."
    return prefix.logits_V.float().log_softmax(-1)


def next_turn(model: Model, question: str, reply_start: str) -> list[int]:
    """Return the tokens that end the model's reply, ask it this question, and begin its next reply."""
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


@torch.no_grad()
def run_follow_ups(
    engine: Engine, requests: Sequence[Request], passes: Sequence[FollowUpPass], seconds: dict[str, float]
) -> dict[str, list[Row]]:
    """Return the rows of these passes by name, and add each one's time to `seconds`.

    All passes run on one batch before the next is prefilled, so no KV cache outlives its batch.
    """
    model, names = engine.model, [each.name for each in passes]
    questions = {each.name: each.question for each in passes if each.question}
    outputs = {request.id: or_line_break(model, request.token_ids) for request in requests}
    room = REPLY_ROOM + max((len(next_turn(model, *question)) for question in questions.values()), default=0)

    def length(prefix: Prefix) -> int:
        return prefix.past.length + len(outputs[prefix.id]) + room

    def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
        # The budget is doubled because it counts padding and cached tokens, which cost less than computed ones.
        batches = batch_by_tokens(engine.prefill(prompts), length, 2 * engine.prefill_tokens)
        while True:
            with charge_time(seconds, names):
                prefixes = next(batches, None)
            if not prefixes:
                return
            batch, by_pass = FollowUpBatch(engine, prefixes, [outputs[prefix.id] for prefix in prefixes]), []
            # Passes without a question go first, so that they do not run beside the outputs' KV caches.
            for each in sorted(passes, key=lambda each: each.name in questions):
                if each.question:
                    with charge_time(seconds, questions):
                        _ = batch.answered
                with charge_time(seconds, [each.name]):
                    by_pass.append(each.compute(batch))
            for prefix, *own in zip(prefixes, *by_pass, strict=True):
                yield checked_row(prefix.id, {column: value for part in own for column, value in part.items()})

    # The outputs are padded, so that an example whose question would run past the context is marked as bad.
    rows = engine.run([replace(r, token_ids=outputs[r.id] + [0] * room) for r in requests], work)
    return {
        each.name: [{k: v for k, v in row.items() if k in ("id", "error", *each.schema.names)} for row in rows]
        for each in passes
    }
