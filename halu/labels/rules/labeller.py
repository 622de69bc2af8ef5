"""This module chooses a data set's label rule, and applies it to outputs."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from halu.datasets.example import Example
from halu.errors import HaluError
from halu.labels.rules.base import Case, Label, LabelRule, ObjectScores
from halu.labels.rules.chair_rule import ChairRule
from halu.labels.rules.config import DEFAULT_OBJECT_DETECTOR, LabelConfig
from halu.labels.rules.given_rule import GivenRule
from halu.labels.rules.judge_rule import JudgeRule
from halu.labels.rules.match_rule import MatchRule
from halu.labels.rules.rouge_rule import RougeRule
from halu.labels.rules.user_rule import UserRule
from halu.labels.stance import non_answer
from halu.labels.vocabulary import Vocabulary, read_synonyms
from halu.plugins import Plugin, names_a_plugin
from halu.tasks import Task
from halu.tasks.task import SpanKind

RULES: dict[str, type[LabelRule]] = {
    rule.name: rule for rule in (GivenRule, ChairRule, MatchRule, RougeRule, JudgeRule)
}


@dataclass
class Labeller:
    """A labeller applies one rule, and sets aside the outputs that no rule should judge.

    It is sent to the workers with all that it needs, so they read none of the user's files.

    Args:
        config: The label settings. Their `rule` is not `auto`: `for_examples` resolves that.
        synonyms: The text of the user's vocabulary, or None for COCO's.
    """

    config: LabelConfig
    synonyms: str | None

    def __post_init__(self) -> None:
        self._plugin = Plugin.read(self.config.rule) if names_a_plugin(self.config.rule) else None

    def __getstate__(self) -> dict[str, Any]:
        """Leave the rule out of a pickle, since it may hold a model or a user's code. A worker builds its own."""
        return {name: value for name, value in vars(self).items() if name != "rule"}

    @staticmethod
    def for_examples(config: LabelConfig, task: Task, examples: Iterable[Example], bare_photos: bool) -> "Labeller":
        """Choose the rule for a data set, and refuse now whatever would fail after the model has run.

        Args:
            examples: The data set. It is read several times, and never held in memory.
            bare_photos: Whether it is a folder of photos without annotations, which need an object detector.
        """
        name = _default_rule(config, task, examples) if config.rule == "auto" else config.rule
        if name in RULES and name not in task.label_rules:
            raise HaluError(
                f"labels.rule={name} does not suit the task {task}. Choose from {', '.join(task.label_rules)}, "
                "or write a rule of your own as FILE.py:NAME."
            )
        object_detector = config.object_detector or (DEFAULT_OBJECT_DETECTOR if bare_photos else None)
        labeller = Labeller(
            replace(config, rule=name, object_detector=object_detector), read_synonyms(config.vocabulary)
        )
        rule = labeller.rule
        if config.threshold is not None and (rule.default_threshold is None or not 0 <= config.threshold < 1):
            takers = " and ".join(name for name, kind in RULES.items() if kind.default_threshold is not None)
            raise HaluError(
                f"labels.threshold is for the rules {takers}, and lies from 0 to below 1. "
                f"Remove it or change it: it is {config.threshold}, and the rule is {rule.name}."
            )
        if not rule.finds_objects and rule.ground_truth and not any(map(labeller._has_truth, examples)):
            raise HaluError(f"There is nothing to label by: {rule.missing_truth_advice}.")
        rule.check(examples)
        return labeller

    @functools.cached_property
    def rule(self) -> LabelRule:
        """The rule itself. Each process builds it once."""
        if self._plugin:
            return UserRule(self.config, self.synonyms, self._plugin)
        return RULES[self.config.rule](self.config, self.synonyms)

    @property
    def finds_objects(self) -> bool:
        """Whether an object detector must score each picture before its caption is labelled."""
        return self.rule.finds_objects

    @property
    def asks_a_model(self) -> bool:
        """Whether labelling may take a model's time, as with a judge or a user's rule, and so has its own stage."""
        return self.rule.is_slow

    @property
    def span_kind(self) -> SpanKind | None:
        """The kind of span that its labels mark, if any."""
        return self.rule.span_kind

    @property
    def source(self) -> str:
        """Where the labels come from, as the results state it."""
        return self.rule.source

    @property
    def recipe(self) -> dict[str, Any]:
        """Everything beside the rule's version that decides the labels. It names their artifact."""
        rule = self.rule
        return {"rule": rule.name, "threshold": rule.threshold, "vocabulary": self.synonyms, **rule.settings}

    @property
    def vocabulary(self) -> Vocabulary:
        """The object categories that captions are checked for."""
        return Vocabulary.of(self.synonyms)

    def label(
        self, examples: Sequence[Example], outputs: Sequence[str], detected: Sequence[ObjectScores | None] | None = None
    ) -> list[dict[str, Any]]:
        """Return a row of `LABELS` for each output, with its example's `id`.

        `detected` holds an object detector's scores for each photo. They stand in where it has no `objects`.
        """
        cases = [Case(*parts) for parts in zip(examples, outputs, detected or [None] * len(examples), strict=True)]
        set_aside = [self._label_if_set_aside(case) for case in cases]
        answers = [case for case, label in zip(cases, set_aside, strict=True) if label is None]
        judged = iter(self.rule.label_batch(answers) if answers else ())
        labels = [label or next(judged) for label in set_aside]
        return [{"id": example.id, **label.to_row()} for example, label in zip(examples, labels, strict=True)]

    def _label_if_set_aside(self, case: Case) -> Label | None:
        """Label an empty output, a refusal or an example without ground truth. Return None for any other case."""
        kind = non_answer(case.output)
        if kind == "empty":
            return Label("empty")
        if not self._has_truth(case.example) and case.object_scores is None:
            return Label.of(None, f"the data gives no `{self.rule.ground_truth}`")
        return self.rule.label_refusal(case) if kind == "refusal" else None

    def _has_truth(self, example: Example) -> bool:
        """Return whether the example has the ground truth that the rule needs, if it needs any."""
        return self.rule.ground_truth is None or getattr(example, self.rule.ground_truth) is not None


def _default_rule(config: LabelConfig, task: Task, examples: Iterable[Example]) -> str:
    """Return the rule that `auto` stands for: a judge if one is named, the data's own verdicts, or the task's rule."""
    if config.judge:
        return JudgeRule.name
    if any(example.hallucinated is not None for example in examples):
        return GivenRule.name
    if task.rule_for_wrong_answers and any(example.wrong_answers for example in examples):
        return task.rule_for_wrong_answers
    return task.label_rules[0]
