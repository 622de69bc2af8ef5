"""The rows being decoded, and one forward step over them. Active rows always fill the first slots."""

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

WIDTH_STEP, CPU_WIDTH_STEP = 64, 16
ROW_STEP = 8

Step = tuple[Tensor, Tensor]
"""The next logits [rows, vocabulary], and the new tokens' states [layers, rows, hidden]."""


class Slots:
    """A preallocated cache. On a GPU each shape of step is captured once as a CUDA graph, and replayed."""

    def __init__(self, model: Model, size: int, usual_room: int) -> None:
        self.model, self.size, self.usual_room = model, size, usual_room
        one_gpu = model.device.type == "cuda" and len({p.device for p in model.module.parameters()}) == 1
        self.graphed = (
            one_gpu and model.is_plain and model.text_config.rope_parameters["rope_type"] not in ("dynamic", "longrope")
        )
        self.graphs: dict[Any, tuple[torch.cuda.CUDAGraph, Tensor, Step]] = {}
        self.stream: Any = torch.cuda.Stream() if self.graphed else None
        self.cache: KeyValues | None = None
        self.lengths, self.positions = [0] * size, [0] * size

    def put(self, slot: int, prefix: Prefix, room: int) -> None:
        past = prefix.past
        if self.cache is None or self.cache.length < past.length + room:
            self._grow(past, past.length + max(room, self.usual_room))
        assert self.cache is not None
        for bank, new in zip(self.cache.banks, past.banks, strict=True):
            bank[:, slot, :, : past.length] = new
        self.lengths[slot], self.positions[slot] = past.length, prefix.next_position

    def move(self, source: int, target: int) -> None:
        assert self.cache is not None
        length = self.lengths[source]
        for bank in self.cache.banks:
            bank[:, target, :, :length] = bank[:, source, :, :length]
        self.lengths[target], self.positions[target] = length, self.positions[source]

    def clear(self, slot: int) -> None:
        """Wipe a row that overflowed: a mask hides the next row from old numbers, but not from a NaN."""
        assert self.cache is not None
        for bank in self.cache.banks:
            bank[:, slot] = 0

    def step(self, tokens: list[int], layers: Sequence[int]) -> Step:
        rows = len(tokens)
        inputs_3B = torch.tensor([tokens, self.lengths[:rows], self.positions[:rows]])
        for slot in range(rows):
            self.lengths[slot] += 1
            self.positions[slot] += 1
        width = max(self.lengths[:rows])
        if not self.graphed:
            return self._forward(inputs_3B.to(self.model.device), width, layers)
        # Spare rows write token 0 at the start of free slots.
        padded = min(_round_up(rows, max(ROW_STEP, self.size // 8)), self.size)
        graph, static_3B, (logits_BV, states_KBD) = self._graph(padded, _round_up(width, WIDTH_STEP), layers, inputs_3B)
        static_3B.copy_(torch.nn.functional.pad(inputs_3B, (0, padded - rows)))
        graph.replay()
        return logits_BV[:rows], states_KBD[:, :rows]

    def _forward(self, inputs_3B: Tensor, width: int, layers: Sequence[int]) -> Step:
        assert self.cache is not None
        tokens_B, index_B, positions_B = inputs_3B
        inputs = {
            "input_ids": tokens_B[:, None],
            "position_ids": positions_B[:, None],
            "attention_mask": attention_mask(self.model, torch.zeros_like(index_B), index_B[:, None], width),
            self.model.cache_argument: SlotCache(self.cache, index_B, width),
        }
        return _step(self.model, inputs, layers)

    def _graph(self, rows: int, width: int, layers: Sequence[int], inputs_3B: Tensor) -> Any:
        key = (rows, width, tuple(layers))
        if key not in self.graphs:
            static_3B = torch.nn.functional.pad(inputs_3B, (0, rows - inputs_3B.shape[1])).to(self.model.device)
            # Libraries set themselves up on first use, which cannot be captured. A step can be run twice.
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
        old, width = self.cache, _round_up(width, WIDTH_STEP if self.model.device.type == "cuda" else CPU_WIDTH_STEP)
        self.graphs.clear()
        self.cache = like.map(lambda bank: bank.new_zeros(len(bank), self.size, bank.shape[1], width, bank.shape[3]))
        if old is not None:
            for bank, was in zip(self.cache.banks, old.banks, strict=True):
                bank[..., : old.length, :] = was


class OwnCaches:
    """The same for a model that is not batchable: each row keeps the model's own cache, and runs alone."""

    def __init__(self, model: Model, size: int) -> None:
        self.model, self.size = model, size
        self.carried: dict[int, dict[str, Any]] = {}

    def put(self, slot: int, prefix: Prefix, room: int) -> None:
        self.carried[slot] = copy.deepcopy(prefix.past)

    def move(self, source: int, target: int) -> None:
        self.carried[target] = self.carried.pop(source)

    def clear(self, slot: int) -> None:
        pass

    def step(self, tokens: list[int], layers: Sequence[int]) -> Step:
        steps = [
            _step(
                self.model,
                {"input_ids": torch.tensor([[token]], device=self.model.device)} | self.carried[slot],
                layers,
            )
            for slot, token in enumerate(tokens)
        ]
        return torch.cat([step[0] for step in steps]), torch.cat([step[1] for step in steps], dim=1)


def _step(model: Model, inputs: dict[str, Any], layers: Sequence[int]) -> Step:
    only = torch.zeros(1, dtype=torch.long, device=model.device)
    with record(model, layers) as seen:
        logits_BV = model.family.proceed(model, inputs | {"use_cache": True}, only)[:, 0].to(model.device)
    states = [seen.states_BLD[layer][:, 0] for layer in layers]
    return logits_BV, torch.stack(states) if states else logits_BV.new_zeros(0, len(logits_BV), 0)


def _round_up(value: int, step: int) -> int:
    return math.ceil(value / step) * step
