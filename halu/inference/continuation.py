"""This module runs more tokens on top of prefixes that have already been prefilled."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from halu.features.hooks import record
from halu.features.taps import PromptStates
from halu.inference.cache import JoinedCache, KeyValues, attention_mask
from halu.inference.prefill import Prefix
from halu.models.model import Model

# A long text is run this many tokens at a time, since its mask is tokens x tokens and its logits tokens x vocabulary.
CHUNK_TOKENS = 128


@dataclass
class Extension:
    """An extension holds the hidden states, by layer, and the logits of tokens that were run after prefixes."""

    states_BQD: dict[int, Tensor]
    logits_BKV: Tensor | None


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
