"""This module defines the interface of a label rule, with what a rule is given and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

from halu.datasets.example import Example
from halu.labels.reasoning import final_answer
from halu.labels.rules.config import LabelConfig
from halu.tasks.span import Span
from halu.tasks.task import SpanKind

ObjectScores = Mapping[str, float]
"""An object detector's score for each category in one picture."""

MENTION = pa.struct({"category": pa.string(), "start": pa.int32(), "end": pa.int32(), "hallucinated": pa.bool_()})
"""The stored form of a labelled `Span`. `hallucinated` is null where an object detector is unsure of the object."""
LABELS = pa.schema(
    {
        "status": pa.string(),
        "reason": pa.string(),
        "hallucinated": pa.bool_(),
        "chair_i": pa.float64(),
        "mentions": pa.list_(MENTION),
        "present": pa.list_(pa.string()),
    }
)
"""The stored form of a `Label`."""


@dataclass(frozen=True)
class Case:
    """A case is one output to label, with the example that it answers."""

    example: Example
    output: str
    """The output as the model wrote it, reasoning included. Spans count their characters in it."""
    object_scores: ObjectScores | None = None

    @property
    def answer(self) -> str:
        """The output without its reasoning."""
        return final_answer(self.output)


@dataclass(frozen=True)
class Label:
    """A label is a rule's finding on one output."""

    status: Literal["labelled", "empty", "refusal", "unlabelled"]
    hallucinated: bool | None = None
    """The verdict. It is set only where the status is `labelled`."""
    reason: str | None = None
    """Why an output is `unlabelled`, as a clause that can follow "because"."""
    mentions: Sequence[Span] | None = None
    chair_i: float | None = None
    present: Sequence[str] | None = None
    """The categories that are in the picture."""

    @staticmethod
    def of(hallucinated: bool | None, reason: str | None = None) -> "Label":
        """Return the label for a verdict. With a verdict of None, the output is unlabelled for this `reason`."""
        return Label("unlabelled", reason=reason) if hallucinated is None else Label("labelled", hallucinated)

    def to_row(self) -> dict[str, Any]:
        """Return the label as a row of `LABELS`."""
        row = {name: getattr(self, name) for name in LABELS.names}
        # A user's rule may give NumPy's bool.
        row["hallucinated"] = None if self.hallucinated is None else bool(self.hallucinated)
        if self.mentions is not None:
            row["mentions"] = [{field.name: getattr(span, field.name) for field in MENTION} for span in self.mentions]
        return row


class LabelRule(ABC):
    """A label rule says whether outputs are hallucinated. A new rule must define only `label`.

    The `Labeller` sets aside empty outputs, refusals and examples without the rule's ground truth, so `label` and
    `label_batch` never see those.

    Args:
        config: The experiment's `labels` section.
        synonyms: The text of the user's vocabulary, or None for COCO's.
    """

    name: str
    version: int = 1
    """Raise it when a change to the code can change a label, so that stored labels are made again."""
    ground_truth: str | None = None
    """The field of `Example` that the rule compares an output with, if it needs one."""
    span_kind: SpanKind | None = None
    """The kind of span that its labels mark, if any."""
    default_threshold: float | None = None
    """The default of `labels.threshold`. It is None for a rule that takes no threshold."""
    undecided_reason: str = "the rule could not decide"
    """Why `label` returns None, as a clause that can follow "because"."""
    is_slow: bool = False
    """Whether it needs a stage of its own. A quick rule labels each output in the worker that generated it."""
    may_read_ids: bool = False
    """Whether a label may depend on the example's `id` or `group`, which are then part of the label's key."""
    max_workers: int = 1
    """How many workers may run a slow rule at once, unless it has a `local_model`."""
    local_model: str | None = None
    """A model that each worker loads in order to label, if any."""
    finds_objects: bool = False
    """Whether an object detector must score each picture first."""

    def __init__(self, config: LabelConfig, synonyms: str | None) -> None:
        self.config, self.synonyms = config, synonyms

    @abstractmethod
    def label(self, example: Example, output: str) -> bool | None:
        """Return True if the output is hallucinated, False if it is not, and None to leave it without a label.

        `output` is the final answer, without any reasoning.
        """

    def label_batch(self, cases: Sequence[Case]) -> list[Label]:
        """Return a label for each case, in order. Override it to work on many outputs at once, or to mark spans."""
        return [Label.of(self.label(case.example, case.answer), self.undecided_reason) for case in cases]

    def label_refusal(self, case: Case) -> Label:
        """Return the label of an output that only declines or hedges. Most rules count such outputs apart."""
        return Label("refusal")

    def check(self, examples: Iterable[Example]) -> None:  # noqa: B027
        """Raise HaluError for settings or data that would fail later. It is called before any output is generated.

        `examples` may be too many to hold in a list.
        """

    @property
    def threshold(self) -> float | None:
        """The value of `labels.threshold`, or else the rule's default."""
        return self.default_threshold if self.config.threshold is None else self.config.threshold

    @property
    def settings(self) -> dict[str, Any]:
        """The JSON values that decide its labels, beside its version, the threshold and the vocabulary."""
        return {}

    @property
    def source(self) -> str:
        """Where the labels come from, as the results state it."""
        return self.name

    @property
    def missing_truth_advice(self) -> str:
        """What to do when no example has the rule's ground truth, as a clause."""
        return f"give the data a column `{self.ground_truth}`, or `hallucinated` with your own verdicts"
