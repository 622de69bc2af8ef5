"""Reducing states to the taps that are stored. `columns.py` has their names."""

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
# A large picture has thousands of tokens, each with a row of logits as long as the vocabulary.
LENS_CHUNK_TOKENS = 256
WEAK_SHARE = 0.05
# GLSim takes 32 of LLaVA's 576 image tokens.
LOCAL_SHARE = 32 / 576

_weak_directions: WeakKeyDictionary[Model, Tensor] = WeakKeyDictionary()


@dataclass
class PromptStates:
    """What is kept of a prompt's states. Dictionaries with whole-number keys are by layer."""

    taps: dict[str, Any] = field(default_factory=dict)
    query_D: dict[int, Tensor] = field(default_factory=dict)
    image_PD: dict[int, Tensor] = field(default_factory=dict)
    lens_totals_P: dict[int, Tensor] = field(default_factory=dict)


@dataclass
class Trace:
    """An output, without its stop token, and what is kept of its states, by layer."""

    ids: list[int]
    logprobs: list[float]
    entropy: list[float]
    last_D: dict[int, Tensor]
    mean_D: dict[int, Tensor]
    tokens_TD: dict[int, Tensor]
    truncated: bool = False


def output_layers(model: Model, groups: Collection[str]) -> tuple[list[int], list[int]]:
    """The layers that these groups read while decoding, and those of which they need every token."""
    every_token = layers_of(groups, "tokens", "lens")
    last = {model.n_layers} if "weak" in groups else set()
    return sorted({*layers_of(groups, "states"), *every_token, *last}), every_token


def vision_taps(model: Model, prompts: Sequence[Prompt], seen: Recording) -> list[dict[str, Tensor]]:
    patches, pooled = seen.patches, seen.pooled
    # Qwen reports its merged image tokens as `pooler_output`. A real pooler gives one vector a tile.
    has_pooler = isinstance(pooled, Tensor) and patches.dim() == 3 and pooled.shape == patches[:, 0].shape
    taps, start = [], 0
    for prompt in prompts:
        rows = slice(start, start := start + model.family.vision_rows(prompt.inputs))
        real_PD = patches[rows].flatten(0, -2).float()
        if seen.patch_mask is not None:
            real_PD = real_PD[seen.patch_mask[rows].flatten()]
        mean_D = (pooled[rows].float() if has_pooler else real_PD).mean(0)
        taps.append({"vision": mean_D, "vision_max": real_PD.amax(0)})
    assert start == len(patches), "the vision encoder's rows do not match the prompts' tiles"
    return taps


def prompt_states(model: Model, prompt: Prompt, states_LD: dict[int, Tensor], groups: Collection[str]) -> PromptStates:
    """Everything is copied out, so that the batch's states can be freed."""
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
        ids_W, words = model.words
        totals, best_W = [], torch.full(ids_W.shape, -math.inf, device=model.device)
        for image_PD in kept.image_PD[layer].split(LENS_CHUNK_TOKENS):
            logits_PV = _lens(model, layer, image_PD)
            totals.append(logits_PV.logsumexp(-1))
            best_W = best_W.maximum((logits_PV[:, ids_W] - totals[-1][:, None]).amax(0))
        kept.lens_totals_P[layer] = torch.cat(totals)
        top = best_W.topk(min(LENS_WORDS, len(words)))
        kept.taps[f"lens_words_{layer}"] = [words[at] for at in top.indices.tolist()]
        kept.taps[f"lens_logprobs_{layer}"] = top.values
    return kept


def before_taps(states: PromptStates, logits_V: Tensor | None, groups: Collection[str]) -> dict[str, Any]:
    taps = states.taps | {f"query_{layer}": states.query_D[layer] for layer in layers_of(groups, "states")}
    if "logits" in groups and logits_V is not None:
        logprobs_V = logits_V.float().log_softmax(-1)
        taps["first_token"] = torch.cat([entropy(logprobs_V)[None], logprobs_V.topk(FIRST_TOKEN_CHOICES).values])
    return taps


def after_taps(model: Model, states: PromptStates, trace: Trace, groups: Collection[str]) -> dict[str, Any]:
    """An empty output has no states of its own, and takes those of the prompt's last token."""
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
        taps["weak"] = trace.mean_D[model.n_layers].float() @ _weakest_directions(model)
    return taps


def entropy(logprobs_V: Tensor) -> Tensor:
    if logprobs_V.is_cuda:
        return torch.special.entr(logprobs_V.exp()).sum(-1)
    # A third of that time on a CPU, the only place where it is tested. An impossible token gives 0 times infinity.
    return -logprobs_V.softmax(-1).mul_(logprobs_V).nansum(-1)


def to_numpy(taps: dict[str, Any]) -> dict[str, Any]:
    """float32 holds every value of the narrower types. Raises BadExample rather than pass on a NaN."""
    arrays = dict(taps)
    for name, value in taps.items():
        if isinstance(value, Tensor):
            arrays[name] = value.to("cpu", torch.float32).numpy()
            if not np.isfinite(arrays[name]).all():
                raise BadExample(f"{name} is not finite: the model overflowed. Try model.dtype=bfloat16")
    return arrays


def _lens(model: Model, layer: int, states_PD: Tensor, ids: list[int] | None = None) -> Tensor:
    """The logit lens: what the model would say next, were this its last layer."""
    normed_PD = states_PD if layer == model.n_layers else model.decoder.norm(states_PD)
    weight_VD = model.family.head(model.module).weight
    weight_VD = weight_VD if ids is None else weight_VD[ids]
    return (normed_PD.to(weight_VD.device) @ weight_VD.T).to(states_PD.device, torch.float32)


def _grounding(model: Model, layer: int, states: PromptStates, trace: Trace) -> Tensor:
    """For each output token: its best lens log-probability in the image, and GLSim's global and local terms."""
    tokens_TD, image_PD = trace.tokens_TD[layer].float(), states.image_PD[layer]
    logprobs_PT = _lens(model, layer, image_PD, trace.ids) - states.lens_totals_P[layer][:, None]
    top = logprobs_PT.topk(math.ceil(LOCAL_SHARE * len(image_PD)), dim=0)
    similarity_PT = normalize(image_PD.float(), dim=-1) @ normalize(tokens_TD, dim=-1).T
    global_T = cosine_similarity(tokens_TD, states.query_D[layer].float()[None])
    return torch.stack([top.values[0], global_T, similarity_PT.gather(0, top.indices).mean(0)], dim=1)


def _weakest_directions(model: Model) -> Tensor:
    if model not in _weak_directions:
        weight_VD = model.family.head(model.module).weight
        gram_DD = sum(part.double().T @ part.double() for part in weight_VD.split(8192))
        weakest_DK = torch.linalg.eigh(gram_DD).eigenvectors[:, : math.ceil(WEAK_SHARE * weight_VD.shape[1])]
        # An eigenvector's sign is arbitrary, and every machine must choose the same.
        signs_K = weakest_DK.gather(0, weakest_DK.abs().argmax(0, keepdim=True)).sign()
        _weak_directions[model] = (weakest_DK * signs_K).to(model.device, torch.float32)
    return _weak_directions[model]
