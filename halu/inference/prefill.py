"""This module runs known tokens through a model and keeps their KV cache.

Rows are padded on the right. Attention is causal, so padding changes no real token's state or position.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from halu.features.columns import LAYERED_GROUPS, layers_of
from halu.features.hooks import Recording, record
from halu.features.taps import PromptStates, prompt_states, vision_taps
from halu.inference.cache import JoinedCache, KeyValues, attention_mask
from halu.models.model import Model, Prompt

# A shorter common prefix saves less than its extra forward pass costs.
MIN_SHARED_TOKENS = 16
# A batch of prompts may end early, to avoid padding, once it holds this share of its token budget.
PREFILL_BUSY_SHARE = 1 / 6
# A long text is run this many tokens at a time, since its mask is tokens x tokens and its logits tokens x vocabulary.
CHUNK_TOKENS = 128
# A batch with BUSY_SHARE of its token budget refuses an item that is shorter than LEAST_FILL of its longest.
LEAST_FILL, BUSY_SHARE = 0.85, 1 / 24


@dataclass
class Prefix:
    """A prefix is a row that has been run up to some token. It can be continued any number of times."""

    id: str
    past: Any
    """The row's `KeyValues`, or for a model that is not batchable, the forward arguments that carry its cache."""
    next_position: int
    """The position id of the next token, which in some models differs from the number of cached tokens."""
    logits_V: Tensor | None = None
    """The logits for the next token. They are None unless every layer has run."""
    states: PromptStates = field(default_factory=PromptStates)


@dataclass
class Extension:
    """An extension holds the hidden states, by layer, and the logits of tokens that were run after prefixes."""

    states_BQD: dict[int, Tensor]
    logits_BKV: Tensor | None


@torch.no_grad()
def prefill(
    model: Model, prompts: Sequence[Prompt], groups: Collection[str] = (), depth: int | None = None
) -> list[Prefix]:
    """Run these prompts as one batch, and return a prefix for each, with the prompt's part of the tap `groups`.

    With `depth`, only that many layers run, and the prefixes cannot be decoded from.
    """
    if not model.batchable and len(prompts) > 1:
        return [prefill(model, [prompt], groups, depth)[0] for prompt in prompts]
    lengths = [len(prompt.ids) for prompt in prompts]
    ends = sorted({length - 1 for length in lengths})
    cache = DynamicCache() if model.batchable else model.family.own_cache(model)
    inputs = _collate(model, prompts) | {model.cache_argument: cache, "use_cache": True}
    logits_BKV, carried = None, {}
    with record(model, layers_of(groups, *LAYERED_GROUPS), depth) as seen:
        logits_BKV, carried = model.family.start(model, inputs, torch.tensor(ends, device=model.device))

    filled = [(layer.keys, layer.values) for layer in cache.layers] if model.batchable else []
    pasts = KeyValues.stack(filled)
    vision = vision_taps(model, prompts, seen) if "vision" in groups else [{} for _ in prompts]
    positions = _next_positions(seen, lengths)
    prefixes = []
    for row, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
        states_LD = {layer: states[row, :length] for layer, states in seen.states_BLD.items()}
        states = prompt_states(model, prompt, states_LD, groups)
        states.taps |= vision[row]
        past = pasts.row(row, 0, length) if model.batchable else {model.cache_argument: cache, **carried}
        whole = logits_BKV is not None and len(model.layers) == model.n_layers
        logits_V = logits_BKV[row, ends.index(length - 1)].clone() if whole else None  # type: ignore[index]
        prefixes.append(Prefix(prompt.id, past, positions[row], logits_V, states))
    return prefixes


