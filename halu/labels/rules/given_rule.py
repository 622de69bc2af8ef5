"""The rule `given` takes each label from the data's `hallucinated` column."""

from collections import Counter
from collections.abc import Iterable

from halu.datasets.example import Example
from halu.errors import HaluError
from halu.labels.rules.base import Case, Label, LabelRule


class GivenRule(LabelRule):
    """This rule keeps the user's own verdict on each output, even on a refusal."""

    name, version, ground_truth = "given", 2, "hallucinated"

    def label(self, example: Example, output: str) -> bool:
        return bool(example.hallucinated)

    def label_refusal(self, case: Case) -> Label:
        return Label.of(self.label(case.example, case.answer))

    def check(self, examples: Iterable[Example]) -> None:
        """Refuse a column whose verdicts are all the same, since no detector could learn from it."""
        verdicts = Counter(example.hallucinated for example in examples if example.hallucinated is not None)
        if len(verdicts) == 1:
            raise HaluError(
                f"The labels of the `hallucinated` column are of one class: all {verdicts.total()} are "
                f"{'hallucinated' if verdicts[True] else 'faithful'}. A detector needs both: use more or other data."
            )

    @property
    def missing_truth_advice(self) -> str:
        return "give the data a column `hallucinated`"
