"""SelfCheckGPT with NLI (Manakul et al., 2023) finds an output risky when other samples contradict its sentences."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from scipy.special import expit

from halu.detectors.baselines.nli import NliDetector
from halu.detectors.baselines.variants import Variants
from halu.features.columns import VECTOR
from halu.inference.interfaces import Row
from halu.inference.passes import NliPass
from halu.store.rows import Rows

if TYPE_CHECKING:
    from halu.inference.entailment import Nli, Pair, Statements


class ContradictionPass(NliPass):
    """This pass stores P(contradiction) against entailment, with a row per output sentence and a column per sample."""

    name = "contradiction"
    schema = pa.schema({"contradictions": pa.list_(VECTOR)})

    def compute(self, nli: "Nli", examples: Sequence["Statements"]) -> list[Row]:
        pairs = [_sentence_sample_pairs(example) for example in examples]
        logits = nli.logits(itertools.chain(*pairs))
        log_odds = {pair: z[nli.contradiction] - z[nli.entailment] for pair, z in logits.items()}
        return [
            {"contradictions": expit([log_odds[pair] for pair in own]).reshape(-1, len(example.samples))}
            for example, own in zip(examples, pairs, strict=True)
        ]


def _sentence_sample_pairs(example: "Statements") -> list["Pair"]:
    """Pair each sentence of the output with each sample, and put the question before both."""
    pairs = itertools.product(split_sentences(example.output), example.samples)
    return [(example.after_question(sentence), example.after_question(sample)) for sentence, sample in pairs]


def split_sentences(text: str) -> list[str]:
    """Split a text into at least one sentence. Initials and short titles, such as "J." and "Dr.", do not end one."""
    return re.split(r"(?<=\S\S[.!?])(?<!\b[A-Z][a-z]\.)\s+(?=[A-Z])|\s*\n\s*", text.strip())


@dataclass
class SelfCheckNli(NliDetector, Variants):
    """The score is how far the samples contradict the output's sentences, on average or for the worst sentence."""

    name, variants = "selfcheck_nli", ("mean", "worst")

    def needs(self) -> list[str]:
        return ["contradictions"]

    def score(self, rows: Rows) -> np.ndarray:
        pool = np.mean if self.variant == "mean" else np.max
        return np.array([pool(np.mean(chances, axis=1, dtype=float)) for chances in rows["contradictions"]])
