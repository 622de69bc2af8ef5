"""This module defines what a run asks of a model: to write outputs, and to give the states of existing outputs.

halu's own engine does both in one pass. This module imports without torch.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Row = dict[str, Any]
"""The result for one request: its `id`, and either an `error` or the columns that were asked for."""


@dataclass(frozen=True)
class Request:
    """A request is one example, as a model is given it."""

    id: str
    image: bytes | None = None
    question: str | None = None
    context: str | None = None
    output: str | None = None
    token_ids: Sequence[int] | None = None
    """The output as it was generated. It is preferred to `output`, which may tokenise otherwise."""
    limit: int | None = None
    """A lower limit on new tokens than the prompting's own."""


class OutputGenerator(Protocol):
    """An output generator writes an output for each request."""

    def generate_outputs(self, requests: Sequence[Request], groups: Collection[str] = ()) -> Iterator[Row]:
        """Yield a row for each request as it finishes, with the columns of `columns.GENERATIONS`.

        A generator that sees the model's states adds the columns of the tap `groups`. One that does not leaves them
        out, and a `StateReader` then supplies them.
        """


class StateReader(Protocol):
    """A state reader gives a model's states for outputs that are already written."""

    def read_states(self, requests: Sequence[Request], groups: Collection[str] = ()) -> Iterator[Row]:
        """Yield a row for each request's `token_ids` or `output`, with its tap `groups`, by teacher forcing."""