class Continuation:
    """A continuation runs more tokens after each prefix of a batchable model. Call `run` on its `chunks` in order.

    Args:
        model: The model that made the prefixes.
        prefixes: The prefix of each row.
        embeds_QD: The embeddings of each row's new tokens.
        chunk_tokens: How many of each row's tokens one forward pass takes. None takes them all.
        keep_pasts: Whether `pasts` will be called afterwards.
    """

    def __init__(
        self,
        model: Model,
        prefixes: Sequence[Prefix],
        embeds_QD: Sequence[Tensor],
        chunk_tokens: int | None = None,
        keep_pasts: bool = False,
    ) -> None:
        self.model, self.prefixes = model, prefixes
        self.counts = [len(embeds) for embeds in embeds_QD]
        self.embeds_BQD = pad_sequence(list(embeds_QD), batch_first=True)
        longest = max(self.counts)
        # ZeRO-3's ranks must make the same forward calls, however long their rows are.
        size = chunk_tokens if chunk_tokens and model.sharded_by is None else longest
        self.chunks = [range(start, min(start + size, longest)) for start in range(0, longest, size)]
        room = longest if keep_pasts or len(self.chunks) > 1 else 0
        self.cache = JoinedCache([prefix.past for prefix in prefixes], room)
        self.first = [self.cache.width - prefix.past.length for prefix in prefixes]

    def run(self, chunk: range, layers: Iterable[int], depth: int | None, logits_at: Sequence[int]) -> Extension:
        """Run one chunk through `depth` layers, or all, and return its hidden states at `layers`.

        Logits are computed at the positions `logits_at`, which count from the chunk's start.
        """
        model, cache, device = self.model, self.cache, self.model.device
        step_Q = torch.arange(chunk.start, chunk.stop, device=device)
        index_BQ = (cache.width + step_Q).expand(len(self.prefixes), -1)
        # Padding repeats the last real position, so that it cannot run off a table of positions.
        real_BQ = step_Q.minimum(torch.tensor(self.counts, device=device)[:, None] - 1)
        first_B = torch.tensor(self.first, device=device)
        inputs = {
            "inputs_embeds": self.embeds_BQD[:, chunk.start : chunk.stop],
            "position_ids": torch.tensor([[p.next_position] for p in self.prefixes], device=device) + real_BQ,
            "attention_mask": attention_mask(model, first_B, index_BQ, cache.width + chunk.stop),
            model.cache_argument: cache,
            "use_cache": True,
        }
        logits_BKV = None
        with record(model, layers, depth) as seen:
            if logits_at:
                logits_BKV = model.family.proceed(model, inputs, torch.tensor(logits_at, device=device))
            else:
                model.decoder(**inputs)
        return Extension(seen.states_BLD, logits_BKV)

    def pasts(self) -> list[KeyValues]:
        """Return each row's KV cache, including the new tokens. Every chunk must have run."""
        joined, width = KeyValues.stack(self.cache.kept), self.cache.width
        return [joined.row(row, self.first[row], width + count) for row, count in enumerate(self.counts)]


def extend(
    model: Model,
    prefixes: Sequence[Prefix],
    embeds_QD: Sequence[Tensor],
    layers: Iterable[int] = (),
    depth: int | None = None,
    logits_at: Sequence[int] = (),
) -> Extension:
    """Run more tokens, given as embeddings, after each prefix, in one differentiable pass.

    The prefixes do not change. `layers`, `depth` and `logits_at` are those of `Continuation.run`.
    """
    more = Continuation(model, prefixes, embeds_QD)
    return more.run(more.chunks[0], layers, depth, logits_at)


def last_states(model: Model, prefixes: Sequence[Prefix], embeds_QD: Sequence[Tensor], layer: int) -> Tensor:
    """Run more tokens after each prefix as `extend` does, and return each row's last hidden state at `layer`."""
    rows_B = torch.arange(len(embeds_QD))
    last_B = torch.tensor([len(embeds) - 1 for embeds in embeds_QD])
    return extend(model, prefixes, embeds_QD, [layer], layer).states_BQD[layer][rows_B, last_B]


