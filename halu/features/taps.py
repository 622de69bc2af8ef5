"""This module reduces hidden states and logits to the taps that are stored. `columns.py` names their columns.

A tensor's suffix gives its shape: D is the hidden size, V the vocabulary, L the prompt's tokens, P the image's tokens
or patches, T the output's tokens, and W the tokens that begin a word.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from halu.errors import BadExample
from halu.features.columns import layers_of
from halu.features.hooks import Recording
from halu.models.model import Model, Prompt

FIRST_TOKEN_CHOICES = 8
LENS_WORDS = 1024
# The logit lens runs in chunks, since each of an image's thousands of tokens has a logit for the whole vocabulary.
LENS_CHUNK_TOKENS = 256
# The `weak` tap keeps this share of the unembedding's singular directions.
WEAK_SHARE = 0.05
# The `grounding` tap compares an output token with this share of the image tokens, which is 32 of LLaVA's 576.
LOCAL_SHARE = 32 / 576

_directions_by_model: WeakKeyDictionary[Model, Tensor] = WeakKeyDictionary()


@dataclass
class PromptStates:
    """This class holds what is kept of a prompt's hidden states. Its dictionaries with integer keys are by layer."""

    taps: dict[str, Any] = field(default_factory=dict)
    """The finished taps, by column name."""
    query_D: dict[int, Tensor] = field(default_factory=dict)
    """The hidden state of the prompt's last token."""
    image_PD: dict[int, Tensor] = field(default_factory=dict)
    """The hidden states of the image tokens."""
    lens_totals_P: dict[int, Tensor] = field(default_factory=dict)
    """The log-sum-exp of each image token's lens logits, which turns them into log-probabilities."""


@dataclass
class Trace:
    """A trace holds an output's tokens, without the stop token, and what was recorded as the model ran them.

    `logprobs` and `entropy` have a value for each token. `last_D`, `mean_D` and `tokens_TD` hold the last token's
    hidden state, the mean over the tokens, and every token's hidden state, each by layer.
    """

    ids: list[int]
    logprobs: list[float]
    entropy: list[float]
    last_D: dict[int, Tensor]
    mean_D: dict[int, Tensor]
    tokens_TD: dict[int, Tensor]
    truncated: bool = False
    """Whether the output reached its token limit before a stop token."""


def output_layers(model: Model, groups: Collection[str]) -> tuple[list[int], list[int]]:
    """Return the layers that these tap groups read from an output, and those at which they need every token."""
    every_token = layers_of(groups, "tokens", "lens")
    last = {model.n_layers} if "weak" in groups else set()
    return sorted({*layers_of(groups, "states"), *every_token, *last}), every_token


def vision_taps(model: Model, prompts: Sequence[Prompt], seen: Recording) -> list[dict[str, Tensor]]:
    """Return each prompt's `vision` and `vision_max` taps, pooled from the vision encoder's output for the batch."""
    patches, pooled = seen.patches, seen.pooled
    # Qwen reports its merged image tokens as `pooler_output`. A true pooler gives one vector for each tile.
    has_pooler = isinstance(pooled, Tensor) and patches.dim() == 3 and pooled.shape == patches[:, 0].shape
    taps, start = [], 0
    for prompt in prompts:
        rows = slice(start, start := start + model.family.vision_rows(prompt.inputs))
        real_PD = patches[rows].flatten(0, -2).float()
        if seen.patch_mask is not None:
            real_PD = real_PD[seen.patch_mask[rows].flatten()]
        mean_D = (pooled[rows].float() if has_pooler else real_PD).mean(0)
        taps.append({"vision": mean_D, "vision_max": real_PD.amax(0)})
    assert start == len(patches), "The vision encoder's rows do not match the prompts' tiles."
    return taps


def prompt_states(model: Model, prompt: Prompt, states_LD: dict[int, Tensor], groups: Collection[str]) -> PromptStates:
    """Reduce one prompt's hidden states, given by layer, to what these tap groups need.

    Every result is a copy, so that the batch's states can be freed.
    """
    kept = PromptStates(query_D={layer: states[-1].clone() for layer, states in states_LD.items()})
    if not (model.family.has_image_tokens and prompt.has_image and states_LD):
        return kept
    at_P = (prompt.ids == model.module.config.image_token_id).nonzero()[:, 0]
    after, at_P = min(int(at_P[-1]) + 1, len(prompt.ids) - 1), at_P.to(model.device)
    for layer in layers_of(groups, "states"):
        image_PD = states_LD[layer][at_P]
        kept.taps[f"image_{layer}"] = image_PD[-1].clone()
        kept.taps[f"after_image_{layer}"] = states_LD[layer][after].clone()
        kept.taps[f"image_mean_{layer}"] = image_PD.mean(0, dtype=torch.float32)
        kept.taps[f"image_max_{layer}"] = image_PD.amax(0)
    for layer in layers_of(groups, "lens"):
        kept.image_PD[layer] = states_LD[layer][at_P]
        words = list(model.word_tokens.values())
        ids_W = torch.tensor(list(model.word_tokens), dtype=torch.long, device=model.device)
        totals, best_W = [], torch.full(ids_W.shape, -math.inf, device=model.device)
        for image_PD in kept.image_PD[layer].split(LENS_CHUNK_TOKENS):
            logits_PV = _logit_lens(model, layer, image_PD)
            totals.append(logits_PV.logsumexp(-1))
            best_W = best_W.maximum((logits_PV[:, ids_W] - totals[-1][:, None]).amax(0))
        kept.lens_totals_P[layer] = torch.cat(totals)
        top = best_W.topk(min(LENS_WORDS, len(words)))
        kept.taps[f"lens_words_{layer}"] = [words[at] for at in top.indices.tolist()]
        kept.taps[f"lens_logprobs_{layer}"] = top.values
    return kept


