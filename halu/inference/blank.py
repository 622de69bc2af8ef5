"""This module makes stand-ins for a prefix or an output that has no tokens."""

from collections.abc import Sequence

import torch

from halu.inference.cache import KeyValues
from halu.inference.prefill import Prefix
from halu.models.model import Model


def empty_prefix(model: Model) -> Prefix:
    """Return a prefix with no tokens, so that text added to it runs from the first position.

    Its KV cache is one empty tensor, which broadcasts to every layer's heads.
    """
    nothing = torch.zeros(1, 1, 0, 1, dtype=model.dtype, device=model.device)
    return Prefix("", KeyValues((nothing,), ((0, 0),) * 2 * len(model.layers)), 0)


def or_line_break(model: Model, ids: Sequence[int] | None) -> list[int]:
    """Return these token ids, or a line break's id if there are none, so that there is always a token to run."""
    return list(ids or model.tokenize("\n.")[:1])
