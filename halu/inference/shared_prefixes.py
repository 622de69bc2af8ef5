"""This module prefills a stream of prompts, and runs a prefix that several of them share only once."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from halu.features.columns import LAYERED_GROUPS, layers_of
from halu.inference.batching import batch_by_tokens
from halu.inference.continuation import append
from halu.inference.prefill import Prefix, prefill
from halu.models.model import Model, Prompt

# A shorter common prefix saves less than its extra forward pass costs.
MIN_SHARED_TOKENS = 16
# A batch of prompts may end early, to avoid padding, once it holds this share of its token budget.
PREFILL_BUSY_SHARE = 1 / 6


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
