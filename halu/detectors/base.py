"""This module holds `Detector`, the interface that every detector subclasses, and what subclasses share."""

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
"""A search space maps each setting to a list of choices, or to a range `{low, high, log}`."""


@dataclass(frozen=True)
class DetectorContext:
    """The context says which model, prompt and labels a detector is for. It is saved with the detector."""

    model: ModelConfig
    prompting: Prompting
    model_info: ModelInfo
    layers: tuple[int, ...]
    """The layers whose states are collected."""
    when: When = "after"
    """Whether the detector scores before generation, from the prompt alone, or after it."""
    labelled_spans: SpanKind | None = None
    """The kind of span that the labels mark. With `object` they are CHAIR's, with `mentions` and `chair_i`."""
    synonyms: str | None = None
    """The user's own list of object words. None stands for COCO's."""
    seed: int = 0

    @property
    def vocabulary(self) -> Vocabulary:
        """The object categories, with the words that name them in a caption."""
        return Vocabulary.of(self.synonyms)


class Collapsed(HaluError):
    """A fit raises this when it has diverged or learned nothing. Its trial is reported as failed, not as a result."""


@dataclass
class Detector(ABC):
    """A detector gives each example a score that rises with the risk of a hallucination.

    A subclass is a dataclass whose own fields are its settings, which a sweep can search. It sets `name`, and defines
    `needs`, `score` and, if it learns, `fit`. All that it learns must go in `weights`, since only the weights and the
    settings are saved. halu calibrates the scores to probabilities afterwards, so their scale is free.
    """

    setup: DetectorContext
    weights: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    name: ClassVar[str]
    """The name in results, and under `sweep` in an experiment."""
    sides: ClassVar[tuple[When, ...]] = ("after",)
    """When it can score: `before` generation, `after` it, or both. Each side is fitted on its own."""
    has_grid_table: ClassVar[bool] = False
    """Whether `halu results --grid` describes its fixed grid on the test rows."""
    changed_in: ClassVar[str] = "0.1.0"
    """The release in which a built-in detector's fit last changed. Stored sweeps from before it are redone."""

    def __post_init__(self) -> None:  # noqa: B027
        """Check the settings, and fill in the defaults that depend on the model. A bad setting raises HaluError."""

    @classmethod
    def members(cls) -> tuple[type["Detector"], ...]:
        """Return the other detectors whose fits can be part of its own."""
        return ()

    @classmethod
    def version(cls) -> list[Any]:
        """Return the `changed_in` of this class, its base classes and its members. Stored sweeps are keyed on it."""
        own = [vars(base)["changed_in"] for base in cls.__mro__ if "changed_in" in vars(base)]
        return [*own, *(member.version() for member in cls.members())]

    @classmethod
    def unsupported_reason(cls, setup: DetectorContext) -> str | None:
        """Return why the detector cannot work on this model or task, or None if it can."""
        return None

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        """Return the settings that every sweep tries, whatever else it searches. `{}` stands for the defaults."""
        return [{}]

    @classmethod
    def narrow(cls, setup: DetectorContext, space: Space) -> Space:
        """Return the search space without the choices that this model or task rules out.

        For example, HALP drops the image taps for a model that takes no images. A sweep calls this once, before it
        draws any trial.
        """
        return space

    @property
    def settings(self) -> Settings:
        """The values of the subclass's own fields, by name."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("setup", "weights")}

    @property
    def reads_tokens(self) -> int | None:
        """The number of leading output tokens that decide the score, or None if all do.

        A guard generates only that many tokens before it scores.
        """
        return None

    @abstractmethod
    def needs(self) -> list[str]:
        """Return the names of the columns that the detector reads, other than labels.

        A column may be a tap such as `query_15`, part of the output such as `text`, or a column of an extra pass such
        as `samples`. A run collects whatever its detectors need.
        """

    def fit(self, train: Rows, validation: Rows) -> np.ndarray:
        """Learn `weights` from the training rows, and return a score for each validation row.

        The validation labels may choose when to stop, but the weights must not be fitted to them: these scores rank the
        trials. The default learns nothing.
        """
        return self.score(validation.blind())

    @abstractmethod
    def score(self, rows: Rows) -> np.ndarray:
        """Return one number for each row, from the columns of `needs` alone. Higher is riskier."""

    def held_out_scores(self, train: Rows) -> np.ndarray | None:
        """After `fit`, return scores for the training rows that never saw their own labels, if there are any.

        They add to the evidence that a winner is chosen on. A detector that learns nothing can simply score them.
        """
        return self.score(train.blind()) if type(self).fit is Detector.fit else None

    def spans(self, rows: Rows) -> list[list[Span]] | None:
        """Return each row's spans with their risks, or None if the detector only scores whole outputs."""
        return None


class ForCaptions(Detector):
    """A detector of this kind reads the objects that an output mentions, so it works only on captions."""

    @classmethod
    def unsupported_reason(cls, setup: DetectorContext) -> str | None:
        return None if setup.prompting.task.span_kind == "object" else "it is for captions"


class UsesKvCache(Detector):
    """A detector of this kind runs more tokens after a stored KV cache, which only a batchable model allows."""

    @classmethod
    def unsupported_reason(cls, setup: DetectorContext) -> str | None:
        return setup.model_info.unbatchable_reason


class CrossValidated(Detector):
    """A detector of this kind also scores its training rows out of fold. It defines `fit_all` in place of `fit`."""

    def fit(self, train: Rows, validation: Rows) -> np.ndarray:
        self._out_of_fold_N = self.fit_all(train)
        return self.score(validation.blind())

    def held_out_scores(self, train: Rows) -> np.ndarray | None:
        return self._out_of_fold_N

    @abstractmethod
    def fit_all(self, rows: Rows) -> np.ndarray:
        """Learn `weights` from all these rows, and return each row's out-of-fold score.

        An out-of-fold score comes from a fit that left out the row's whole group, so it never saw the row's label.
        """


def add_prefix(prefix: str, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the weights with `prefix/` before each name, so that several components can share one `weights`."""
    return {f"{prefix}/{name}": value for name, value in weights.items()}


def select_prefix(prefix: str, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the weights whose names begin with `prefix/`, without that prefix. This undoes `add_prefix`."""
    return {name.removeprefix(f"{prefix}/"): v for name, v in weights.items() if name.startswith(f"{prefix}/")}


def mean_and_spread(x_ND: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation, for standardising it.

    A column that barely varies gets a spread of at least 1, so that dividing does not amplify its rounding noise.
    """
    mean_D, spread_D = x_ND.mean(0), x_ND.std(0)
    flat_D = spread_D <= 1e-4 * np.abs(mean_D) + 1e-12
    return mean_D, np.where(flat_D, np.maximum(np.abs(mean_D), 1), spread_D).astype(mean_D.dtype)
