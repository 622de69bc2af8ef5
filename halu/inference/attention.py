"""Attention over a long cache without copying it, as an implementation that transformers can be told to use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from halu.models.model import Model

NAME = "halu_grouped"
# Folding heads into queries repeats the mask, which for a long text is larger than the cache that it spares.
MAX_FOLDED_QUERIES = 256


@contextmanager
def grouped_attention(model: Model) -> Iterator[None]:
    """For passes with a mask, under which transformers repeats the keys and values for every query head."""
    config = model.decoder.config
    stock = config._attn_implementation
    if model.takes_shortcuts:
        config._attn_implementation = NAME
    try:
        yield
    finally:
        config._attn_implementation = stock


def _attend(
    _module: Any, query_BHQD: Tensor, key_BKTD: Tensor, value_BKTD: Tensor, mask_B1QT: Tensor, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """The query heads that share a key head go through as one head with more queries."""
    if query_BHQD.shape[2] > MAX_FOLDED_QUERIES:
        inputs = (query_BHQD, key_BKTD, value_BKTD, mask_B1QT)
        return scaled_dot_product_attention(*inputs, scale=scaling, enable_gqa=True).transpose(1, 2), None
    group = query_BHQD.shape[1] // key_BKTD.shape[1]
    query_BKGD, mask_B1GT = query_BHQD.unflatten(1, (-1, group)).flatten(2, 3), mask_B1QT.repeat(1, 1, group, 1)
    mixed_BKGD = scaled_dot_product_attention(query_BKGD, key_BKTD, value_BKTD, mask_B1GT, scale=scaling)
    return mixed_BKGD.reshape(query_BHQD.shape).transpose(1, 2), None


AttentionInterface.register(NAME, _attend)
