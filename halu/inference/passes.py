"""The interface of an extra pass: more work with the model, after its output is written, that fills columns.

A method defines its pass in its own file, as a subclass of `OutputPass`, `FollowUpPass` or `NliPass`. This module
imports without torch, so that a run can be planned without it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import pyarrow as pa

from halu.inference.interfaces import Request, Row
from halu.models.config import ModelConfig
from halu.models.info import ModelInfo

if TYPE_CHECKING:
    from halu.inference.engine import Engine
    from halu.inference.entailment import Nli, Statements
    from halu.inference.follow_ups import FollowUpBatch


@dataclass(frozen=True)
class ExtraPass(ABC):
    """An extra pass is computed once and stored, for all the detectors that name one of its columns in `needs`."""

    model_info: ModelInfo

    name: ClassVar[str]
    schema: ClassVar[pa.Schema]
    """The columns that the pass fills."""
    version: ClassVar[int] = 1
    """Raise it whenever the values would come out otherwise, as after a change of prompt. Old rows are then redone."""
    keyed_on: ClassVar[Literal["output", "samples"]] = "output"
    """What a row is computed from: the example's exact output, or that output with its exact samples."""
    hidden_vectors: ClassVar[int] = 0
    """How many vectors of the model's width a row holds. A dry run estimates disk space from it."""

    @property
    def recipe(self) -> dict[str, Any]:
        """The settings that decide the pass's values, beside its name and version."""
        return {}


class OutputPass(ExtraPass):
    """An output pass drives the engine itself, and shares no work with other passes."""

    @abstractmethod
    def run(self, engine: "Engine", requests: Sequence[Request]) -> list[Row]:
        """Return a row for each request, in order. The requests carry their outputs' `token_ids`."""


class Question(NamedTuple):
    """A question is put to the model as the next turn of the conversation, after its output."""

    text: str
    reply_start: str
    """The words that the model's reply is begun with."""


class FollowUpPass(ExtraPass):
    """A follow-up pass continues from the prompt's KV cache. All follow-up passes share one prefill."""

    question: ClassVar[Question | None] = None

    @abstractmethod
    def compute(self, batch: "FollowUpBatch") -> list[Row]:
        """Return the pass's columns, as tensors, for each example of the batch."""


class NliModel(NamedTuple):
    """A natural language inference (NLI) model is named by a hub name or a folder, and a revision."""

    name: str
    revision: str


@dataclass(frozen=True)
class NliPass(ExtraPass):
    """An NLI pass runs a natural language inference model on the texts that the `samples` pass drew."""

    nli_model: NliModel

    keyed_on = "samples"

    @property
    def recipe(self) -> dict[str, Any]:
        return {"nli": ModelConfig(self.nli_model.name).short_name, "nli_revision": self.nli_model.revision}

    @abstractmethod
    def compute(self, nli: "Nli", examples: Sequence["Statements"]) -> list[Row]:
        """Return the pass's columns for each example."""


def run_passes(
    engine: "Engine",
    requests: Sequence[Request],
    passes: Sequence[ExtraPass],
    samples: list[Row] | None = None,
    seconds: dict[str, float] | None = None,
) -> Iterator[tuple[str, list[Row]]]:
    """Run these passes, and yield each one's name and rows as it ends.

    Args:
        requests: The examples, with their outputs' `token_ids`.
        samples: Stored rows of the `samples` pass. NLI passes need them unless that pass is among `passes`.
        seconds: Each pass's time is added to this, under its name.
    """
    from halu.inference.follow_ups import run_follow_ups
    from halu.inference.stopwatch import charge_time

    seconds = {} if seconds is None else seconds
    if follow_ups := [each for each in passes if isinstance(each, FollowUpPass)]:
        yield from run_follow_ups(engine, requests, follow_ups, seconds).items()
    for output_pass in (each for each in passes if isinstance(each, OutputPass)):
        with charge_time(seconds, [output_pass.name]):
            rows = output_pass.run(engine, requests)
        samples = rows if output_pass.name == "samples" else samples
        yield output_pass.name, rows
    for nli_pass in (each for each in passes if isinstance(each, NliPass)):
        from halu.inference.entailment import run_nli_pass

        assert samples is not None, f"The {nli_pass.name} pass needs the rows of the samples pass."
        yield nli_pass.name, run_nli_pass(engine, requests, samples, nli_pass, seconds)
