"""This module decodes with continuous batching: a row leaves the batch as it ends, and a waiting one takes its slot."""

import itertools
import math
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from halu.features.taps import Trace, entropy
from halu.inference.prefill import Prefix
from halu.inference.slots import OwnCaches, Slots


@dataclass
class Job:
    """A job asks for one output to be decoded after a prefix. The checkpoint's `generation_config` is not applied."""

    tag: Any
    """The caller's own value, which `decode` yields with the finished output."""
    prefix: Prefix
    limit: int
    """The largest number of tokens that the output may have."""
    temperature: float = 0.0
    """The sampling temperature. At 0, decoding is greedy."""
    seed: str = ""
    """The seed of this job's sampling. The sample does not depend on the other jobs in the batch."""
    forced: Sequence[int] = ()
    """The output begins with these tokens."""
    barred: Collection[int] = ()
    """The model may not choose these tokens."""


@dataclass
class _RunningJob:
    """A running job holds a job's settings and its output so far, but not its prefix, whose memory can be freed."""

    tag: Any
    limit: int
    temperature: float
    rng: random.Random
    forced: Sequence[int]
    barred: list[int]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)


class _OutputStates:
    """This class keeps each slot's last hidden state and running sum at `layers`, and all states at `every_token`."""

    def __init__(self, slots: Slots | OwnCaches, layers: Sequence[int], every_token: Sequence[int]) -> None:
        self.layers, self.every_token = list(layers), list(every_token)
        shape = (len(layers), slots.size, slots.model.text_config.hidden_size)
        self.sum_KBD = torch.zeros(shape, device=slots.model.device)
        self.last_KBD = torch.zeros_like(self.sum_KBD)
        self.tokens: list[list[Tensor]] = [[] for _ in range(slots.size)]

    def add(self, states_KBD: Tensor) -> None:
        """Record the hidden states of one decoding step, given as [layers, active slots, hidden]."""
        if not self.layers:
            return
        rows = states_KBD.shape[1]
        self.sum_KBD[:, :rows] += states_KBD
        self.last_KBD[:, :rows] = states_KBD
        if self.every_token:
            kept_BKD = torch.stack([states_KBD[self.layers.index(k)] for k in self.every_token], dim=1)
            for slot, kept_KD in enumerate(kept_BKD.unbind()):
                self.tokens[slot].append(kept_KD)

    def pop(self, slot: int, last_slot: int) -> tuple[dict[int, Tensor], ...]:
        """Return a finished slot's last state, sum and per-token states, each by layer, and move `last_slot` to it."""
        empty_TKD = self.sum_KBD.new_zeros(0, len(self.every_token), self.sum_KBD.shape[2])
        tokens_TKD = torch.stack(self.tokens[slot]) if self.tokens[slot] else empty_TKD
        taken = []
        for states_KBD in (self.last_KBD, self.sum_KBD):
            taken.append(dict(zip(self.layers, states_KBD[:, slot].clone(), strict=True)))
            states_KBD[:, slot] = states_KBD[:, last_slot]
            states_KBD[:, last_slot] = 0
        self.tokens[slot] = self.tokens[last_slot]
        self.tokens[last_slot] = []
        return *taken, dict(zip(self.every_token, tokens_TKD.unbind(1), strict=True))


@torch.no_grad()
def decode(
    slots: Slots | OwnCaches,
    jobs: Iterable[Job],
    stop_ids: Collection[int],
    layers: Sequence[int] = (),
    every_token: Sequence[int] = (),
) -> Iterator[tuple[Any, Trace]]:
    """Decode the jobs, and yield each one's tag and trace as it finishes.

    Args:
        slots: The KV cache, whose size is the largest batch.
        jobs: The outputs to decode. The next job is taken only when a slot is free, so prefilling can be lazy.
        stop_ids: The tokens that end an output.
        layers: The layers at which a trace keeps the output's last and mean hidden state.
        every_token: Those of `layers` at which a trace also keeps each token's hidden state.
    """
    states = _OutputStates(slots, layers, every_token)
    jobs = iter(jobs)
    rows: list[_RunningJob] = []
    logits: list[Tensor] = []
    while True:
        for job in itertools.islice(jobs, slots.size - len(rows)):
            assert job.prefix.logits_V is not None, "Decoding needs a prefix that was run through every layer."
            slots.put(len(rows), job.prefix, job.limit)
            logits.append(job.prefix.logits_V[None].to(slots.model.device))
            rng = random.Random(job.seed)
            rows.append(_RunningJob(job.tag, job.limit, job.temperature, rng, job.forced, list(job.barred)))
        if not rows:
            return
        choices = _choose_tokens(torch.cat(logits), rows)
        for slot in reversed(range(len(rows))):
            row, (token, logprob, token_entropy) = rows[slot], choices[slot]
            stops = token in stop_ids and len(row.ids) >= len(row.forced)
            overflowed = math.isnan(logprob)
            if overflowed or (not stops and len(row.ids) < row.limit):
                row.ids.append(int(token))
                row.logprobs.append(logprob)
                row.entropy.append(token_entropy)
                if not overflowed:
                    continue
                slots.clear(slot)
            # The row has finished. The last row moves to its slot, so that active rows always fill the first slots.
            last = len(rows) - 1
            last_D, sum_D, tokens_TD = states.pop(slot, last)
            if slot != last:
                slots.move(last, slot)
            rows[slot] = rows[last]
            rows.pop()
            mean_D = {layer: total / max(len(row.ids), 1) for layer, total in sum_D.items()}
            yield row.tag, Trace(row.ids, row.logprobs, row.entropy, last_D, mean_D, tokens_TD, not stops)
        logits = []
        if rows:
            logits_BV, states_KBD = slots.step([row.ids[-1] for row in rows], layers)
            states.add(states_KBD)
            logits.append(logits_BV)


def _choose_tokens(logits_BV: Tensor, rows: Sequence[_RunningJob]) -> list[list[float]]:
    """Return each row's next token, that token's log-probability, and the entropy of the model's distribution.

    The three come as floats, so that they leave the device in one transfer. The logits may be overwritten.
    """
    logprobs_BV = logits_BV.float().log_softmax(-1)
    allowed_BV = logits_BV.float()
    for slot, row in enumerate(rows):
        if row.barred:
            allowed_BV[slot, row.barred] = -math.inf
    tokens_B1 = allowed_BV.argmax(-1, keepdim=True)
    if any(row.temperature for row in rows):
        # Inverse transform sampling with each row's own generator keeps a sample independent of its batch.
        uniform_B1 = logprobs_BV.new_tensor([[row.rng.random()] for row in rows])
        temperature_B1 = logprobs_BV.new_tensor([[row.temperature] for row in rows])
        cumulative_BV = allowed_BV.div_(temperature_B1.clamp(min=1e-6)).softmax(-1).cumsum_(-1)
        sampled_B1 = torch.searchsorted(cumulative_BV, uniform_B1 * cumulative_BV[:, -1:])
        tokens_B1 = torch.where(temperature_B1 > 0, sampled_B1.clamp(max=logits_BV.shape[1] - 1), tokens_B1)
    for slot, row in enumerate(rows):
        if len(row.ids) < len(row.forced):
            tokens_B1[slot] = row.forced[len(row.ids)]
    return torch.cat([tokens_B1.float(), logprobs_BV.gather(1, tokens_B1), entropy(logprobs_BV)[:, None]], 1).tolist()
