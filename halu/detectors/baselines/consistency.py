"""The baselines that sample the model again: an output is at risk when the samples disagree."""

import functools
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import entr, logsumexp, softmax

from halu.detectors.base import Detector
from halu.detectors.baselines.variants import Variants
from halu.errors import HaluError
from halu.features.columns import NliModel
from halu.labels.answers import rouge_l
from halu.models.config import ModelConfig, resolve_revision
from halu.store.rows import Rows

EIGEN_FLOOR = 1e-3


class LexicalSimilarity(Detector):
    """Fomicheva et al., 2020: the mean ROUGE-L between samples, negated."""

    name = "lexical_similarity"

    def needs(self) -> list[str]:
        return ["samples"]

    def score(self, rows: Rows) -> np.ndarray:
        overlap = functools.cache(lambda first, second: rouge_l(first, [second]))
        pairs = (itertools.combinations(samples, 2) for samples in rows["samples"])
        return np.array([-np.mean([overlap(*pair) for pair in own]) for own in pairs])


class EigenScore(Variants):
    """Chen et al., 2024: the mean log eigenvalue of the covariance between the samples' middle states."""

    name, variants = "eigenscore", ("last", "mean")

    def needs(self) -> list[str]:
        return [f"sample_{self.variant}"]

    def score(self, rows: Rows) -> np.ndarray:
        scores = []
        for states in rows[self.needs()[0]]:
            states_SD = np.asarray(states, dtype=float)
            states_SD = states_SD - states_SD.mean(1, keepdims=True)
            scores.append(np.log(np.linalg.eigvalsh(states_SD @ states_SD.T).clip(0) + EIGEN_FLOOR).mean())
        return np.array(scores)


@dataclass
class Judged(Variants):
    """A detector that reads what an NLI model made of the samples."""

    nli_model: str = "cross-encoder/nli-deberta-v3-xsmall"
    """A name on the Hugging Face hub, or a folder."""
    nli_revision: str | None = None
    """It is settled to a commit, or to a digest of the folder, and saved with the detector."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if Path(self.nli_model).is_dir():
            self.nli_model = str(Path(self.nli_model).resolve())
        if not re.fullmatch("[0-9a-f]{40}", self.nli_revision or ""):
            self.nli_revision = resolve_revision(ModelConfig(self.nli_model, self.nli_revision))


def nli_of(detectors: Iterable[Detector]) -> NliModel | None:
    """The NLI model that the passes of these detectors are run with, if they need one."""
    models = {NliModel(d.nli_model, str(d.nli_revision)) for d in detectors if isinstance(d, Judged)}
    if len(models) > 1:
        raise HaluError(
            "a run has one NLI model: give semantic_entropy and selfcheck_nli the same nli_model and "
            "nli_revision, under sweep.<detector>.settings"
        )
    return next(iter(models), None)


class SemanticEntropy(Judged):
    """Kuhn et al., 2023: the entropy over meanings, which are classes of samples that entail each other."""

    name, variants = "semantic_entropy", ("likelihood", "normalised", "frequency")

    def needs(self) -> list[str]:
        return ["meanings", "sample_logprobs", "sample_lengths"]

    def score(self, rows: Rows) -> np.ndarray:
        columns = zip(*(rows[column] for column in self.needs()), strict=True)
        return np.array([self._entropy(*(np.asarray(part, dtype=float) for part in row)) for row in columns])

    def _entropy(self, meanings_S: np.ndarray, logprobs_S: np.ndarray, lengths_S: np.ndarray) -> float:
        members_CS = np.unique(meanings_S)[:, None] == meanings_S
        if self.variant == "likelihood":
            return -members_CS.mean(1) @ logsumexp(np.where(members_CS, logprobs_S, -np.inf), axis=1)
        if self.variant == "normalised":
            return entr(members_CS @ softmax(logprobs_S / lengths_S.clip(1))).sum()
        return entr(members_CS.mean(1)).sum()


class SelfCheckNli(Judged):
    """Manakul et al., 2023: how far the samples contradict the output's sentences, on average or at worst."""

    name, variants = "selfcheck_nli", ("mean", "worst")

    def needs(self) -> list[str]:
        return ["contradictions"]

    def score(self, rows: Rows) -> np.ndarray:
        pool = np.mean if self.variant == "mean" else np.max
        return np.array([pool(np.mean(chances, axis=1, dtype=float)) for chances in rows["contradictions"]])
