"""This module reads given outputs by teacher forcing, in chunks, so that a long output's logits are never all held."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from halu.features.taps import Trace, entropy
from halu.inference.continuation import CHUNK_TOKENS, Continuation, embed
from halu.inference.prefill import Prefix
from halu.models.model import Model


@dataclass
class Chunk:
    """A chunk holds some consecutive tokens of one row's output, with what the model computed for them."""

    row: int
    ids: list[int]
    states_TD: dict[int, Tensor]
    """The hidden states of these tokens, by layer."""
    logits_TV: Tensor | None
    """The logits that predict each of these tokens."""


@torch.no_grad()
def teacher_force(
    model: Model,
    prefixes: Sequence[Prefix],
    outputs: Sequence[list[int]],
    layers: Sequence[int],
    logits: bool,
    max_tokens: int,
) -> Iterator[Chunk]:
    """Run each output after its prefix, and yield its chunks in order. An empty output yields none.

    Args:
        model: A batchable model.
        prefixes: The prefilled prompts.
        outputs: The token ids that follow each prefix.
        layers: The layers whose hidden states the chunks hold.
        logits: Whether the chunks hold logits. Without them, no layer past the deepest of `layers` runs.
        max_tokens: The most tokens that one forward pass takes, over all rows.
    """
    size = max(1, min(CHUNK_TOKENS, max_tokens // len(prefixes)))
    more = Continuation(model, prefixes, embed(model, [ids or [0] for ids in outputs]), size)
    depth = None if logits else max(layers, default=1)
    # A chunk's first token is predicted at the end of the chunk before it.
    carried_V = [prefix.logits_V for prefix in prefixes]
    for chunk in more.chunks:
        ran = more.run(chunk, layers, depth, range(len(chunk)) if logits else ())
        for row, output in enumerate(outputs):
            if not (ids := output[chunk.start : chunk.stop]):
                continue
            logits_TV = None
            if ran.logits_BKV is not None and (first_V := carried_V[row]) is not None:
                logits_TV = torch.cat([first_V[None], ran.logits_BKV[row, : len(ids) - 1]])
                carried_V[row] = ran.logits_BKV[row, len(ids) - 1].clone()
            yield Chunk(row, ids, {k: states[row, : len(ids)] for k, states in ran.states_BQD.items()}, logits_TV)


def forced_traces(
    model: Model,
    prefixes: Sequence[Prefix],
    outputs: Sequence[list[int]],
    layers: Sequence[int],
    every_token: Sequence[int],
    logits: bool,
    max_tokens: int,
) -> list[Trace]:
    """Return the traces that decoding would have given, had it chosen these outputs.

    The traces keep each token's hidden state at the layers `every_token`. The other arguments are those of
    `teacher_force`.
    """
    zero_D = torch.zeros(model.text_config.hidden_size, device=model.device)
    zeros = dict.fromkeys(layers, zero_D)
    traces = [Trace(ids, [], [], {**zeros}, {**zeros}, {}) for ids in outputs]
    tokens = [{layer: [zero_D[None][:0]] for layer in every_token} for _ in outputs]
    for chunk in teacher_force(model, prefixes, outputs, layers, logits, max_tokens):
        trace = traces[chunk.row]
        for layer, states_TD in chunk.states_TD.items():
            trace.last_D[layer] = states_TD[-1].clone()
            trace.mean_D[layer] = trace.mean_D[layer] + states_TD.float().sum(0) / len(trace.ids)
        for layer in every_token:
            tokens[chunk.row][layer].append(chunk.states_TD[layer])
        if chunk.logits_TV is not None:
            logprobs_TV = chunk.logits_TV.float().log_softmax(-1)
            trace.logprobs += logprobs_TV[range(len(chunk.ids)), chunk.ids].tolist()
            trace.entropy += entropy(logprobs_TV).tolist()
    for trace, by_layer in zip(traces, tokens, strict=True):
        trace.tokens_TD = {layer: torch.cat(parts) for layer, parts in by_layer.items()}
    return traces
