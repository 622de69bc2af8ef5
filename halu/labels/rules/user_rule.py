"""This module runs a user's own label rule, which an experiment names as `labels.rule=FILE.py:NAME`."""

import inspect
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from halu.datasets.example import Example
from halu.errors import HaluError
from halu.labels.rules.base import Case, Label, LabelRule
from halu.labels.rules.config import LabelConfig
from halu.plugins import Plugin
from halu.store.records import fingerprint


class UserRule(LabelRule):
    """This rule wraps a user's function or `LabelRule` subclass, checks what it returns, and reports its errors.

    Its recipe holds a digest of the file's text and the name, so an edited rule never reuses labels.
    """

    is_slow = may_read_ids = True

    def __init__(self, config: LabelConfig, synonyms: str | None, plugin: Plugin) -> None:
        super().__init__(config, synonyms)
        self.name, self._plugin = plugin.name, plugin
        self._rule = rule = _build_rule(plugin, config, synonyms)
        self.version, self.ground_truth, self.span_kind = rule.version, rule.ground_truth, rule.span_kind
        self.default_threshold, self.max_workers = rule.default_threshold, rule.max_workers
        self.local_model, self.finds_objects = rule.local_model, rule.finds_objects
        if self.ground_truth is not None and self.ground_truth not in Example.__dataclass_fields__:
            raise HaluError(
                f"The label rule {plugin} has ground_truth={self.ground_truth!r}, which is no field of an example. "
                f"Choose from {', '.join(Example.__dataclass_fields__)}."
            )

    def label(self, example: Example, output: str) -> bool | None:
        return self.label_batch([Case(example, output)])[0].hallucinated

    def label_batch(self, cases: Sequence[Case]) -> list[Label]:
        if type(self._rule).label_batch is not LabelRule.label_batch:
            return self._checked_labels(self._rule.label_batch, cases)
        # The cases go one at a time, so that an error names the very example.
        return [label for case in cases for label in self._checked_labels(self._rule.label_batch, [case])]

    def label_refusal(self, case: Case) -> Label:
        return self._checked_labels(lambda _: [self._rule.label_refusal(case)], [case])[0]

    def check(self, examples: Iterable[Example]) -> None:
        with self._plugin.reporting_errors(f"The label rule {self._plugin} refused the data"):
            self._rule.check(examples)

    @property
    def settings(self) -> dict[str, Any]:
        with self._plugin.reporting_errors(f"The label rule {self._plugin} failed to give its settings as JSON"):
            return {"rule_code": fingerprint([self.name, self._plugin.source, self._rule.settings])}

    @property
    def source(self) -> str:
        return str(self._plugin)

    def _checked_labels(self, labelling: Callable[[Sequence[Case]], Any], cases: Sequence[Case]) -> list[Label]:
        """Run the user's code on the cases. An exception or a wrong result becomes an error that names the examples."""
        ids = [case.example.id for case in cases]
        where = f"example {ids[0]}" if len(ids) == 1 else f"the batch of examples {reprlib.repr(ids)}"
        with self._plugin.reporting_errors(f"The label rule {self._plugin} failed on {where}"):
            labels = list(labelling(cases))
        if len(labels) != len(cases) or not all(isinstance(label, Label) for label in labels):
            raise HaluError(
                f"The label rule {self._plugin} returned {reprlib.repr(labels)} for {where}. "
                "It must return one Label for each case."
            )
        for id, label in zip(ids, labels, strict=True):
            if not isinstance(verdict := label.hallucinated, bool | np.bool_ | None):
                raise HaluError(
                    f"The label rule {self._plugin} returned {reprlib.repr(verdict)} for example {id}. "
                    f"It must return a bool (True is hallucinated) or None for no label, not {type(verdict).__name__}."
                )
        return labels


class _FunctionRule(LabelRule):
    """This rule labels with a function `(example, output) -> bool | None`."""

    function: Callable[[Example, str], bool | None]
    undecided_reason = "the label rule returned None"

    def label(self, example: Example, output: str) -> bool | None:
        return self.function(example, output)


def _build_rule(plugin: Plugin, config: LabelConfig, synonyms: str | None) -> LabelRule:
    """Load the plugin, and make a rule of the class or function that it names."""
    found = plugin.load()
    if isinstance(found, type) and issubclass(found, LabelRule):
        with plugin.reporting_errors(f"The label rule {plugin} could not be created"):
            return found(config, synonyms)
    if isinstance(found, type) or not _takes_two_arguments(found):
        raise HaluError(
            f"{plugin} is not a label rule. Make it a function `(example, output)` that returns True, False or None, "
            "or a subclass of halu.labels.rules.LabelRule."
        )
    rule = _FunctionRule(config, synonyms)
    rule.function = found
    return rule


def _takes_two_arguments(function: Any) -> bool:
    """Return whether this can be called as `function(example, output)`."""
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True
