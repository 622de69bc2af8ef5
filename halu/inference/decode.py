"""The decoding loop. A row leaves the batch as it finishes, and a waiting one takes its slot."""

import math
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from halu.features.taps import Trace, entropy
from halu.inference.prefill import Prefix
from halu.inference.slots import OwnCaches, Slots

Choice = list[float]
"""A token, its log-probability, and the entropy of what it was chosen from."""


@dataclass
class Job:
    """What to decode after one prefix. Nothing of the checkpoint's `generation_config` applies."""

    tag: Any
    prefix: Prefix
    limit: int
    temperature: float = 0.0
    seeds: Sequence[str] = ("",)
    """Each draws an output. They share a slot for as long as they draw the same tokens."""
    forced: Sequence[int] = ()
    """The output begins with these tokens."""
    barred: Collection[int] = ()
    """Tokens that may not be chosen."""


@dataclass
class _Row:
    tag: Any
    limit: int
    temperature: float
    draws: dict[str, random.Random]
    """By seed."""
    forced: Sequence[int]
    barred: list[int]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)

    def part(self, seeds: Iterable[str]) -> "_Row":
        """A copy, which takes these seeds away."""
        draws = {seed: self.draws.pop(seed) for seed in seeds}
        return replace(self, draws=draws, ids=[*self.ids], logprobs=[*self.logprobs], entropy=[*self.entropy])


class _States:
    """Each slot's states, reduced as they appear."""

    def __init__(self, slots: Slots | OwnCaches, layers: Sequence[int], every_token: Sequence[int]) -> None:
        self.layers, self.every_token = list(layers), list(every_token)
        shape = (len(layers), slots.size, slots.model.text_config.hidden_size)
        self.sum_KBD = torch.zeros(shape, device=slots.model.device)
        self.last_KBD = torch.zeros_like(self.sum_KBD)
        self.tokens: list[list[Tensor]] = [[] for _ in range(slots.size)]

    def add(self, states_KBD: Tensor) -> None:
        if not self.layers:
            return
        rows = states_KBD.shape[1]
        self.sum_KBD[:, :rows] += states_KBD
        self.last_KBD[:, :rows] = states_KBD
        if self.every_token:
            kept_BKD = torch.stack([states_KBD[self.layers.index(k)] for k in self.every_token], dim=1)
            for slot, kept_KD in enumerate(kept_BKD.unbind()):
                self.tokens[slot].append(kept_KD)

    def copy(self, source: int, target: int) -> None:
        for states_KBD in (self.last_KBD, self.sum_KBD):
            states_KBD[:, target] = states_KBD[:, source]
        self.tokens[target] = [*self.tokens[source]]

    def take(self, slot: int, last: int) -> tuple[dict[int, Tensor], ...]:
        """Empty a slot, and move the last one's states into it. Returns last, sum and every token, by layer."""
        empty_TKD = self.sum_KBD.new_zeros(0, len(self.every_token), self.sum_KBD.shape[2])
        tokens_TKD = torch.stack(self.tokens[slot]) if self.tokens[slot] else empty_TKD
        taken = []
        for states_KBD in (self.last_KBD, self.sum_KBD):
            taken.append(dict(zip(self.layers, states_KBD[:, slot].clone(), strict=True)))
            states_KBD[:, slot] = states_KBD[:, last]
            states_KBD[:, last] = 0
        self.tokens[slot] = self.tokens[last]
        self.tokens[last] = []
        return *taken, dict(zip(self.every_token, tokens_TKD.unbind(1), strict=True))


