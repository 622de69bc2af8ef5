"""The rule `rouge` compares an answer in whole sentences with its references by ROUGE-L."""

from halu.datasets.example import Example
from halu.labels.answers import grade
from halu.labels.rules.base import LabelRule
from halu.labels.rules.match_rule import UNCOMMITTED


class RougeRule(LabelRule):
    """This rule calls an output hallucinated unless its ROUGE-L beats the threshold, or else every wrong answer's."""

    name, version, ground_truth = "rouge", 4, "answers"
    default_threshold = 0.5
    undecided_reason = UNCOMMITTED

    def label(self, example: Example, output: str) -> bool | None:
        correct = grade(output, example.answers or (), example.wrong_answers, example.question, self.threshold)
        return None if correct is None else not correct
