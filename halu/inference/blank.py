"""Stand-ins for a prefix or an output that has no tokens."""

from collections.abc import Sequence

import torch

from halu.inference.cache import KeyValues
from halu.inference.prefill import Prefix
from halu.models.model import Model


def empty_prefix(model: Model) -> Prefix:
    """Extending it runs text from the first position. Its one tensor broadcasts to every layer's heads."""
    nothing = torch.zeros(1, 1, 0, 1, dtype=model.dtype, device=model.device)
    return Prefix("", KeyValues((nothing,), ((0, 0),) * 2 * len(model.layers)), 0)


def or_line_break(model: Model, ids: Sequence[int] | None) -> list[int]:
    return list(ids or model.tokenize("\n.")[:1])
