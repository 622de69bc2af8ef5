"""This module holds KV caches whose rows differ in length, and builds their attention masks."""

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
    """This class stacks every layer's keys and values, so that moving a row takes one copy and not two a layer.

    Each bank is one stack, of shape [tensors, ..., heads, length, head size]. There is a single bank unless the layers
    differ in device or in head size.
    """

    banks: tuple[Tensor, ...]
    places: tuple[tuple[int, int], ...]
    """The bank and index of layer 0's keys, its values, layer 1's keys, and so on."""

    @staticmethod
    def stack(layers: Sequence[tuple[Tensor, Tensor]]) -> "KeyValues":
        """Stack the (keys, values) pairs of all layers, with one bank for each device and shape."""
        kinds: dict[Any, list[Tensor]] = {}
        places = []
        for tensor in (tensor for pair in layers for tensor in pair):
            kind = (tensor.device, tensor.shape)
            kinds.setdefault(kind, []).append(tensor)
            places.append((list(kinds).index(kind), len(kinds[kind]) - 1))
        return KeyValues(tuple(torch.stack(tensors) for tensors in kinds.values()), tuple(places))

    def layer(self, index: int) -> list[Tensor]:
        """Return views of one layer's keys and values. Layers count from 0 here."""
        return [self.banks[bank][at] for bank, at in self.places[2 * index : 2 * index + 2]]

    def map(self, change: Callable[[Tensor], Tensor]) -> "KeyValues":
        """Return the cache that results from applying `change` to each bank."""
        return KeyValues(tuple(map(change, self.banks)), self.places)

    def row(self, row: int, start: int, stop: int) -> "KeyValues":
        """Return a view of one row of a batched cache, from token `start` up to `stop`."""
        return self.map(lambda bank: bank[:, row, :, start:stop])

    @property
    def length(self) -> int:
        """Return the number of token positions in the cache."""
        return self.banks[0].shape[-2]

    @property
    def nbytes(self) -> int:
        """Return the size of the cache in bytes."""
        return sum(bank.nbytes for bank in self.banks)


class _ExplicitMaskCache(Cache):
    """This transformers cache tracks no length, since halu always passes the positions and the mask with it."""

    def __init__(self) -> None:
        super().__init__(layers=[])


class JoinedCache(_ExplicitMaskCache):
    """This cache joins several rows' KV caches into a left-padded batch, to which new tokens are appended.

    Args:
        pasts: The KV cache of each row.
        room: The number of new tokens to keep, which may arrive over several forward passes. At 0 nothing is kept,
            and only then do gradients pass through the cache.
    """

    def __init__(self, pasts: Sequence[KeyValues], room: int = 0) -> None:
        super().__init__()
        # Neighbouring rows that share a past are filled by a single copy.
        starts = [row for row, past in enumerate(pasts) if not row or past is not pasts[row - 1]]
        self.runs = [(slice(a, b), pasts[a]) for a, b in itertools.pairwise([*starts, len(pasts)])]
        self.room = room
        self.width = max(past.length for past in pasts)
        self.kept: list[Any] = []
        self.filled: dict[int, int] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_args: Any, **_kwargs: Any) -> Any:
        """Append a layer's new keys and values, and return all of that layer's. transformers calls this method."""
        sides = (keys, values)
        if not self.room:
            # The gradient of `cat` is a slice, whereas that of an assignment would copy the whole cache.
            return tuple(
                torch.cat([self._padded_pasts(layer, side, new), new], dim=2) for side, new in enumerate(sides)
            )
        if layer == len(self.kept):
            self.kept.append([self._padded_pasts(layer, side, new) for side, new in enumerate(sides)])
        start = self.filled.get(layer, self.width)
        stop = self.filled[layer] = start + keys.shape[2]
        for kept_BHTD, new_BHQD in zip(self.kept[layer], sides, strict=True):
            kept_BHTD[:, :, start:stop] = new_BHQD
        return tuple(kept_BHTD[:, :, :stop] for kept_BHTD in self.kept[layer])

    def _padded_pasts(self, layer: int, side: int, new_BHQD: Tensor) -> Tensor:
        """Return all rows' cached keys (`side` 0) or values (`side` 1) at a layer, padded on the left, plus `room`."""
        rows, heads, _, size = new_BHQD.shape
        old_BHTD = new_BHQD.new_zeros(rows, heads, self.width + self.room, size)
        for sharers, past in self.runs:
            old_BHTD[sharers, :, self.width - past.length : self.width] = past.layer(layer)[side]
        return old_BHTD


class SlotCache(_ExplicitMaskCache):
    """This cache is a view of preallocated slots for one decoding step, where row b writes at `index_B[b]`."""

    def __init__(self, slots: KeyValues, index_B: Tensor, width: int) -> None:
        super().__init__()
        self.slots, self.index_B, self.width = slots, index_B, width

    def update(self, keys: Tensor, values: Tensor, layer: int, *_args: Any, **_kwargs: Any) -> Any:
        """Write each row's new key and value in place, and return the layer's cache. transformers calls this method."""
        views = [slot[: len(self.index_B), :, : self.width] for slot in self.slots.layer(layer)]
        for view_BHTD, new_BH1D in zip(views, (keys, values), strict=True):
            index = self.index_B.to(view_BHTD.device).view(-1, 1, 1, 1).expand_as(new_BH1D)
            view_BHTD.scatter_(2, index, new_BH1D)
        return tuple(views)


def attention_mask(model: Model, first_B: Tensor, index_BQ: Tensor, width: int) -> Any:
    """Return the additive causal mask for a padded KV cache, or a mask for each layer type if windows differ.

    Args:
        model: The model, which gives the data type and any sliding window.
        first_B: The cache index of each row's first real token.
        index_BQ: The cache index of each new token, which attends from `first_B` up to itself.
        width: The number of positions in the cache, including the new ones.
    """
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
