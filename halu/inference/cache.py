"""Key-value caches that hold rows of different lengths, and the masks that go with them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from halu.models.model import Model


@dataclass(frozen=True)
class KeyValues:
    """The keys and values of every layer, stacked so that moving a row is one copy rather than 80.

    Each bank is [tensors, ..., heads, length, head size]. There is one unless devices or head sizes differ.
    """

    banks: tuple[Tensor, ...]
    places: tuple[tuple[int, int], ...]
    """The bank and index of layer 0's keys, its values, layer 1's keys, and so on."""

    @staticmethod
    def stack(layers: Sequence[tuple[Tensor, Tensor]]) -> "KeyValues":
        kinds: dict[Any, list[Tensor]] = {}
        places = []
        for tensor in (tensor for pair in layers for tensor in pair):
            kind = (tensor.device, tensor.shape)
            kinds.setdefault(kind, []).append(tensor)
            places.append((list(kinds).index(kind), len(kinds[kind]) - 1))
        return KeyValues(tuple(torch.stack(tensors) for tensors in kinds.values()), tuple(places))

    def layer(self, index: int) -> list[Tensor]:
        return [self.banks[bank][at] for bank, at in self.places[2 * index : 2 * index + 2]]

    def map(self, change: Callable[[Tensor], Tensor]) -> "KeyValues":
        return KeyValues(tuple(map(change, self.banks)), self.places)

    def row(self, row: int, start: int, stop: int) -> "KeyValues":
        return self.map(lambda bank: bank[:, row, :, start:stop])

    @property
    def length(self) -> int:
        return self.banks[0].shape[-2]

    @property
    def nbytes(self) -> int:
        return sum(bank.nbytes for bank in self.banks)


class _OurCache(Cache):
    """Positions and masks are always passed beside it, so the model has no length to ask for."""

    def __init__(self) -> None:
        super().__init__(layers=[])


class JoinedCache(_OurCache):
    """Several rows' pasts, padded on the left, that new tokens are appended to. Gradients pass through it.

    With `room` it keeps every layer, with space for that many new tokens, which may come in several passes.
    Gradients then do not pass.
    """

    def __init__(self, pasts: Sequence[KeyValues], room: int = 0) -> None:
        super().__init__()
        # Neighbours with one past are filled by one copy.
        starts = [row for row, past in enumerate(pasts) if not row or past is not pasts[row - 1]]
        self.runs = [(slice(a, b), pasts[a]) for a, b in itertools.pairwise([*starts, len(pasts)])]
        self.room = room
        self.width = max(past.length for past in pasts)
        self.kept: list[Any] = []
        self.filled: dict[int, int] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_args: Any, **_kwargs: Any) -> Any:
        sides = (keys, values)
        if not self.room:
            # Its gradient is a slice, where that of an assignment would be a copy of the whole.
            return tuple(torch.cat([self._old(layer, side, new), new], dim=2) for side, new in enumerate(sides))
        if layer == len(self.kept):
            self.kept.append([self._old(layer, side, new) for side, new in enumerate(sides)])
        start = self.filled.get(layer, self.width)
        stop = self.filled[layer] = start + keys.shape[2]
        for kept_BHTD, new_BHQD in zip(self.kept[layer], sides, strict=True):
            kept_BHTD[:, :, start:stop] = new_BHQD
        return tuple(kept_BHTD[:, :, :stop] for kept_BHTD in self.kept[layer])

    def _old(self, layer: int, side: int, new_BHQD: Tensor) -> Tensor:
        rows, heads, _, size = new_BHQD.shape
        old_BHTD = new_BHQD.new_zeros(rows, heads, self.width + self.room, size)
        for sharers, past in self.runs:
            old_BHTD[sharers, :, self.width - past.length : self.width] = past.layer(layer)[side]
        return old_BHTD


class SlotCache(_OurCache):
    """A view of preallocated rows, each of which takes one new token at its own index."""

    def __init__(self, slots: KeyValues, index_B: Tensor, width: int) -> None:
        super().__init__()
        self.slots, self.index_B, self.width = slots, index_B, width

    def update(self, keys: Tensor, values: Tensor, layer: int, *_args: Any, **_kwargs: Any) -> Any:
        views = [slot[: len(self.index_B), :, : self.width] for slot in self.slots.layer(layer)]
        for view_BHTD, new_BH1D in zip(views, (keys, values), strict=True):
            index = self.index_B.to(view_BHTD.device).view(-1, 1, 1, 1).expand_as(new_BH1D)
            view_BHTD.scatter_(2, index, new_BH1D)
        return tuple(views)


def attention_mask(model: Model, first_B: Tensor, index_BQ: Tensor, width: int) -> Any:
    """Let the token at each cache index see its row from `first_B` up to itself, or its sliding window."""
    key_T = torch.arange(width, device=index_BQ.device)
    seen_BQT = (key_T >= first_B[:, None, None]) & (key_T <= index_BQ[..., None])

    def additive(seen_BQT: Tensor) -> Tensor:
        hidden_BQT = torch.full_like(seen_BQT, torch.finfo(model.dtype).min, dtype=model.dtype)
        return hidden_BQT.masked_fill_(seen_BQT, 0)[:, None]

    window = getattr(model.text_config, "sliding_window", None)
    kinds = getattr(model.text_config, "layer_types", None)
    if not window or width <= window or (kinds and "sliding_attention" not in kinds):
        return additive(seen_BQT)
    sliding = additive(seen_BQT & (key_T > index_BQ[..., None] - window))
    return {"full_attention": additive(seen_BQT), "sliding_attention": sliding} if kinds else sliding
