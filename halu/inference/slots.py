"""This module holds the KV caches of the rows being decoded, and runs one decoding step over them.

Each row has a slot, and the active rows always fill the first slots.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halu.features.hooks import record
from halu.inference.cache import KeyValues, SlotCache, attention_mask
from halu.inference.prefill import Prefix
from halu.models.model import Model

# The cache's width, and a CUDA graph's rows, are rounded up to these steps, so that few sizes occur.
WIDTH_STEP, CPU_WIDTH_STEP = 64, 16
ROW_STEP = 8
# These decoders have no control flow that depends on the data, so a CUDA graph can replay their steps.
CUDA_GRAPH_DECODERS = ("llama", "mistral", "qwen2", "qwen2_5_vl_text")

Step = tuple[Tensor, Tensor]
"""A step returns the next logits [rows, vocabulary], and the new tokens' states [layers, rows, hidden]."""


class Slots:
    """This class is a preallocated KV cache of `size` slots, for continuous batching.

    On a single GPU, each size of step is captured once as a CUDA graph and then replayed.
    """

    def __init__(self, model: Model, size: int, max_new_tokens: int) -> None:
        self.model, self.size, self.max_new_tokens = model, size, max_new_tokens
        one_gpu = model.device.type == "cuda" and len({p.device for p in model.module.parameters()}) == 1
        self.graphed = (
            one_gpu
            and model.text_config.model_type in CUDA_GRAPH_DECODERS
            and model.text_config.rope_parameters["rope_type"] not in ("dynamic", "longrope")
        )
        self.graphs: dict[Any, tuple[torch.cuda.CUDAGraph, Tensor, Step]] = {}
        self.stream: Any = torch.cuda.Stream() if self.graphed else None
        self.cache: KeyValues | None = None
        self.lengths, self.positions = [0] * size, [0] * size

    def put(self, slot: int, prefix: Prefix, room: int) -> None:
        """Copy a prefix's KV cache into a slot, and make sure that `room` more tokens fit after it."""
        past = prefix.past
        if self.cache is None or self.cache.length < past.length + room:
            self._grow(past, past.length + max(room, self.max_new_tokens))
        assert self.cache is not None
        for bank, new in zip(self.cache.banks, past.banks, strict=True):
            bank[:, slot, :, : past.length] = new
        self.lengths[slot], self.positions[slot] = past.length, prefix.next_position

    def move(self, source: int, target: int) -> None:
        """Move the row in slot `source` to slot `target`."""
        assert self.cache is not None
        length = self.lengths[source]
        for bank in self.cache.banks:
            bank[:, target, :, :length] = bank[:, source, :, :length]
        self.lengths[target], self.positions[target] = length, self.positions[source]

    def clear(self, slot: int) -> None:
        """Zero the slot of a row that overflowed, since a mask hides stale numbers from the next row but not a NaN."""
        assert self.cache is not None
        for bank in self.cache.banks:
            bank[:, slot] = 0

    def step(self, tokens: list[int], layers: Sequence[int]) -> Step:
        """Run one new token for each active row, and return the next logits and the hidden states at `layers`."""
        rows = len(tokens)
        inputs_3B = torch.tensor([tokens, self.lengths[:rows], self.positions[:rows]])
        for slot in range(rows):
            self.lengths[slot] += 1
            self.positions[slot] += 1
        width = max(self.lengths[:rows])
        if not self.graphed:
            return self._forward(inputs_3B.to(self.model.device), width, layers)
        # The rows that pad the graph's batch write token 0 at the start of free slots, which does no harm.
        padded = min(_round_up(rows, max(ROW_STEP, self.size // 8)), self.size)
        graph, static_3B, (logits_BV, states_KBD) = self._graph(padded, _round_up(width, WIDTH_STEP), layers, inputs_3B)
        static_3B.copy_(torch.nn.functional.pad(inputs_3B, (0, padded - rows)))
        graph.replay()
        return logits_BV[:rows], states_KBD[:, :rows]

    def _forward(self, inputs_3B: Tensor, width: int, layers: Sequence[int]) -> Step:
        """Run one step over the cache's first `width` positions. `inputs_3B` holds tokens, indices and positions."""
        assert self.cache is not None
        tokens_B, index_B, positions_B = inputs_3B
        inputs = {
            "input_ids": tokens_B[:, None],
            "position_ids": positions_B[:, None],
            "attention_mask": attention_mask(self.model, torch.zeros_like(index_B), index_B[:, None], width),
            self.model.cache_argument: SlotCache(self.cache, index_B, width),
        }
        return _forward_one_token(self.model, inputs, layers)

    def _graph(self, rows: int, width: int, layers: Sequence[int], inputs_3B: Tensor) -> Any:
        """Return the CUDA graph for a step of this size, with its input and output buffers. It is captured once."""
        key = (rows, width, tuple(layers))
        if key not in self.graphs:
            static_3B = torch.nn.functional.pad(inputs_3B, (0, rows - inputs_3B.shape[1])).to(self.model.device)
            # Libraries set themselves up on first use, which cannot be captured. Repeating a step is safe.
            self._forward(static_3B, width, layers)
            pool = next(iter(self.graphs.values()))[0].pool() if self.graphs else None
            graph, stream = torch.cuda.CUDAGraph(), self.stream
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    outputs = self._forward(static_3B, width, layers)
                finally:
                    graph.capture_end()
            self.graphs[key] = (graph, static_3B, outputs)
        return self.graphs[key]

    def _grow(self, like: KeyValues, width: int) -> None:
        """Reallocate the cache for at least `width` tokens a slot, keeping its content. `like` gives its layout."""
        old, width = self.cache, _round_up(width, WIDTH_STEP if self.model.device.type == "cuda" else CPU_WIDTH_STEP)
        self.graphs.clear()
        self.cache = like.map(lambda bank: bank.new_zeros(len(bank), self.size, bank.shape[1], width, bank.shape[3]))
        if old is not None:
            for bank, was in zip(self.cache.banks, old.banks, strict=True):
                bank[..., : old.length, :] = was


class OwnCaches:
    """This class stands in for `Slots` when a model is not batchable: each row runs alone, on the model's own cache."""

    def __init__(self, model: Model, size: int) -> None:
        self.model, self.size = model, size
        self.carried: dict[int, dict[str, Any]] = {}

    def put(self, slot: int, prefix: Prefix, room: int) -> None:
        """Give a slot its own copy of a prefix's cache, which grows as needed."""
        self.carried[slot] = copy.deepcopy(prefix.past)

    def move(self, source: int, target: int) -> None:
        """Move the row in slot `source` to slot `target`."""
        self.carried[target] = self.carried.pop(source)

    def clear(self, slot: int) -> None:
        """Do nothing, since the next row in this slot brings a cache of its own."""

    def step(self, tokens: list[int], layers: Sequence[int]) -> Step:
        """Run one new token for each row in turn, and return the next logits and the hidden states at `layers`."""
        steps = [
            _forward_one_token(
                self.model,
                {"input_ids": torch.tensor([[token]], device=self.model.device)} | self.carried[slot],
                layers,
            )
            for slot, token in enumerate(tokens)
        ]
        return torch.cat([step[0] for step in steps]), torch.cat([step[1] for step in steps], dim=1)


def _forward_one_token(model: Model, inputs: dict[str, Any], layers: Sequence[int]) -> Step:
    """Run a forward pass of one token a row, and return its logits and its hidden states at `layers`."""
    position_1 = torch.zeros(1, dtype=torch.long, device=model.device)
    with record(model, layers) as seen:
        logits_BV = model.family.proceed(model, inputs | {"use_cache": True}, position_1)[:, 0].to(model.device)
    states = [seen.states_BLD[layer][:, 0] for layer in layers]
    return logits_BV, torch.stack(states) if states else logits_BV.new_zeros(0, len(logits_BV), 0)


def _round_up(value: int, step: int) -> int:
    """Return the smallest multiple of `step` that is at least `value`."""
    return math.ceil(value / step) * step
