"""This module defines what a task must state about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

SpanKind = Literal["object"]

EVERY_TASKS_COLUMNS = ("id", "group", "output", "hallucinated", "not_hallucinated")
EVERY_TASKS_DETECTORS = (
    *("constant", "length", "perplexity", "least_probability", "entropy"),
    *("halp", "linear", "fusion", "haloscope", "harp"),
)


@dataclass(frozen=True)
class Task:
    """A task is a kind of input and output, with the defaults that suit it."""

    name: str
    required_columns: tuple[str, ...]
    optional_columns: tuple[str, ...]
    prompt: str
    max_new_tokens: int
    label_rules: tuple[str, ...]
    """The built-in rules that can label its outputs. The first is the default."""
    rule_for_wrong_answers: str | None = None
    """The default rule where the data also lists wrong answers, if it differs."""
    default_detectors: tuple[str, ...] = EVERY_TASKS_DETECTORS
    """The detectors that run when an experiment names none. None of them needs an extra pass."""
    span_kind: SpanKind | None = None
    """What a span of its outputs is, if they are judged in parts."""
    family_prompts: Mapping[str, str | None] = field(default_factory=dict, hash=False)
    """Prompts for the model types that follow no instruction. None marks a type that cannot do this task."""

    def __str__(self) -> str:
        return self.name

    @property
    def columns(self) -> tuple[str, ...]:
        """Every column of a table that it reads."""
        return self.required_columns + self.optional_columns

    @property
    def takes_image(self) -> bool:
        """Whether each example has a picture."""
        return "image" in self.required_columns

    @property
    def takes_question(self) -> bool:
        """Whether each example has a question, which the prompt must then have a place for."""
        return "question" in self.required_columns