@torch.no_grad()
def append(
    model: Model,
    prefixes: Sequence[Prefix],
    ids: Sequence[Sequence[int]],
    layers: Iterable[int] = (),
    depth: int | None = None,
    logits: bool = True,
) -> list[Prefix]:
    """Return new prefixes that have these tokens added, with their last token's states at `layers` as `query_D`.

    Only `depth` layers run, if it is given. The new prefixes have next-token logits if `logits` is true and every layer
    ran.
    """
    whole = logits and depth in (None, model.n_layers) and len(model.layers) == model.n_layers
    more, layers = Continuation(model, prefixes, embed(model, ids), CHUNK_TOKENS, keep_pasts=True), list(layers)
    at_end: dict[int, tuple[Tensor | None, PromptStates]] = {}
    for chunk in more.chunks:
        lasts = {row: len(own) - 1 - chunk.start for row, own in enumerate(ids) if len(own) - 1 in chunk}
        ends = sorted(set(lasts.values()))
        ran = more.run(chunk, layers, depth, ends if whole else ())
        for row, last in lasts.items():
            query = {layer: states[row, last].clone() for layer, states in ran.states_BQD.items()}
            logits_V = None if ran.logits_BKV is None else ran.logits_BKV[row, ends.index(last)].clone()
            at_end[row] = logits_V, replace(prefixes[row].states, query_D=query)
    return [
        Prefix(prefix.id, past, prefix.next_position + len(ids[row]), *at_end[row])
        for row, (prefix, past) in enumerate(zip(prefixes, more.pasts(), strict=True))
    ]


def embed(model: Model, ids: Sequence[Sequence[int]]) -> Sequence[Tensor]:
    """Return the input embeddings of each row of token ids."""
    flat = torch.tensor([token for row in ids for token in row], dtype=torch.long, device=model.device)
    return model.embeddings(flat).split([len(row) for row in ids])


def batch_by_tokens(
    items: Iterable[Any],
    length: Callable[[Any], int],
    max_tokens: int,
    computed: Callable[[Any], int] | None = None,
    busy_share: float = BUSY_SHARE,
) -> Iterator[list[Any]]:
    """Yield the items in order, in batches that hold at most `max_tokens` once padded, or a single item.

    Args:
        items: The things to batch.
        length: A function that gives the number of tokens that an item holds in memory.
        max_tokens: The token budget of a batch.
        computed: A function that gives the number of tokens that are run for an item. With it, a batch ends early
            rather than take an item that needs much padding. This suits items that come longest first.
        busy_share: The share of `max_tokens` that keeps the device busy. A smaller batch never ends early.
    """
    batch: list[Any] = []
    widest = longest = 0
    for item in items:
        run = computed(item) if computed else 0
        full = max(widest, length(item)) * (len(batch) + 1) > max_tokens
        padded = run < LEAST_FILL * longest and len(batch) * longest >= busy_share * max_tokens
        if batch and (full or padded):
            yield batch
            batch, widest, longest = [], 0, 0
        batch.append(item)
        widest, longest = max(widest, length(item)), max(longest, run)
    if batch:
        yield batch


def _collate(model: Model, prompts: Sequence[Prompt]) -> dict[str, Any]:
    """Join prompts into one batch on the model's device, padding tokens and image tiles as the processors do."""
    batch = {}
    rows = [prompt.inputs | {"attention_mask": torch.ones_like(prompt.inputs["input_ids"])} for prompt in prompts]
    for key in rows[0]:
        parts = [row[key].to(model.device) for row in rows]
        if parts[0].dim() > 1 and len({part.shape[1] for part in parts}) > 1:
            # Token 0 is the image token in some vocabularies.
            filler = int(key == "input_ids" and getattr(model.module.config, "image_token_id", None) == 0)
            # PaliGemma's type 0 means "prompt", but the attention mask hides padding from it.
            joined = pad_sequence([part[0] for part in parts], batch_first=True, padding_value=filler)
        else:
            joined = torch.cat(parts)
        batch[key] = joined.to(model.dtype) if joined.is_floating_point() else joined
    return batch


