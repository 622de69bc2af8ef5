"""This module runs each training example's prompt and output once, and keeps the KV cache for later steps."""

import tempfile
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from halu.inference.batching import in_batching_order
from halu.inference.blank import or_line_break
from halu.inference.cache import KeyValues
from halu.inference.continuation import append
from halu.inference.engine import Engine
from halu.inference.interfaces import Request
from halu.inference.prefill import Prefix, prefill
from halu.store.rows import Rows

HOST_SHARE_OF_FREE_MEMORY = 0.25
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
    """The prefix cache keeps what was computed for each example, so that no later step or trial computes it again.

    Tensors stay on the device until they fill `budget_bytes`. Later ones go to host memory, and then to temporary
    files.
    """

    def __init__(self, engine: Engine, budget_bytes: float) -> None:
        self.engine = engine
        self.device_left = budget_bytes
        self.host_left = HOST_SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available if engine.on_gpu else 0
        self.folder = tempfile.TemporaryDirectory(prefix="halu-prefixes-")
        self.kept: dict[str, dict[str, Any]] = {}

    def get(
        self,
        kind: str,
        rows: Rows,
        compute: Callable[[Rows], Sequence[Any]],
        any_rank: Callable[[bool], bool] = bool,
    ) -> list[Any]:
        """Return a value for each row, calling `compute` on all the rows if any is not yet cached.

        Args:
            kind: A name for what `compute` returns. Each kind is cached separately.
            rows: The examples.
            compute: A function that returns a value for each of the rows.
            any_rank: A function that tells whether its argument is true on any rank. All ranks then compute together,
                since a rank that ran a sharded model alone would hang.
        """
        kept = self.kept.setdefault(kind, {})
        if any_rank(any(id not in kept for id in rows.ids)):
            for id, value in zip(rows.ids, compute(rows), strict=True):
                if id not in kept:
                    kept[id] = self._store(value)
        return [kept[id] for id in rows.ids]

    def _store(self, value: Any) -> Any:
        """Return `value` with each tensor copied to the first place with room: the device, host memory or disk."""
        if isinstance(value, Prefix):
            return replace(value, past=self._store(value.past))
        if isinstance(value, KeyValues):
            return value.map(self._store)
        if not isinstance(value, Tensor):
            return value
        if value.nbytes <= self.device_left:
            self.device_left -= value.nbytes
            return value.clone(memory_format=torch.contiguous_format)
        if value.nbytes <= self.host_left:
            self.host_left -= value.nbytes
            return value.contiguous().cpu()
        file = Path(self.folder.name) / uuid.uuid4().hex
        # The file is written before it is mapped, so that a full disk raises an error rather than a bus fault.
        file.write_bytes(value.contiguous().cpu().view(torch.uint8).numpy().data)
        return torch.from_file(str(file), size=value.numel(), dtype=value.dtype).view(value.shape)
