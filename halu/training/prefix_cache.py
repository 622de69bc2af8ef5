"""Each example's (prompt, output) pass, run once and kept: on the device, then in host memory, then on disk."""

import tempfile
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from halu.inference.blank import or_line_break
from halu.inference.cache import KeyValues
from halu.inference.engine import Engine, in_batching_order
from halu.inference.interfaces import Request
from halu.inference.prefill import Prefix, append, prefill
from halu.store.rows import Rows

HOST_SHARE_OF_FREE_MEMORY = 0.25
REQUEST_COLUMNS = ["image", "question", "context", "token_ids"]


def requests_of(rows: Rows) -> list[Request]:
    columns = [rows[name] for name in REQUEST_COLUMNS]
    return [
        Request(id, **dict(zip(REQUEST_COLUMNS, values, strict=True)))
        for id, *values in zip(rows.ids, *columns, strict=True)
    ]


def run_prefixes(engine: Engine, rows: Rows) -> list[Prefix]:
    model, requests = engine.model, requests_of(rows)
    if model.takes_shortcuts and model.sharded_by is None:
        by_id = {prefix.id: prefix for prefix in engine.prefill(map(engine.encode, in_batching_order(requests)))}
        prefixes = [by_id[request.id] for request in requests]
    else:
        # Always the same forward calls, whatever the rows, so that ZeRO-3's ranks stay in step.
        prefixes = prefill(model, [engine.encode(request) for request in requests])
    outputs = [or_line_break(model, request.token_ids) for request in requests]
    return [replace(prefix, logits_V=None) for prefix in append(model, prefixes, outputs, logits=False)]


class PrefixCache:
    """Keeps what has been computed for an example, by id, so that no later step or trial computes it again."""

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
        """If one rank lacks a row, all ranks compute, since one that ran alone would hang the others."""
        kept = self.kept.setdefault(kind, {})
        if any_rank(any(id not in kept for id in rows.ids)):
            for id, value in zip(rows.ids, compute(rows), strict=True):
                if id not in kept:
                    kept[id] = self._place(value)
        return [kept[id] for id in rows.ids]

    def _place(self, value: Any) -> Any:
        if isinstance(value, Prefix):
            return replace(value, past=self._place(value.past))
        if isinstance(value, KeyValues):
            return value.map(self._place)
        if not isinstance(value, Tensor):
            return value
        if value.nbytes <= self.device_left:
            self.device_left -= value.nbytes
            return value.clone(memory_format=torch.contiguous_format)
        if value.nbytes <= self.host_left:
            self.host_left -= value.nbytes
            return value.contiguous().cpu()
        file = Path(self.folder.name) / uuid.uuid4().hex
        # Written, not mapped and filled, so that a full disk is an error rather than a bus fault.
        file.write_bytes(value.contiguous().cpu().view(torch.uint8).numpy().data)
        return torch.from_file(str(file), size=value.numel(), dtype=value.dtype).view(value.shape)