def _next_positions(seen: Recording, lengths: list[int]) -> list[int]:
    """Return the position id that follows each prompt, from the positions that the model assigned.

    It is not always the prompt's length: PaliGemma counts from 1, and Qwen gives an image fewer positions than tokens.
    """
    if seen.position_ids is None:
        return lengths
    positions_BL = seen.position_ids[-1] if seen.position_ids.dim() == 3 else seen.position_ids
    positions_BL = positions_BL.expand(len(lengths), -1).cpu()
    return [int(positions_BL[row, length - 1]) + 1 for row, length in enumerate(lengths)]


def prefill_all(
    model: Model,
    prompts: Iterable[Prompt],
    max_tokens: int,
    groups: Collection[str] = (),
    depth: int | None = None,
) -> Iterator[Prefix]:
    """Yield a prefix for each prompt, prefilling lazily in batches of about `max_tokens`.

    Neighbouring prompts that begin with the same image, passage or instruction run that part once. The prefixes may
    come in another order than the prompts. `groups` and `depth` are those of `prefill`.
    """

    def length(start: tuple[Prompt, list[Prompt]]) -> int:
        return len(start[0].ids)

    for starts in batch_by_tokens(
        _group_by_common_prefix(model, prompts, depth), length, max_tokens, length, PREFILL_BUSY_SHARE
    ):
        yield from _prefill_groups(model, starts, max_tokens, groups, depth)


def _group_by_common_prefix(
    model: Model, prompts: Iterable[Prompt], depth: int | None
) -> Iterator[tuple[Prompt, list[Prompt]]]:
    """Yield each common prefix with the prompts that begin with it. A prompt that shares none comes with no others."""
    can_share = model.batchable and model.family.causal_prompt and depth != 0
    for _, run in itertools.groupby(prompts, lambda p: p.shares if can_share and p.shares else id(p)):
        sharers = list(run)
        common = _common_prefix_length(model, sharers) if len(sharers) > 1 else 0
        if common < MIN_SHARED_TOKENS:
            yield from ((prompt, []) for prompt in sharers)
            continue
        inputs = sharers[0].inputs
        yield Prompt("", {k: v[:, :common] if _is_per_token(k) else v for k, v in inputs.items()}), sharers


def _common_prefix_length(model: Model, prompts: Sequence[Prompt]) -> int:
    """Return how many leading tokens all these prompts share, leaving each at least one token of its own.

    The result is 0 unless the shared part extends past the image, which cannot be run in two parts.
    """
    shortest = min(len(prompt.ids) for prompt in prompts) - 1
    ids_BL = torch.stack([prompt.ids[:shortest] for prompt in prompts])
    common = int((ids_BL == ids_BL[0]).all(0).cumprod(0).sum())
    if prompts[0].has_image:
        rest = prompts[0].ids[max(common - 1, 0) :]
        return 0 if (rest == model.module.config.image_token_id).any() else common
    return common


def _prefill_groups(
    model: Model,
    starts: list[tuple[Prompt, list[Prompt]]],
    max_tokens: int,
    groups: Collection[str],
    depth: int | None,
) -> Iterator[Prefix]:
    """Prefill a batch of common prefixes, then append the rest of each prompt, and yield each prompt's prefix."""
    rests = []
    prefixes = prefill(model, [start for start, _ in starts], groups, depth)
    for prefix, (start, sharers) in zip(prefixes, starts, strict=True):
        rests += [(replace(prefix, id=p.id), p.ids[len(start.ids) :].tolist()) for p in sharers]
        if not sharers:
            yield prefix
    rests.sort(key=lambda rest: -len(rest[1]))
    # Only the new tokens are computed, so these batches are bounded by their caches' size.
    for batch in batch_by_tokens(rests, lambda r: r[0].past.length + len(r[1]), 4 * max_tokens, lambda r: len(r[1])):
        shared, ids = zip(*batch, strict=True)
        yield from append(model, shared, ids, layers_of(groups, *LAYERED_GROUPS), depth)


def _is_per_token(argument: str) -> bool:
    """Return whether the forward argument with this name has a value for each token, as `input_ids` does."""
    return argument.endswith("_ids")
