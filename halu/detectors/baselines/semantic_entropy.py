"""Semantic entropy (Kuhn et al., 2023) finds an output risky when other samples mean different things."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from scipy.special import entr, logsumexp, softmax

from halu.detectors.baselines.nli import NliDetector
from halu.detectors.baselines.variants import Variants
from halu.inference.interfaces import Row
from halu.inference.passes import NliPass
from halu.store.rows import Rows

if TYPE_CHECKING:
    from halu.inference.entailment import Nli, Pair, Statements


class EntailmentPass(NliPass):
    """This pass stores each sample's meaning, as the number of its class of samples that entail each other."""

    name = "entailment"
    schema = pa.schema({"meanings": pa.list_(pa.int32())})

    def compute(self, nli: "Nli", examples: Sequence["Statements"]) -> list[Row]:
        samples = [list(map(example.after_question, example.samples)) for example in examples]
        return [{"meanings": classes} for classes in cluster_by_meaning(samples, nli.entailed)]


def cluster_by_meaning(
    samples: Sequence[list[str]], entailed: Callable[[list["Pair"]], set["Pair"]]
) -> list[list[int]]:
    """Return the class number of each sample of each example.

    A sample joins the first class whose first member it entails and is entailed by. Each round opens one class in
    every example, so `entailed`, which returns the entailing pairs of a list, sees only pairs that decide something.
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


@dataclass
class SemanticEntropy(NliDetector, Variants):
    """The score is the entropy over the samples' meanings.

    The variant weighs each meaning by its samples' likelihood, their length-normalised likelihood, or their count.
    """

    name, variants = "semantic_entropy", ("likelihood", "normalised", "frequency")

    def needs(self) -> list[str]:
        return ["meanings", "sample_logprobs", "sample_lengths"]

    def score(self, rows: Rows) -> np.ndarray:
        columns = zip(*(rows[column] for column in self.needs()), strict=True)
        return np.array([self._entropy(*(np.asarray(part, dtype=float) for part in row)) for row in columns])

    def _entropy(self, meanings_S: np.ndarray, logprobs_S: np.ndarray, lengths_S: np.ndarray) -> float:
        """Return one example's entropy over its C meanings, from its S samples."""
        members_CS = np.unique(meanings_S)[:, None] == meanings_S
        if self.variant == "likelihood":
            return -members_CS.mean(1) @ logsumexp(np.where(members_CS, logprobs_S, -np.inf), axis=1)
        if self.variant == "normalised":
            return entr(members_CS @ softmax(logprobs_S / lengths_S.clip(1))).sum()
        return entr(members_CS.mean(1)).sum()
