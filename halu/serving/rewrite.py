"""Rewriting a caption: decoding starts again just before a risky mention, with that object's tokens barred."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from halu.detectors.mentions import mention_tokens
from halu.inference.engine import Engine
from halu.inference.interfaces import Request, Row
from halu.inference.prefill import Prefix
from halu.labels.vocabulary import Mention, Vocabulary
from halu.models.model import Model, Prompt
from halu.serving.gates import Judge

MENTION_THRESHOLD = 0.3
ROUNDS = 3


@dataclass
class _Draft:
    """A caption that is being rewritten: its prompt's KV cache, its latest text and verdict, and what is barred."""

    prefix: Prefix
    row: Row
    verdict: Row
    barred_ids: set[int] = field(default_factory=set)
    barred: list[str] = field(default_factory=list)

    def first_risky_mention(self, threshold: float) -> Any:
        """Return the first scored mention whose risk is above `threshold`, or None."""
        return next((mention for mention in self.verdict.get("objects", ()) if mention["risk"] > threshold), None)


def rewrite(
    engine: Engine,
    requests: Sequence[Request],
    groups: Collection[str],
    judge: Judge,
    threshold: float,
    vocabulary: Vocabulary,
) -> list[Row]:
    """Generate captions, and rewrite each until no mention's risk is above `threshold`.

    Returns each caption's verdict, with the categories that were `barred`. A caption that is still risky after `ROUNDS`
    tries ends with its last safe sentence.
    """

    def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
        for firsts in engine.drafts(prompts, groups, requests):
            verdicts = judge([row for _, row in firsts])
            drafts = [_Draft(*first, verdict) for first, verdict in zip(firsts, verdicts, strict=True)]
            for tries_left in reversed(range(ROUNDS + 1)):
                if not (risky := [draft for draft in drafts if draft.first_risky_mention(threshold)]):
                    break
                starts = [
                    _bar_and_truncate(engine.model, draft, threshold, vocabulary, not tries_left) for draft in risky
                ]
                prefixes, barred = [draft.prefix for draft in risky], [draft.barred_ids for draft in risky]
                rows = engine.teacher_force(
                    prefixes, engine.resume(prefixes, starts, barred) if tries_left else starts, groups
                )
                for draft, row, verdict in zip(risky, rows, judge(rows), strict=True):
                    draft.row, draft.verdict = row, verdict
            yield from (draft.verdict | {"barred": draft.barred} for draft in drafts)

    return engine.run(requests, work)


def _bar_and_truncate(
    model: Model, draft: _Draft, threshold: float, vocabulary: Vocabulary, whole_sentence: bool
) -> list[int]:
    """Bar the draft's first risky mention, and return the tokens that come before it.

    With `whole_sentence`, the tokens stop at the end of the last sentence before the mention.
    """
    found, ids, ends = draft.first_risky_mention(threshold), draft.row["token_ids"], draft.row["token_ends"]
    mention = Mention(found["category"], found["start"], found["end"])
    at = mention_tokens(mention, ends)[0]
    # A longer form's first token also begins other words, so it is barred only once it has been tried.
    forms = [
        model.tokenize(form, after=":") for word in vocabulary.words(mention.category) for form in (word, word.title())
    ]
    draft.barred_ids |= {ids[at], *(form[0] for form in forms if len(form) == 1)}
    draft.barred += [mention.category] * (mention.category not in draft.barred)
    if not whole_sentence:
        return ids[:at]
    stops = [stop.end() for stop in re.finditer(r"[.!?](?=\s)", draft.row["text"][: mention.start])]
    return [id for id, end in zip(ids, ends, strict=True) if stops and end <= stops[-1]]
