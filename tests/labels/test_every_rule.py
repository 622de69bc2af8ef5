"""The checks that every label rule must pass, a user's own included."""

import json
import pickle
from dataclasses import replace

import pyarrow as pa
import pytest

from halu.datasets.example import Example
from halu.errors import HaluError
from halu.labels.rules import LABELS, RULES, Case, LabelConfig, Labeller
from halu.labels.rules.config import RULE_NAMES
from halu.tasks import TASKS
from halu.tasks.span import Span

FAITHFUL = Example("a", "a", question="What is it?", objects=("dog",), answers=("dog",), hallucinated=False)
HALLUCINATED = replace(FAITHFUL, id="b", hallucinated=True)
EXAMPLES, OUTPUTS = [FAITHFUL, HALLUCINATED], ["A dog.", "A cat."]
USERS_FILE = """
from halu.labels.rules import Label, LabelRule

def function(example, output):
    return "dog" not in output

class Subclass(LabelRule):
    ground_truth = "answers"

    def label(self, example, output):
        return example.answers[0] not in output

class Batched(Subclass):
    def label_batch(self, cases):
        return [Label.of("dog" not in case.answer) for case in cases]
"""


class Stream:
    """Examples that can be read again and again, but have no length or index."""

    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


@pytest.fixture(params=[*RULES, "function", "Subclass", "Batched"])
def make(request, tmp_path):
    """A function that makes a labeller with each rule in turn."""
    config = LabelConfig(request.param if request.param in RULES else f"{tmp_path}/mine.py:{request.param}")
    (tmp_path / "mine.py").write_text(USERS_FILE)
    if request.param == "judge":
        server = request.getfixturevalue("server")
        server.answer = lambda body: (
            200,
            {"choices": [{"message": {"content": "No" if "cat" in str(body) else "Yes"}}]},
        )
        config = replace(config, judge="m", judge_url=server.url)
    task = next(task for task in TASKS.values() if config.rule in task.label_rules or config.rule not in RULES)

    def make(examples=EXAMPLES, **settings):
        return Labeller.for_examples(replace(config, **settings), task, Stream(examples), bare_photos=False)

    return make


def test_the_config_knows_every_rule():
    assert ("auto", *RULES) == RULE_NAMES
    with pytest.raises(HaluError, match="Did you mean rouge"):
        LabelConfig("rogue")


def test_it_tells_a_hallucination_from_a_faithful_output_alone_or_in_a_batch(make):
    labeller = make()
    rows = labeller.label(EXAMPLES, OUTPUTS)
    assert [(row["id"], row["status"], row["hallucinated"]) for row in rows] == [
        ("a", "labelled", False),
        ("b", "labelled", True),
    ]
    assert labeller.label(EXAMPLES[::-1], OUTPUTS[::-1]) == rows[::-1]
    assert list(map(labeller.rule.label, EXAMPLES, OUTPUTS)) == [False, True]
    assert labeller.label([], []) == []
    stored = pa.Table.from_pylist(rows, LABELS).to_pylist()
    assert stored == [{name: row[name] for name in LABELS.names} for row in rows]


def test_it_reads_only_the_final_answer(make):
    rows = make().label(EXAMPLES, ["<think>A cat?</think>A dog.", "<think>A dog?</think>A cat."])
    assert [row["hallucinated"] for row in rows] == [False, True]


def test_empty_outputs_and_refusals_are_counted_apart(make):
    labeller = make()
    rows = labeller.label([HALLUCINATED] * 5, ["", "A cat.", "<think>A cat", "I don't know.", "A cat."])
    refusal = ("labelled", True) if labeller.source == "given" else ("refusal", None)
    found = [(row["status"], row["hallucinated"]) for row in rows]
    assert found == [("empty", None), ("labelled", True), ("empty", None), refusal, ("labelled", True)]


def test_an_example_without_its_ground_truth_gets_no_label(make):
    labeller, bare = make(), Example("c", "c")
    [row] = labeller.label([bare], ["A cat."])
    if (column := labeller.rule.ground_truth) is None:
        assert row["hallucinated"] is True and make([bare]).recipe == labeller.recipe
        return
    assert (row["status"], row["hallucinated"]) == ("unlabelled", None) and column in row["reason"]
    with pytest.raises(HaluError, match=f"nothing to label by: give the data a column `{column}`"):
        make([bare])


def test_it_marks_spans_if_it_says_so(make):
    labeller = make()
    [label] = labeller.rule.label_batch([Case(HALLUCINATED, "<think>Hm</think>A cat.")])
    assert label.mentions == ([Span("cat", 19, 22, hallucinated=True)] if labeller.span_kind else None)


def test_a_worker_gets_the_same_recipe_and_labels_without_the_users_files(make, tmp_path):
    labeller = make()
    rows = labeller.label(EXAMPLES, OUTPUTS)
    sent = pickle.dumps(labeller)
    (tmp_path / "mine.py").unlink()
    copy = pickle.loads(sent)
    assert copy.label(EXAMPLES, OUTPUTS) == rows
    assert json.loads(json.dumps(copy.recipe)) == labeller.recipe and str(tmp_path) not in str(copy.recipe)
    assert copy.source and copy.rule.version >= 1


def test_a_threshold_is_in_the_recipe_or_refused(make):
    if make().rule.default_threshold is None:
        with pytest.raises(HaluError, match=r"labels\.threshold is for the rules chair and rouge"):
            make(threshold=0.25)
    else:
        assert make(threshold=0.25).recipe != make().recipe == make(threshold=make().rule.default_threshold).recipe
