"""The interface that every detector has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal

import numpy as np

from halu.errors import HaluError
from halu.labels.vocabulary import Vocabulary
from halu.models.config import ModelConfig, Prompting
from halu.models.info import ModelInfo
from halu.store.rows import Rows
from halu.tasks.span import Span
from halu.tasks.task import SpanKind

When = Literal["before", "after"]
Settings = dict[str, Any]
Space = dict[str, Any]
"""For each setting a list of choices, or `{low, high, log}`."""


@dataclass(frozen=True)
class DetectorContext:
    """What a detector is for. It is saved with the detector."""

    model: ModelConfig
    prompting: Prompting
    model_info: ModelInfo
    layers: tuple[int, ...]
    """The layers whose states are collected."""
    when: When = "after"
    labelled_spans: SpanKind | None = None
    """The kind of span that the labels mark. With `object` they are CHAIR's, with `mentions` and `chair_i`."""
    synonyms: str | None = None
    seed: int = 0

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.synonyms)


class Collapsed(HaluError):
    """The fit failed. Its trial is reported as failed, not as a finding."""


@dataclass
class Detector(ABC):
    """A dataclass whose own fields are its settings. All that it learns goes in `weights`."""

    setup: DetectorContext
    weights: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    name: ClassVar[str]
    sides: ClassVar[tuple[When, ...]] = ("after",)
    has_grid_table: ClassVar[bool] = False
    """Whether `halu results --grid` describes its fixed grid on the test rows."""
    changed_in: ClassVar[str] = "0.1.0"
    """The release in which a built-in detector's fit last changed. Stored sweeps from before it are redone."""

    @classmethod
    def members(cls) -> tuple[type["Detector"], ...]:
        """Return the other detectors whose fits can be part of its own."""
        return ()

    @classmethod
    def version(cls) -> list[Any]:
        """Return the release in which its fit last changed, with those of its base classes and its members."""
        own = [vars(base)["changed_in"] for base in cls.__mro__ if "changed_in" in vars(base)]
        return [*own, *(member.version() for member in cls.members())]

    @classmethod
    def unsupported_reason(cls, setup: DetectorContext) -> str | None:
        """Why it cannot work on this model or task, if so."""
        return None

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        """The settings that are always tried."""
        return [{}]

    @classmethod
    def narrow(cls, setup: DetectorContext, space: Space) -> Space:
        """The search space, without the choices that this model or task rules out."""
        return space

    @property
    def settings(self) -> Settings:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("setup", "weights")}

    @property
    def reads_tokens(self) -> int | None:
        """How many of an output's tokens decide its score, if not all."""
        return None

    @abstractmethod
    def needs(self) -> list[str]:
        """The columns that it reads, labels aside. The pipeline collects the union of all detectors' needs."""

    def fit(self, train: Rows, validation: Rows) -> np.ndarray:
        """Learn, and return scores for the validation rows that were not fitted to their own labels."""
        return self.score(validation.blind())

    @abstractmethod
    def score(self, rows: Rows) -> np.ndarray:
        """One number per row. Higher is riskier."""

    def held_out_scores(self, train: Rows) -> np.ndarray | None:
        """After `fit`, return scores for the training rows that never saw their own labels, if there are any.

        They add to the evidence that a winner is chosen on. A detector that learns nothing can simply score them.
        """
        return self.score(train.blind()) if type(self).fit is Detector.fit else None

    def spans(self, rows: Rows) -> list[list[Span]] | None:
        """Return each row's spans with their risks, or None if the detector only scores whole outputs."""
        return None


class CrossValidated(Detector):
    """A detector whose fit also scores its own training rows out of fold."""

    def fit(self, train: Rows, validation: Rows) -> np.ndarray:
        self._out_of_fold_N = self.fit_all(train)
        return self.score(validation.blind())

    def held_out_scores(self, train: Rows) -> np.ndarray | None:
        return self._out_of_fold_N

    @abstractmethod
    def fit_all(self, rows: Rows) -> np.ndarray:
        """Learn, and return each row's score from a fit that left its group out."""


def under(prefix: str, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A part's weights, named for their place in the whole."""
    return {f"{prefix}/{name}": value for name, value in weights.items()}


def part(prefix: str, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The reverse of `under`."""
    return {name.removeprefix(f"{prefix}/"): v for name, v in weights.items() if name.startswith(f"{prefix}/")}


def moments(x_ND: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and spread. A column that barely varies is not blown up to rounding noise."""
    mean_D, spread_D = x_ND.mean(0), x_ND.std(0)
    flat_D = spread_D <= 1e-4 * np.abs(mean_D) + 1e-12
    return mean_D, np.where(flat_D, np.maximum(np.abs(mean_D), 1), spread_D).astype(mean_D.dtype)
