"""A span is a character range of an output, with a label or a risk."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, slots=True)
class Span:
    """A span is the text `output[start:end]`, which a label rule has judged or a detector has scored.

    Before generation there is no output yet. A detector can then only name a `category` that the model is likely to
    invent, and `start` and `end` are None.
    """

    category: str | None = None
    """The kind of object that a caption's mention names."""
    start: int | None = None
    end: int | None = None
    risk: float | None = None
    hallucinated: bool | None = None
    """The label. It is None for a span that is only scored, or that the label rule was unsure of."""

    def to_json(self) -> dict[str, Any]:
        """Return the fields that are set, as they are stored and shown to users."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}

    @staticmethod
    def from_json(record: Mapping[str, Any]) -> "Span":
        """Return the span that `to_json` wrote."""
        return Span(**record)
