"""Verbalised confidence asks the model to state the probability that its answer is correct."""

import functools
import re
import string
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from scipy.special import softmax

from halu.detectors.base import UsesKvCache
from halu.detectors.baselines.variants import Variants
from halu.features.columns import VECTOR
from halu.inference.interfaces import Row
from halu.inference.passes import FollowUpPass, Question
from halu.store.rows import Rows

if TYPE_CHECKING:
    from halu.inference.follow_ups import FollowUpBatch


class ConfidencePass(FollowUpPass):
    """This pass stores the log-probability of each digit, 0 to 9, as the first decimal of the stated probability."""

    name = "confidence"
    schema = pa.schema({"confidence": VECTOR})
    question = Question(
        "What is the probability, between 0.0 and 1.0, that your answer is correct? Give only the number.",
        "Probability: 0.",
    )

    def compute(self, batch: "FollowUpBatch") -> list[Row]:
        import torch

        from halu.inference.follow_ups import next_logprobs

        digits = _number_tokens_by_first_digit(batch.engine.model.tokenizer)
        return [
            {"confidence": torch.stack([logprobs_V[ids].logsumexp(0) for ids in digits])}
            for logprobs_V in map(next_logprobs, batch.ask(self.question))
        ]


@functools.lru_cache(maxsize=1)
def _number_tokens_by_first_digit(tokenizer: Any) -> list[list[int]]:
    """Return, for each digit, the ids of the numbers that begin with it. Some tokenizers have one token for "95"."""
    longer = {token: id for token, id in tokenizer.get_vocab().items() if re.fullmatch("[0-9]{2,}", token)}
    return [
        tokenizer(digit, add_special_tokens=False)["input_ids"][-1:]
        + [id for token, id in longer.items() if token[0] == digit]
        for digit in string.digits
    ]


class Verbalised(Variants, UsesKvCache):
    """The score is one minus the stated probability, from the expected or the likeliest first decimal."""

    name, variants = "verbalised", ("expected", "likeliest")

    def needs(self) -> list[str]:
        return ["confidence"]

    def score(self, rows: Rows) -> np.ndarray:
        chances_NK = softmax(rows.matrix("confidence").astype(float), axis=1)
        return 1 - (chances_NK @ np.arange(10) if self.variant == "expected" else chances_NK.argmax(1)) / 10
