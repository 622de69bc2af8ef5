"""`opening` is `fusion` on a caption's first tokens, so that a risky caption can be stopped long before it ends."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from halu.detectors.base import Detector, ForCaptions, select_prefix
from halu.detectors.fusion import Fusion
from halu.detectors.objects import Objects
from halu.errors import HaluError
from halu.features.columns import parse
from halu.store.rows import Rows, Source

PER_TOKEN = ("token_ends", "logprobs", "entropy", "grounding", "output_tokens")
POOLED = {"output_mean": lambda states_TD: states_TD.mean(0), "output_last": lambda states_TD: states_TD[-1]}


@dataclass
class Opening(Fusion, ForCaptions):
    """This detector predicts the whole caption's label from the prompt and the caption's first `tokens` tokens."""

    tokens: int = 16

    name = "opening"
    sides = ("after",)
    spans = Detector.spans

    def __post_init__(self) -> None:
        if not isinstance(self.tokens, int) or self.tokens < 1:
            raise HaluError(f"opening's tokens is a whole number, at least 1. Correct the value {self.tokens!r}.")

    @property
    def reads_tokens(self) -> int:
        return self.tokens

    def needs(self) -> list[str]:
        return list(dict.fromkeys(map(_stored_column, super().needs())))

    def fit_all(self, rows: Rows) -> np.ndarray:
        return super().fit_all(self._truncated(rows))

    def score(self, rows: Rows) -> np.ndarray:
        return super().score(self._truncated(rows))

    def _truncated(self, rows: Rows) -> Rows:
        """Return the rows as they would be if every output had stopped after `tokens` tokens."""
        return replace(rows, source=_FirstTokens(rows.source, self.tokens, self.setup.model_info.hidden))

    def _columns_by_tap(self) -> dict[str, list[str]]:
        # Only one layer's states are stored for every token.
        return super()._columns_by_tap() | {tap: [f"{tap}_{self.setup.model_info.upper}"] for tap in POOLED}

    def _members(self) -> dict[str, Detector]:
        """Return `objects` twice: for what the model may go on to invent, and for what the opening has named."""
        sides = () if Objects.unsupported_reason(self.setup) else Objects.sides
        return {when: _Hazard(replace(self.setup, when=when), select_prefix(when, self.weights)) for when in sides}


class _Hazard(Objects):
    """This is `objects`, with its score as -log P(no object is invented).

    On this scale an opening with a safe mention lies near one with no mention, though their log odds are far apart.
    """

    def fit_all(self, rows: Rows) -> np.ndarray:
        return np.logaddexp(0, super().fit_all(rows))

    def score(self, rows: Rows) -> np.ndarray:
        return np.logaddexp(0, super().score(rows))


@dataclass
class _FirstTokens:
    """This source gives another's columns as they would be if every output had stopped after `count` tokens."""

    whole: Source
    count: int
    hidden: int

    def values(self, column: str, ids: Sequence[str]) -> list[Any]:
        if parse(column)[0] not in ("text", *PER_TOKEN, *POOLED):
            return self.whole.values(column, ids)
        by_id = dict(self.stream(column, ids))
        return [by_id[id] for id in ids]

    def stream(self, column: str, ids: Sequence[str]) -> Iterable[tuple[str, Any]]:
        tap, values = parse(column)[0], self.whole.stream(_stored_column(column), ids)
        if tap == "text":
            ends = dict(self.stream("token_ends", ids))
            return ((id, text and text[: max(ends[id], default=0)]) for id, text in values)
        if tap in POOLED:
            return ((id, POOLED[tap](x) if len(x) else np.zeros(self.hidden)) for id, x in self._first_tokens(values))
        return self._first_tokens(values) if tap in PER_TOKEN else values

    def _first_tokens(self, values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Cut each example's per-token values to the first `count`."""
        # A bad example has no value. A copy lets the rest of a shard's tokens be freed.
        return ((id, [] if value is None else value[: self.count].copy()) for id, value in values)


def _stored_column(column: str) -> str:
    """Return the stored column that a truncated column is computed from. Pooled states need per-token ones."""
    tap, layer = parse(column)
    return f"output_tokens_{layer}" if tap in POOLED else column