def before_taps(states: PromptStates, logits_V: Tensor | None, groups: Collection[str]) -> dict[str, Any]:
    """Return the taps that are known before generation, from a prompt's states and its next-token logits."""
    taps = states.taps | {f"query_{layer}": states.query_D[layer] for layer in layers_of(groups, "states")}
    if "logits" in groups and logits_V is not None:
        logprobs_V = logits_V.float().log_softmax(-1)
        taps["first_token"] = torch.cat([entropy(logprobs_V)[None], logprobs_V.topk(FIRST_TOKEN_CHOICES).values])
    return taps


def after_taps(model: Model, states: PromptStates, trace: Trace, groups: Collection[str]) -> dict[str, Any]:
    """Return the taps that depend on the output. An empty output takes the state of the prompt's last token."""
    taps: dict[str, Any] = {}
    if "logits" in groups:
        taps |= {"logprobs": torch.as_tensor(trace.logprobs), "entropy": torch.as_tensor(trace.entropy)}
    for layer in layers_of(groups, "states"):
        taps[f"output_last_{layer}"] = trace.last_D[layer] if trace.ids else states.query_D[layer]
        taps[f"output_mean_{layer}"] = trace.mean_D[layer] if trace.ids else states.query_D[layer]
    for layer in layers_of(groups, "tokens"):
        taps[f"output_tokens_{layer}"] = trace.tokens_TD[layer]
    for layer in layers_of(groups, "lens"):
        taps[f"grounding_{layer}"] = _grounding(model, layer, states, trace)
    if "weak" in groups:
        taps["weak"] = trace.mean_D[model.n_layers].float() @ _weakest_singular_directions(model)
    return taps


def entropy(logprobs_V: Tensor) -> Tensor:
    """Return the entropy in nats of each distribution, given as log-probabilities along the last dimension."""
    # An impossible token gives 0 times infinity, which `nansum` counts as 0.
    return -logprobs_V.softmax(-1).mul_(logprobs_V).nansum(-1)


def to_numpy(taps: dict[str, Any]) -> dict[str, Any]:
    """Return the taps with each tensor as a float32 array, or raise BadExample if a value is not finite."""
    arrays = dict(taps)
    for name, value in taps.items():
        if isinstance(value, Tensor):
            arrays[name] = value.to("cpu", torch.float32).numpy()
            if not np.isfinite(arrays[name]).all():
                raise BadExample(
                    f"The tap {name} is not finite, because the model overflowed. Try model.dtype=bfloat16."
                )
    return arrays


def _logit_lens(model: Model, layer: int, states_PD: Tensor, ids: list[int] | None = None) -> Tensor:
    """Return the logits that these states would give if `layer` were the last, for the tokens `ids` or for all."""
    normed_PD = states_PD if layer == model.n_layers else model.decoder.norm(states_PD)
    weight_VD = model.family.head(model.module).weight
    weight_VD = weight_VD if ids is None else weight_VD[ids]
    return (normed_PD.to(weight_VD.device) @ weight_VD.T).to(states_PD.device, torch.float32)


def _grounding(model: Model, layer: int, states: PromptStates, trace: Trace) -> Tensor:
    """Return three measures of how well the image supports each output token, as [tokens, 3].

    The first is the token's highest logit-lens log-probability at any image token. The second is the cosine similarity
    of its hidden state to that of the prompt's last token. The third is its mean cosine similarity to the image tokens
    at which the lens rates it highest.
    """
    tokens_TD, image_PD = trace.tokens_TD[layer].float(), states.image_PD[layer]
    logprobs_PT = _logit_lens(model, layer, image_PD, trace.ids) - states.lens_totals_P[layer][:, None]
    top = logprobs_PT.topk(math.ceil(LOCAL_SHARE * len(image_PD)), dim=0)
    similarity_PT = normalize(image_PD.float(), dim=-1) @ normalize(tokens_TD, dim=-1).T
    global_T = cosine_similarity(tokens_TD, states.query_D[layer].float()[None])
    return torch.stack([top.values[0], global_T, similarity_PT.gather(0, top.indices).mean(0)], dim=1)


def _weakest_singular_directions(model: Model) -> Tensor:
    """Return the unembedding's right singular vectors with the smallest singular values, as [hidden, directions].

    The part of a hidden state that lies along them has the least effect on the logits. They are computed once for each
    model.
    """
    if model not in _directions_by_model:
        weight_VD = model.family.head(model.module).weight
        gram_DD = sum(part.double().T @ part.double() for part in weight_VD.split(8192))
        weakest_DK = torch.linalg.eigh(gram_DD).eigenvectors[:, : math.ceil(WEAK_SHARE * weight_VD.shape[1])]
        # An eigenvector's sign is arbitrary, and every machine must choose the same.
        signs_K = weakest_DK.gather(0, weakest_DK.abs().argmax(0, keepdim=True)).sign()
        _directions_by_model[model] = (weakest_DK * signs_K).to(model.device, torch.float32)
    return _directions_by_model[model]
