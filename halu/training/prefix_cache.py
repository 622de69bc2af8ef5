"""This module runs each training example's prompt and output, and keeps the KV caches that fit in memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halu.inference.batching import in_batching_order
from halu.inference.blank import or_line_break
from halu.inference.continuation import append
from halu.inference.engine import Engine
from halu.inference.interfaces import Request
from halu.inference.prefill import Prefix, prefill
from halu.store.rows import Rows
from halu.training.host_memory import free_share_after

# These kinds of value are prefixes, which hold a KV cache. Any other kind is a tensor of hidden states.
PREFIX_KINDS = ("prefix", "prompt")
# A value enters host memory only if this share of it stays free. States are far smaller, so prefixes leave them room.
FREE_AFTER_PREFIX, FREE_AFTER_STATES = 0.25, 0.1
REQUEST_COLUMNS = ["image", "question", "context", "token_ids"]


def requests_of(rows: Rows) -> list[Request]:
    """Return a request for each row, from the columns in `REQUEST_COLUMNS`."""
    columns = [rows[name] for name in REQUEST_COLUMNS]
    return [
        Request(id, **dict(zip(REQUEST_COLUMNS, values, strict=True)))
        for id, *values in zip(rows.ids, *columns, strict=True)
    ]


def run_prefixes(engine: Engine, rows: Rows) -> list[Prefix]:
    """Run each row's prompt and stored output, and return the prefixes, in the rows' order."""
    model, requests = engine.model, requests_of(rows)
    if model.sharded_by is None:
        by_id = {prefix.id: prefix for prefix in engine.prefill(map(engine.encode, in_batching_order(requests)))}
        prefixes = [by_id[request.id] for request in requests]
    else:
        # ZeRO-3's ranks must make the same forward calls whatever their rows are, so no prefix is shared.
        prefixes = prefill(model, [engine.encode(request) for request in requests])
    outputs = [or_line_break(model, request.token_ids) for request in requests]
    return [replace(prefix, logits_V=None) for prefix in append(model, prefixes, outputs, logits=False)]


class PrefixCache:
    """The prefix cache keeps what was computed for each example, so that later steps and trials can use it.

    Values stay on the device until they fill `budget_bytes`, and then go to host memory while the node has enough free.
    That is measured for each value, so the workers of a node share one bound. The rest are computed again at each use,
    which on a GPU is faster than reading them from a disk. Nothing is evicted, since an epoch uses every row once.
    """

    def __init__(self, engine: Engine, budget_bytes: float) -> None:
        self.engine = engine
        self.device_left = budget_bytes
        self.kept: dict[str, dict[str, Any]] = {}

    def get(
        self, kind: str, rows: Rows, compute: Callable[[Rows], Sequence[Any]], gather: Callable[[int], list[int]]
    ) -> list[Any]:
        """Return a value for each row, and call `compute` for those that are not cached.

        Args:
            kind: A name for what `compute` returns. Each kind is cached separately.
            rows: The examples.
            compute: A function that returns a value for each row that it is given. For `PREFIX_KINDS` it is given one
                row at a time, and for other kinds all of `rows`.
            gather: A function that returns its argument from every rank. All ranks call `compute` equally often, since
                a rank that ran a sharded model alone would hang.
        """
        kept = self.kept.setdefault(kind, {})
        found = {id: kept[id] for id in rows.ids if id in kept}
        missing = [at for at, id in enumerate(rows.ids) if id not in found]
        most = max(gather(len(missing)))
        if kind in PREFIX_KINDS:
            # Rounding depends on a row's batch. A row that runs alone gets the same bits whenever it is computed.
            parts = [rows.take([at]) for at in missing + [0] * (most - len(missing))]
        else:
            parts = [rows] if most else []
        for part in parts:
            for id, value in zip(part.ids, compute(part), strict=True):
                if id not in found:
                    found[id] = value
                    if (copy := self._copy_to_keep(value)) is not None:
                        found[id] = kept[id] = copy
        return [found[id] for id in rows.ids]

    def _copy_to_keep(self, value: Prefix | Tensor) -> Prefix | Tensor | None:
        """Return a copy of `value` on the device or in host memory, or None if neither has room for it."""
        is_prefix, on_gpu = isinstance(value, Prefix), self.engine.on_gpu
        nbytes = value.past.nbytes if isinstance(value, Prefix) else value.nbytes
        host_has_room = free_share_after(nbytes) >= (FREE_AFTER_PREFIX if is_prefix else FREE_AFTER_STATES)
        # On a CPU the device's memory is the host's, so a prefix must be within both bounds.
        on_device = nbytes <= self.device_left and (on_gpu or host_has_room)
        if on_device:
            self.device_left -= nbytes
        elif not host_has_room or (is_prefix and not on_gpu):
            return None

        def copy(tensor: Tensor) -> Tensor:
            # A view would keep its whole batch alive.
            return tensor.to(tensor.device if on_device else "cpu", copy=True, memory_format=torch.contiguous_format)

        return replace(value, past=value.past.map(copy)) if isinstance(value, Prefix) else copy(value)
