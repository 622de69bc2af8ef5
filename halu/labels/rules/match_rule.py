"""The rule `match` looks for one of the reference answers in the output."""

from halu.datasets.example import Example
from halu.labels.answers import grade, matches
from halu.labels.rules.base import Case, Label, LabelRule
from halu.labels.stance import non_answer

UNCOMMITTED = "the output commits to no one answer"


class MatchRule(LabelRule):
    """This rule calls an output hallucinated if it gives none of the right answers, or prefers a wrong one."""

    name, version, ground_truth = "match", 4, "answers"
    undecided_reason = UNCOMMITTED

    def label(self, example: Example, output: str) -> bool | None:
        correct = grade(output, example.answers or (), example.wrong_answers, example.question)
        return None if correct is None else not correct

    def label_refusal(self, case: Case) -> Label:
        """Accept a refusal where the right answer is itself "unknown" or "maybe"."""
        example = case.example
        expected = [reference for reference in example.answers or () if non_answer(reference)]
        is_right = matches(case.answer, expected, example.wrong_answers, example.question)
        return Label.of(False) if is_right else Label("refusal")
