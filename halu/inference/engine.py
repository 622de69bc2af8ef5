"""Examples in, rows of text and taps out, in batches that fit the device."""

import gc
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
import torch

from halu.datasets.images import decode_image
from halu.errors import BadExample, HaluError
from halu.features.columns import depth_of
from halu.features.taps import Trace, after_taps, before_taps, output_layers, to_numpy
from halu.inference.cache import KeyValues
from halu.inference.decode import Job, decode
from halu.inference.forcing import forced_traces
from halu.inference.interfaces import Request, Row
from halu.inference.prefill import Prefix, append, batch_by_tokens, prefill_all
from halu.inference.slots import OwnCaches, Slots
from halu.models.config import Prompting
from halu.models.model import Model, Prompt

ENCODING_THREADS = 4
DRAFTS_AT_ONCE = 32
# The activations of more are too large for malloc to reuse, and page faults then take up to a fifth.
CPU_PHOTO_TOKENS, CPU_TEXT_TOKENS = 192, 1024
# Of free memory, for the decoding cache. A host has other workers, and kills one that takes too much.
GPU_SHARE, HOST_SHARE = 0.6, 0.2


class Engine:
    """halu's own `OutputGenerator` and `StateReader`: a transformers model with continuous batching."""

    def __init__(self, model: Model, prompting: Prompting, batch_size: int | None = None) -> None:
        self.model, self.prompting = model, prompting
        self.on_gpu = model.device.type == "cuda"
        self.batch_size = batch_size or (256 if self.on_gpu else 64)
        self.prefill_tokens = 8192 if self.on_gpu else 512 if model.family.sees_images else 2048
        self.slots: Slots | OwnCaches | None = None
        self.max_rows_in_flight: int | None = None
        """A further limit on the decoding batch, which bounds the work that a kill can lose."""

    def answer(self, requests: Sequence[Request], groups: Collection[str] = ()) -> list[Row]:
        """Read the requests that bring an output, and generate for the others."""
        rows = self.generate([request for request in requests if request.output is None], groups)
        return rows + self.read([request for request in requests if request.output is not None], groups)

    def generate(self, requests: Sequence[Request], groups: Collection[str] = ()) -> list[Row]:
        """Return the rows of `generate_outputs` in the requests' order."""
        return _in_order(requests, self.generate_outputs(requests, groups))

    def read(self, requests: Sequence[Request], groups: Collection[str] = ()) -> list[Row]:
        """Return the rows of `read_states` in the requests' order."""
        return _in_order(requests, self.read_states(requests, groups))

    def generate_outputs(self, requests: Sequence[Request], groups: Collection[str] = ()) -> Iterator[Row]:
        """Decode greedily, and yield each row as it finishes, with the tap groups from the same pass."""

        def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
            prefixes = self.prefill(prompts, groups)
            return self.continue_from(prefixes, groups, requests)

        return self.stream(requests, work)

    def read_states(self, requests: Sequence[Request], groups: Collection[str] = ()) -> Iterator[Row]:
        """Yield the rows that generating would have given, for outputs that are supplied, by teacher forcing."""
        by_id = {request.id: request for request in requests}
        outputs: dict[str, list[int]] = {}

        def note_output(prompt: Prompt) -> Prompt:
            outputs[prompt.id] = self.output_ids(by_id[prompt.id], prompt)
            return prompt

        def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
            prefixes = self.prefill(map(note_output, prompts), groups)
            # Each output token costs a row of logits, and each cached one a fraction of that.
            for batch in batch_by_tokens(
                prefixes, lambda p: len(outputs[p.id]) + p.next_position // 8, self.prefill_tokens
            ):
                for row in self.teacher_force(batch, [outputs[prefix.id] for prefix in batch], groups):
                    # A tokenizer may not give back all that it was given, and labels judge what was written.
                    given = by_id[row["id"]].output
                    yield row | {"text": given.strip()} if given is not None and "text" in row else row

        return self.stream(requests, work)

    def prompt_features(self, requests: Sequence[Request], groups: Collection[str]) -> list[Row]:
        """Only the taps that come before generation, running no layer past the deepest of them."""
        depth = depth_of(groups, self.model.n_layers)

        def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
            for prefix in self.prefill(prompts, groups, depth):
                yield checked_row(prefix.id, before_taps(prefix.states, prefix.logits_V, groups))

        return self.run(requests, work)

    def prefill(
        self, prompts: Iterable[Prompt], groups: Collection[str] = (), depth: int | None = None
    ) -> Iterator[Prefix]:
        on_cpu = CPU_PHOTO_TOKENS if self.model.family.sees_images else CPU_TEXT_TOKENS
        tokens = self.prefill_tokens if self.on_gpu else min(self.prefill_tokens, on_cpu)
        return prefill_all(self.model, prompts, tokens, groups, depth)

    def continue_from(
        self, prefixes: Iterable[Prefix], groups: Collection[str], requests: Sequence[Request]
    ) -> Iterator[Row]:
        """Generate after the prefixes of some of these requests, which were filled for these groups."""
        most = self.prompting.max_new_tokens
        limits = {request.id: min(request.limit or most, most) for request in requests}
        jobs = (Job(self._tag(prefix, groups), prefix, limits[prefix.id]) for prefix in prefixes)
        for tag, trace in self.decode(jobs, len(requests), *output_layers(self.model, groups)):
            yield self._row(tag, trace, groups)

    def drafts(
        self, prompts: Iterable[Prompt], groups: Collection[str], requests: Sequence[Request]
    ) -> Iterator[list[tuple[Prefix, Row]]]:
        """Generated rows, a few at a time, each with its prompt's prefix, from which it can be decoded again."""
        waiting = self.prefill(prompts, groups)
        while prefixes := {p.id: p for p in itertools.islice(waiting, min(DRAFTS_AT_ONCE, self.batch_size))}:
            yield [(prefixes[row["id"]], row) for row in self.continue_from(prefixes.values(), groups, requests)]

    def resume(
        self, prefixes: Sequence[Prefix], starts: Sequence[list[int]], barred: Sequence[Collection[int]] = ()
    ) -> list[list[int]]:
        """The outputs that begin with these tokens, and after them use none that is barred."""
        limit = self.prompting.max_new_tokens
        jobs = [
            Job(at, p, limit, forced=starts[at], barred=barred[at] if barred else ()) for at, p in enumerate(prefixes)
        ]
        if self.model.batchable and (begun := [job for job in jobs if job.forced]):
            longer = append(self.model, [job.prefix for job in begun], [job.forced for job in begun])
            for job, prefix in zip(begun, longer, strict=True):
                job.prefix, job.limit, job.forced = prefix, limit - len(job.forced), ()
        traces = dict(self.decode(jobs, len(jobs)))
        return [start[: limit - job.limit] + traces[job.tag].ids for start, job in zip(starts, jobs, strict=True)]

    def teacher_force(self, prefixes: list[Prefix], ids: list[list[int]], groups: Collection[str]) -> list[Row]:
        """The rows that `continue_from` would give, had it chosen these tokens."""
        traces = self._teacher_force(prefixes, ids, groups)
        return [self._row(self._tag(p, groups), trace, groups) for p, trace in zip(prefixes, traces, strict=True)]

    def decode(
        self, jobs: Iterable[Job], count: int, layers: Sequence[int] = (), every_token: Sequence[int] = ()
    ) -> Iterator[tuple[Any, Trace]]:
        jobs = iter(jobs)
        if (first := next(jobs, None)) is None:
            return
        slots = self._slots_for(first, count)
        # The name is dropped so that it does not hold a batch's cache to the end.
        jobs, first = itertools.chain(iter([first]), jobs), None
        yield from decode(slots, jobs, self.stop_ids, layers, every_token)

    @property
    def stop_ids(self) -> frozenset[int]:
        # With no chat format, nothing ends an answer but the end of its line.
        rambles = not self.prompting.task.takes_image and not self.model.tokenizer.chat_template
        return self.model.stop_ids | self.model.newline_ids if rambles else self.model.stop_ids

    def encode(self, request: Request) -> Prompt:
        """Raises BadExample."""
        if request.image is None and self.prompting.task.takes_image:
            raise BadExample("it has no image")
        image = None if request.image is None else decode_image(request.image)
        if request.token_ids is not None:
            room = len(request.token_ids)
        elif request.output is not None:
            room = len(self.model.tokenize(request.output)) + 1
        else:
            room = self.prompting.max_new_tokens
        text = self.prompting.text(request.question, request.context)
        prompt = self.model.encode(request.id, text, image, self.prompting.reply(request.question), room)
        prompt.shares = request.image or request.context or self.prompting.prompt
        return prompt

    def output_ids(self, request: Request, prompt: Prompt) -> list[int]:
        if request.token_ids is not None:
            return list(request.token_ids)
        last = self.model.tokenizer.decode(prompt.ids[-1:])[-1:]
        return self.model.tokenize((request.output or "").strip(), after=last or "\n")

    def run(self, requests: Sequence[Request], work: Callable[[Iterable[Prompt]], Iterator[Row]]) -> list[Row]:
        """Return the rows of `stream` in the requests' order."""
        return _in_order(requests, self.stream(requests, work))

    def stream(self, requests: Sequence[Request], work: Callable[[Iterable[Prompt]], Iterator[Row]]) -> Iterator[Row]:
        """Give `work` the encoded prompts and yield its rows, and then a row with the error of each bad example.

        When memory runs out, the batch is halved and `work` is called again on the requests that are left.
        """
        errors: dict[str, Row] = {}
        done, order = set[str](), in_batching_order(requests)
        while left := [request for request in order if request.id not in done and request.id not in errors]:
            try:
                for row in work(self._prompts(left, errors)):
                    done.add(row["id"])
                    yield row
                break
            except (MemoryError, RuntimeError) as error:
                if not _is_out_of_memory(error):
                    raise
                if self.batch_size == 1 and self.prefill_tokens == 1:
                    raise HaluError(f"out of memory on a single example: {error}") from error
            self._halve()
        yield from errors.values()

    def _halve(self) -> None:
        self.batch_size = max(1, (self.slots.size if self.slots else self.batch_size) // 2)
        self.prefill_tokens = max(1, self.prefill_tokens // 2)
        self.slots = None
        gc.collect()
        torch.cuda.empty_cache()

    def _prompts(self, requests: Sequence[Request], errors: dict[str, Row]) -> Iterator[Prompt]:
        def attempt(request: Request) -> Prompt | None:
            try:
                return self.encode(request)
            except BadExample as error:
                errors[request.id] = {"id": request.id, "error": str(error)}
                return None

        ahead = self.on_gpu and self.model.family.sees_images
        return filter(None, _map_ahead(attempt, requests) if ahead else map(attempt, requests))

    def _slots_for(self, first: Job, count: int) -> Slots | OwnCaches:
        if not self.model.batchable:
            return OwnCaches(self.model, 1)
        if self.slots is None:
            past = first.prefix.past
            row_bytes = past.nbytes / past.length * (past.length + max(first.limit, self.prompting.max_new_tokens) + 64)
            self.batch_size = max(1, min(self.batch_size, int(_room_for(past) / row_bytes)))
        most = min(self.batch_size, self.max_rows_in_flight or self.batch_size)
        size = min(most, count)
        if self.slots is None or not size <= self.slots.size <= most:
            self.slots = Slots(self.model, size, self.prompting.max_new_tokens)
        return self.slots

    @torch.no_grad()
    def _teacher_force(self, prefixes: list[Prefix], ids: list[list[int]], groups: Collection[str]) -> list[Trace]:
        layers, every_token = output_layers(self.model, groups)
        if not self.model.batchable:
            jobs = [Job(None, prefix, len(row), forced=row) for prefix, row in zip(prefixes, ids, strict=True)]
            return [trace for job in jobs for _, trace in self.decode([job], 1, layers, every_token)]
        logits = "logits" in groups
        return forced_traces(self.model, prefixes, ids, layers, every_token, logits, self.prefill_tokens)

    @staticmethod
    def _tag(prefix: Prefix, groups: Collection[str]) -> Any:
        """What a row needs of its prefix when it finishes. It does not hold on to the cache."""
        return prefix.id, prefix.states, before_taps(prefix.states, prefix.logits_V, groups)

    @torch.no_grad()
    def _row(self, tag: Any, trace: Trace, groups: Collection[str]) -> Row:
        id, states, before = tag
        if len(trace.logprobs) and math.isnan(trace.logprobs[-1]):
            return {
                "id": id,
                "error": "the logits are not finite: the model overflowed. Try model.dtype=bfloat16",
            }
        text, ends = self.model.detokenize(trace.ids)
        output = {"text": text, "token_ids": trace.ids, "token_ends": ends, "truncated": trace.truncated}
        return checked_row(id, output | before | after_taps(self.model, states, trace, groups))


def _in_order(requests: Sequence[Request], rows: Iterable[Row]) -> list[Row]:
    by_id = {row["id"]: row for row in rows}
    return [by_id[request.id] for request in requests]


def in_batching_order(requests: Iterable[Request]) -> list[Request]:
    """Sharers side by side, and the longest first, so that batches have little padding and the cache is sized once."""
    return sorted(
        requests, key=lambda r: (-len(r.context or ""), r.context or "", hash(r.image), -len(r.question or ""))
    )


def checked_row(id: str, columns: dict[str, Any]) -> Row:
    try:
        return {"id": id, **to_numpy(columns)}
    except BadExample as error:
        return {"id": id, "error": str(error)}


def _room_for(past: KeyValues) -> float:
    torch.cuda.empty_cache()
    on_gpus = sum(torch.cuda.mem_get_info(device)[0] for device in {b.device for b in past.banks if b.is_cuda})
    return GPU_SHARE * on_gpus or HOST_SHARE * psutil.virtual_memory().available


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _map_ahead(function: Callable[[Any], Any], items: Sequence[Any], ahead: int = 32) -> Iterator[Any]:
    """`map`, with threads that keep a bounded lead, so that images are ready when the GPU wants them."""
    with ThreadPoolExecutor(ENCODING_THREADS) as pool:
        pending = deque(pool.submit(function, item) for item in items[:ahead])
        for item in items[ahead:]:
            pending.append(pool.submit(function, item))
            yield pending.popleft().result()
        yield from (future.result() for future in pending)
