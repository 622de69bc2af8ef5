"""Scoring partway through a generation, and letting what passes go on from the same cache."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from halu.models.engine import Engine, Request, Row, checked_row
from halu.models.model import Prompt
from halu.models.prefill import Prefix
from halu.models.taps import before_taps

Judge = Callable[[Sequence[Row]], list[Row]]


def gate_prompts(
    engine: Engine, requests: Sequence[Request], groups: Collection[str], judge: Judge, abstain: bool
) -> list[Row]:
    verdicts: dict[str, Row] = {}

    def passes(prefix: Prefix) -> bool:
        [verdicts[prefix.id]] = judge([checked_row(prefix.id, before_taps(prefix.states, prefix.logits_V, groups))])
        return _passes(verdicts[prefix.id], abstain)

    def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
        passed = set()
        for row in engine.continue_from(filter(passes, engine.prefill(prompts, groups)), (), requests):
            passed.add(row["id"])
            yield row if "error" in row else verdicts[row["id"]] | {"output": row["text"]}
        yield from (verdict for id, verdict in verdicts.items() if id not in passed)

    return engine.run(requests, work)


def gate_openings(
    engine: Engine, requests: Sequence[Request], groups: Collection[str], judge: Judge, abstain: bool, tokens: int
) -> list[Row]:
    openings = [replace(request, limit=tokens) for request in requests]

    def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
        for drafts in engine.drafts(prompts, groups, openings):
            verdicts = judge([row for _, row in drafts])
            going = [at for at, (_, row) in enumerate(drafts) if _passes(verdicts[at], abstain) and row["truncated"]]
            outputs = engine.go_on([drafts[at][0] for at in going], [drafts[at][1]["token_ids"] for at in going])
            for at, ids in zip(going, outputs, strict=True):
                verdicts[at]["output"] = engine.model.detokenize(ids)[0]
            yield from verdicts

    return engine.run(requests, work)


def _passes(verdict: Row, abstain: bool) -> bool:
    return "error" not in verdict and not (abstain and verdict["flagged"])
