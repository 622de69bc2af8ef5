"""The rule `judge` asks a language model whether an answer agrees with its references."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from halu.datasets.example import Example
from halu.errors import HaluError
from halu.labels.judge import EndpointJudge, LocalJudge, check_local_judge, judge_prompt, read_verdict
from halu.labels.rules.base import Case, Label, LabelRule
from halu.labels.rules.config import LabelConfig
from halu.models.config import ModelConfig, resolve_revision

_NO_REPLY = "the judge gave no reply, as happens when a prompt is past its context or is filtered"
_NO_VERDICT = "the judge's reply was neither Yes nor No"


class JudgeRule(LabelRule):
    """This rule calls an output hallucinated if the model `labels.judge` says that it is not correct.

    An endpoint gets one worker: it has a rate limit, and that worker already sends it several requests at a time.
    """

    name, version, ground_truth = "judge", 2, "answers"
    is_slow = True

    def __init__(self, config: LabelConfig, synonyms: str | None) -> None:
        super().__init__(config, synonyms)
        if not config.judge:
            raise HaluError("labels.rule=judge needs labels.judge. Set it to the name of the judging model.")
        url = config.judge_url
        self._endpoint = EndpointJudge(url, config.judge, config.judge_key_variable) if url else None
        self.local_model = None if url else config.judge

    def label(self, example: Example, output: str) -> bool | None:
        return self.label_batch([Case(example, output)])[0].hallucinated

    def label_batch(self, cases: Sequence[Case]) -> list[Label]:
        replies = self._judge.ask([judge_prompt(case.example, case.answer) for case in cases])
        return [_label_from(reply) for reply in replies]

    def check(self, examples: Iterable[Example]) -> None:
        if self.local_model:
            check_local_judge(ModelConfig(self.local_model))

    @property
    def settings(self) -> dict[str, Any]:
        if self._endpoint:
            return {"judge": self.config.judge, "judge_endpoint": self._endpoint.fingerprint}
        return {"judge": resolve_revision(ModelConfig(self.local_model or ""))}

    @property
    def source(self) -> str:
        return f"model-labelled by {self.config.judge}"

    @functools.cached_property
    def _judge(self) -> EndpointJudge | LocalJudge:
        """The judge: the endpoint if one is set, or else the local model, loaded on first use."""
        return self._endpoint or LocalJudge(self.local_model or "")


def _label_from(reply: str) -> Label:
    """Turn the judge's reply into a label. The judge was asked whether the answer is correct, so No is hallucinated."""
    correct = read_verdict(reply)
    return Label.of(None if correct is None else not correct, _NO_VERDICT if reply else _NO_REPLY)
