"""This module runs known tokens through a model and keeps their KV cache.

Rows are padded on the right. Attention is causal, so padding changes no real token's state or position.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from halu.features.columns import LAYERED_GROUPS, layers_of
from halu.features.hooks import Recording, record
from halu.features.taps import PromptStates, prompt_states, vision_taps
from halu.inference.cache import KeyValues
from halu.models.model import Model, Prompt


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
