"""Gates, which score partway through a generation and let what passes continue from the same KV cache."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from halu.features.taps import before_taps
from halu.inference.engine import Engine, checked_row
from halu.inference.interfaces import Request, Row
from halu.inference.prefill import Prefix
from halu.models.model import Prompt

Judge = Callable[[Sequence[Row]], list[Row]]
"""A function from rows of features to their verdicts, each with `risk` and `flagged`, or with `error`."""


def gate_prompts(
    engine: Engine, requests: Sequence[Request], groups: Collection[str], judge: Judge, abstain: bool
) -> list[Row]:
    """Score each prompt after its prefill, and return the verdicts, with an `output` where one was decoded.

    `groups` are the tap groups that the detector reads. With `abstain`, a flagged prompt is not decoded.
    """

    def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
        # The engine calls `work` again after running out of memory, so no verdict may outlive one call.
        waiting: dict[str, Row] = {}

        def passes(prefix: Prefix) -> bool:
            [verdict] = judge([checked_row(prefix.id, before_taps(prefix.states, prefix.logits_V, groups))])
            waiting[prefix.id] = verdict
            return "error" not in verdict and not (abstain and verdict["flagged"])

        for row in engine.continue_from(filter(passes, engine.prefill(prompts, groups)), (), requests):
            verdict = waiting.pop(row["id"])
            yield row if "error" in row else verdict | {"output": row["text"]}
        yield from waiting.values()

    return engine.run(requests, work)


def gate_openings(
    engine: Engine,
    requests: Sequence[Request],
    groups: Collection[str],
    judge: Judge,
    tokens: int,
    finishes: Callable[[Row], bool],
) -> list[Row]:
    """Score the first `tokens` tokens of each output, and return the verdicts.

    The rest of an output is decoded only where `finishes(verdict)` is true. `groups` are the tap groups that the
    detector reads.
    """
    openings = [replace(request, limit=tokens) for request in requests]

    def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
        for drafts in engine.drafts(prompts, groups, openings):
            verdicts = judge([row for _, row in drafts])
            going = [
                at
                for at, ((_, row), verdict) in enumerate(zip(drafts, verdicts, strict=True))
                if "error" not in verdict and row["truncated"] and finishes(verdict)
            ]
            outputs = engine.resume([drafts[at][0] for at in going], [drafts[at][1]["token_ids"] for at in going])
            for at, ids in zip(going, outputs, strict=True):
                verdicts[at]["output"] = engine.model.detokenize(ids)[0]
            yield from verdicts

    return engine.run(requests, work)
