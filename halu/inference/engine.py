"""This module turns requests into rows of text and taps, in batches that fit the device."""

import gc
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from halu.datasets.images import decode_image
from halu.errors import BadExample, HaluError
from halu.features.columns import depth_of
from halu.features.taps import Trace, after_taps, before_taps, output_layers, to_numpy
from halu.inference.batching import batch_by_tokens, in_batching_order
from halu.inference.continuation import append
from halu.inference.decode import Job, decode
from halu.inference.forcing import forced_traces
from halu.inference.interfaces import Request, Row
from halu.inference.memory import cache_budget_bytes, is_out_of_memory
from halu.inference.prefetch import prefetch_map
from halu.inference.prefill import Prefix
from halu.inference.saved_prefixes import SavedPrefixes
from halu.inference.shared_prefixes import prefill_all
from halu.inference.slots import OwnCaches, Slots
from halu.models.config import Prompting
from halu.models.model import Model, Prompt

DRAFTS_AT_ONCE = 32
# A CPU prefills this many tokens at once. Larger activations are not reused by malloc, and cost page faults.
CPU_PHOTO_TOKENS, CPU_TEXT_TOKENS = 192, 1024


class Engine:
    """The engine is halu's own `OutputGenerator` and `StateReader`: a transformers model with continuous batching.

    Args:
        model: The loaded model.
        prompting: How a request becomes a prompt, and how long an output may be.
        batch_size: The most rows to decode at once. It is lowered if their KV cache does not fit the memory.
    """

    def __init__(self, model: Model, prompting: Prompting, batch_size: int | None = None) -> None:
        self.model, self.prompting = model, prompting
        self.on_gpu = model.device.type == "cuda"
        self.batch_size = batch_size or (256 if self.on_gpu else 64)
        self.prefill_tokens = 8192 if self.on_gpu else 512 if model.family.sees_images else 2048
        self.slots: Slots | OwnCaches | None = None
        self.max_rows_in_flight: int | None = None
        """A further limit on the decoding batch, which bounds the work that a kill can lose."""
        self.saved_prefixes: SavedPrefixes | None = None
        """Where `generate_outputs` saves its prefixes, if a kill must not lose them."""

    def answer(self, requests: Sequence[Request], groups: Collection[str] = ()) -> list[Row]:
        """Return rows for the requests without an output, by generating, and then for the others, by reading."""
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
            if self.saved_prefixes:
                prefixes = self.saved_prefixes.read_or_prefill(prompts, lambda unsaved: self.prefill(unsaved, groups))
            else:
                prefixes = self.prefill(prompts, groups)
            return self.continue_from(prefixes, groups, requests)

        return self.stream(requests, work)

    def read_states(self, requests: Sequence[Request], groups: Collection[str] = ()) -> Iterator[Row]:
        """Yield the rows that generating would have given, for outputs that are supplied, by teacher forcing."""
        by_id = {request.id: request for request in requests}
        outputs: dict[str, list[int]] = {}

        def tokenize_output(prompt: Prompt) -> Prompt:
            outputs[prompt.id] = self.output_ids(by_id[prompt.id], prompt)
            return prompt

        def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
            prefixes = self.prefill(map(tokenize_output, prompts), groups)
            # Each output token costs a row of logits, and each cached one a fraction of that.
            for batch in batch_by_tokens(
                prefixes, lambda p: len(outputs[p.id]) + p.next_position // 8, self.prefill_tokens
            ):
                for row in self.teacher_force(batch, [outputs[prefix.id] for prefix in batch], groups):
                    # Tokenising can lose characters, so the row keeps the given text, which is what gets labelled.
                    given = by_id[row["id"]].output
                    yield row | {"text": given.strip()} if given is not None and "text" in row else row

        return self.stream(requests, work)

    def prompt_features(self, requests: Sequence[Request], groups: Collection[str]) -> list[Row]:
        """Return only the taps that are known before generation, running no layer past the deepest of them."""
        depth = depth_of(groups, self.model.n_layers)

        def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
            for prefix in self.prefill(prompts, groups, depth):
                yield checked_row(prefix.id, before_taps(prefix.states, prefix.logits_V, groups))

        return self.run(requests, work)

    def prefill(
        self, prompts: Iterable[Prompt], groups: Collection[str] = (), depth: int | None = None
    ) -> Iterator[Prefix]:
        """Yield a prefix for each prompt, in any order, with the prompt's part of the tap `groups`.

        With `depth`, only that many layers run, and the prefixes cannot be decoded from.
        """
        on_cpu = CPU_PHOTO_TOKENS if self.model.family.sees_images else CPU_TEXT_TOKENS
        tokens = self.prefill_tokens if self.on_gpu else min(self.prefill_tokens, on_cpu)
        return prefill_all(self.model, prompts, tokens, groups, depth)

    def continue_from(
        self, prefixes: Iterable[Prefix], groups: Collection[str], requests: Sequence[Request]
    ) -> Iterator[Row]:
        """Decode greedily after each prefix, and yield each row as it finishes.

        The prefixes must have been prefilled with the same tap `groups`. `requests` gives their token limits.
        """
        most = self.prompting.max_new_tokens
        limits = {request.id: min(request.limit or most, most) for request in requests}
        jobs = (Job(self._prompt_part(prefix, groups), prefix, limits[prefix.id]) for prefix in prefixes)
        for tag, trace in self.decode(jobs, len(requests), *output_layers(self.model, groups)):
            yield self._finished_row(tag, trace, groups)

    def drafts(
        self, prompts: Iterable[Prompt], groups: Collection[str], requests: Sequence[Request]
    ) -> Iterator[list[tuple[Prefix, Row]]]:
        """Yield batches of generated rows, each row with its prompt's prefix, from which `resume` can decode again."""
        waiting = self.prefill(prompts, groups)
        while prefixes := {p.id: p for p in itertools.islice(waiting, min(DRAFTS_AT_ONCE, self.batch_size))}:
            yield [(prefixes[row["id"]], row) for row in self.continue_from(prefixes.values(), groups, requests)]

    def resume(
        self, prefixes: Sequence[Prefix], starts: Sequence[list[int]], barred: Sequence[Collection[int]] = ()
    ) -> list[list[int]]:
        """Decode greedily after each prefix, and return each whole output's token ids.

        Each output begins with its tokens in `starts`, and after them uses none of its tokens in `barred`.
        """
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
        """Return the rows that `continue_from` would have given, had it chosen the tokens `ids`."""
        traces = self._forced_traces(prefixes, ids, groups)
        return [
            self._finished_row(self._prompt_part(p, groups), trace, groups)
            for p, trace in zip(prefixes, traces, strict=True)
        ]

    def decode(
        self, jobs: Iterable[Job], count: int, layers: Sequence[int] = (), every_token: Sequence[int] = ()
    ) -> Iterator[tuple[Any, Trace]]:
        """Decode the jobs, and yield each one's tag and trace as it finishes.

        `count` is the number of jobs, which sizes the batch, since `jobs` may be lazy. A trace keeps the last and mean
        hidden state at `layers`, and each token's at `every_token`.
        """
        jobs = iter(jobs)
        if (first := next(jobs, None)) is None:
            return
        slots = self._slots_for(first, count)
        # Clearing `first` lets the KV cache of its prefill batch be freed before decoding ends.
        jobs, first = itertools.chain(iter([first]), jobs), None
        yield from decode(slots, jobs, self.stop_ids, layers, every_token)

    @property
    def stop_ids(self) -> frozenset[int]:
        """Return the ids of the tokens that end an output under this prompting."""
        # With no chat format, nothing ends an answer but the end of its line.
        stops_at_newline = not self.prompting.task.takes_image and not self.model.tokenizer.chat_template
        return self.model.stop_ids | self.model.newline_ids if stops_at_newline else self.model.stop_ids

    def encode(self, request: Request) -> Prompt:
        """Return a request's prompt, or raise BadExample if it is unusable or leaves no room for its output."""
        if request.image is None and self.prompting.task.takes_image:
            raise BadExample("The task needs an image for this example, but it has no image. Add one.")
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
        """Return the token ids of a request's output: those it brings, or its text tokenised to follow the prompt."""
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
                for row in work(self._encode_all(left, errors)):
                    done.add(row["id"])
                    yield row
                break
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.batch_size == 1 and self.prefill_tokens == 1:
                    raise HaluError(
                        "The model ran out of memory on a single example. Use a smaller model, shorter inputs or a "
                        f"device with more memory. The cause is: {error}"
                    ) from error
            self._halve_batches()
        yield from errors.values()

    def _halve_batches(self) -> None:
        """Halve the decoding batch and the prefill batch, and free the decoding KV cache."""
        self.batch_size = max(1, (self.slots.size if self.slots else self.batch_size) // 2)
        self.prefill_tokens = max(1, self.prefill_tokens // 2)
        self.slots = None
        gc.collect()
        torch.cuda.empty_cache()

    def _encode_all(self, requests: Sequence[Request], errors: dict[str, Row]) -> Iterator[Prompt]:
        """Yield the prompt of each usable request, and put an error row in `errors` for each of the others."""

        def encode_or_record_error(request: Request) -> Prompt | None:
            try:
                return self.encode(request)
            except BadExample as error:
                errors[request.id] = {"id": request.id, "error": str(error)}
                return None

        if not self.model.family.sees_images:
            return filter(None, map(encode_or_record_error, requests))
        return filter(None, prefetch_map(encode_or_record_error, requests, ahead=32 if self.on_gpu else 1))

    def _slots_for(self, first: Job, count: int) -> Slots | OwnCaches:
        """Return a decoding KV cache for `count` jobs, reusing the last one if its size suits.

        The first job's prompt, which is usually the longest, decides how many slots fit the memory.
        """
        if not self.model.batchable:
            return OwnCaches(self.model, 1)
        if self.slots is None:
            past = first.prefix.past
            row_bytes = past.nbytes / past.length * (past.length + max(first.limit, self.prompting.max_new_tokens) + 64)
            self.batch_size = max(1, min(self.batch_size, int(cache_budget_bytes(past) / row_bytes)))
        most = min(self.batch_size, self.max_rows_in_flight or self.batch_size)
        size = min(most, count)
        if self.slots is None or not size <= self.slots.size <= most:
            self.slots = Slots(self.model, size, self.prompting.max_new_tokens)
        return self.slots

    @torch.no_grad()
    def _forced_traces(self, prefixes: list[Prefix], ids: list[list[int]], groups: Collection[str]) -> list[Trace]:
        """Return the trace of each given output. A model that is not batchable is fed one token at a time."""
        layers, every_token = output_layers(self.model, groups)
        if not self.model.batchable:
            jobs = [Job(None, prefix, len(row), forced=row) for prefix, row in zip(prefixes, ids, strict=True)]
            return [trace for job in jobs for _, trace in self.decode([job], 1, layers, every_token)]
        logits = "logits" in groups
        return forced_traces(self.model, prefixes, ids, layers, every_token, logits, self.prefill_tokens)

    @staticmethod
    def _prompt_part(prefix: Prefix, groups: Collection[str]) -> Any:
        """Return the id, states and taps that a row needs from its prefix, so that the KV cache can be freed."""
        return prefix.id, prefix.states, before_taps(prefix.states, prefix.logits_V, groups)

    @torch.no_grad()
    def _finished_row(self, prompt_part: Any, trace: Trace, groups: Collection[str]) -> Row:
        """Return the row for a finished output, from its trace and the result of `_prompt_part`."""
        id, states, before = prompt_part
        if len(trace.logprobs) and math.isnan(trace.logprobs[-1]):
            return {
                "id": id,
                "error": "The logits are not finite, because the model overflowed. Try model.dtype=bfloat16.",
            }
        text, ends = self.model.detokenize(trace.ids)
        output = {"text": text, "token_ids": trace.ids, "token_ends": ends, "truncated": trace.truncated}
        return checked_row(id, output | before | after_taps(self.model, states, trace, groups))


def _in_order(requests: Sequence[Request], rows: Iterable[Row]) -> list[Row]:
    """Return the rows in the order of their requests."""
    by_id = {row["id"]: row for row in rows}
    return [by_id[request.id] for request in requests]


def checked_row(id: str, columns: dict[str, Any]) -> Row:
    """Return a row of these columns with tensors as arrays, or an error row if any value is not finite."""
    try:
        return {"id": id, **to_numpy(columns)}
    except BadExample as error:
        return {"id": id, "error": str(error)}
