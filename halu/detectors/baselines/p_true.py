"""P(True) (Kadavath et al., 2022) asks the model whether its own answer is true."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from halu.detectors.base import UsesKvCache
from halu.detectors.baselines.variants import Variants
from halu.features.columns import VECTOR, upper_layers
from halu.inference.interfaces import Row
from halu.inference.passes import FollowUpPass, Question
from halu.store.rows import Rows

if TYPE_CHECKING:
    from halu.inference.follow_ups import FollowUpBatch


class VerdictPass(FollowUpPass):
    """This pass asks whether the answer is true or false.

    `verdict` holds the log-probabilities of the replies "True", "False", "(A" and "(B". `said_true` and `said_false`,
    which CCS reads, hold the states at `upper_layers` after the replies "True" and "False".
    """

    name = "verdict"
    schema = pa.schema({"verdict": VECTOR, "said_true": pa.list_(VECTOR), "said_false": pa.list_(VECTOR)})
    hidden_vectors = 6
    question = Question("Is the proposed answer:\n(A) True\n(B) False", "The proposed answer is:")

    def compute(self, batch: "FollowUpBatch") -> list[Row]:
        import torch

        from halu.inference.continuation import embed, extend
        from halu.inference.follow_ups import next_logprobs

        model, asked = batch.engine.model, batch.ask(self.question)
        true, false, bracket = (model.tokenize(word, after=":") for word in ("True", "False", "("))
        letters = [model.tokenizer(f"({letter}", add_special_tokens=False)["input_ids"][-1] for letter in "AB"]
        replies, layers = [true, false, bracket], upper_layers(self.model_info)
        thrice = [prefix for prefix in asked for _ in replies]
        replied = extend(model, thrice, embed(model, replies * len(asked)), layers, logits_at=[len(bracket) - 1])
        states_BQKD = torch.stack([replied.states_BQD[layer] for layer in layers], dim=2)
        assert replied.logits_BKV is not None
        rows = []
        for at, prefix in enumerate(asked):
            words_2 = next_logprobs(prefix)[[true[0], false[0]]]
            letters_2 = replied.logits_BKV[3 * at + 2, 0].float().log_softmax(-1)[letters]
            rows.append(
                {
                    "verdict": torch.cat([words_2, letters_2]),
                    "said_true": states_BQKD[3 * at, len(true) - 1],
                    "said_false": states_BQKD[3 * at + 1, len(false) - 1],
                }
            )
        return rows


class PTrue(Variants, UsesKvCache):
    """The score is -log P(True), the log odds of False against True, or the log odds of (B) against (A)."""

    name, variants = "p_true", ("true", "words", "letters")

    def needs(self) -> list[str]:
        return ["verdict"]

    def score(self, rows: Rows) -> np.ndarray:
        true_N, false_N, a_N, b_N = rows.matrix("verdict").astype(float).T
        return {"true": -true_N, "words": false_N - true_N, "letters": b_N - a_N}[str(self.variant)]