@torch.no_grad()
def decode(
    slots: Slots | OwnCaches,
    jobs: Iterable[Job],
    stop_ids: Collection[int],
    layers: Sequence[int] = (),
    every_token: Sequence[int] = (),
) -> Iterator[tuple[Any, Trace]]:
    """Yield each output's tag and trace as it finishes. Jobs are drawn only when a slot is free."""
    states = _States(slots, layers, every_token)
    waiting: Job | None = None
    jobs = (replace(j, seeds=j.seeds[at : at + slots.size]) for j in jobs for at in range(0, len(j.seeds), slots.size))
    rows: list[_Row] = []
    logits: list[Tensor] = []
    while True:
        # A slot is set aside for every seed, so that a row can always part.
        free = slots.size - sum(len(row.draws) for row in rows)
        while free and (job := waiting or next(jobs, None)):
            if len(job.seeds) > free:
                waiting = job
                break
            waiting, free = None, free - len(job.seeds)
            assert job.prefix.logits_V is not None, "decoding needs the whole model"
            slots.put(len(rows), job.prefix, job.limit)
            logits.append(job.prefix.logits_V[None].to(slots.model.device))
            draws = {seed: random.Random(seed) for seed in job.seeds}
            rows.append(_Row(job.tag, job.limit, job.temperature, draws, job.forced, list(job.barred)))
        if not rows:
            return
        choices = _part(slots, states, rows, _choose(torch.cat(logits), rows))
        for slot in reversed(range(len(rows))):
            row, (token, logprob, spread) = rows[slot], choices[slot]
            stops = token in stop_ids and len(row.ids) >= len(row.forced)
            broken = math.isnan(logprob)
            if broken or (not stops and len(row.ids) < row.limit):
                row.ids.append(int(token))
                row.logprobs.append(logprob)
                row.entropy.append(spread)
                if not broken:
                    continue
                slots.clear(slot)
            last = len(rows) - 1
            last_D, sum_D, tokens_TD = states.take(slot, last)
            if slot != last:
                slots.copy(last, slot)
            rows[slot] = rows[last]
            rows.pop()
            mean_D = {layer: total / max(len(row.ids), 1) for layer, total in sum_D.items()}
            yield row.tag, Trace(row.ids, row.logprobs, row.entropy, last_D, mean_D, tokens_TD, not stops, [*row.draws])
        logits = []
        if rows:
            logits_BV, states_KBD = slots.step([row.ids[-1] for row in rows], layers)
            states.add(states_KBD)
            logits.append(logits_BV)


def _part(slots: Slots | OwnCaches, states: _States, rows: list[_Row], drawn: list[list[Choice]]) -> list[Choice]:
    """Seeds that drew another token than their row's first go to a new row. Returns each row's one choice."""
    choices = [own[0] for own in drawn]
    for slot, own in enumerate(drawn):
        others: dict[float, dict[str, Choice]] = {}
        for seed, choice in zip(rows[slot].draws, own, strict=False):
            if choice[0] != own[0][0]:
                others.setdefault(choice[0], {})[seed] = choice
        for by_seed in others.values():
            slots.copy(slot, len(rows))
            states.copy(slot, len(rows))
            rows.append(rows[slot].part(by_seed))
            choices.append(next(iter(by_seed.values())))
    return choices


def _choose(logits_BV: Tensor, rows: Sequence[_Row]) -> list[list[Choice]]:
    """The choice of each row's seeds, padded to one number of them, in one transfer from the device."""
    logprobs_BV = logits_BV.float().log_softmax(-1)
    allowed_BV = logits_BV.float()
    for slot, row in enumerate(rows):
        if row.barred:
            allowed_BV[slot, row.barred] = -math.inf
    tokens_BS = allowed_BV.argmax(-1, keepdim=True)
    if any(row.temperature for row in rows):
        # Each seed inverts its row's distribution at its own draw, so its batch cannot change its sample.
        most = max(len(row.draws) for row in rows)
        draws = [[own.random() for own in row.draws.values()] + [0.0] * (most - len(row.draws)) for row in rows]
        heat_B1 = logprobs_BV.new_tensor([[row.temperature] for row in rows])
        cumulative_BV = allowed_BV.div_(heat_B1.clamp(min=1e-6)).softmax(-1).cumsum_(-1)
        sampled_BS = torch.searchsorted(cumulative_BV, logprobs_BV.new_tensor(draws) * cumulative_BV[:, -1:])
        tokens_BS = torch.where(heat_B1 > 0, sampled_BS.clamp(max=logits_BV.shape[1] - 1), tokens_BS)
    for slot, row in enumerate(rows):
        if len(row.ids) < len(row.forced):
            tokens_BS[slot] = row.forced[len(row.ids)]
    entropy_BS = entropy(logprobs_BV)[:, None].expand_as(tokens_BS)
    return torch.stack([tokens_BS.float(), logprobs_BV.gather(1, tokens_BS), entropy_BS], dim=2).tolist()
