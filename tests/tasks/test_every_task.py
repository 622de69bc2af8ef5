"""The checks that every task must pass."""

import json
import pickle
import string

import pytest

from halu.datasets.sources import DataConfig, read_examples
from halu.detectors.registry import DETECTORS
from halu.errors import HaluError
from halu.labels.rules import RULES, LabelConfig, Labeller
from halu.store.files import locate
from halu.tasks import TASKS, default_task, find_task
from halu.tasks.span import Span
from halu.tasks.task import EVERY_TASKS_COLUMNS

CELLS = {"image": "photo.png", "question": "What is it?", "objects": ["dog"], "answers": ["dog"]}

every_task = pytest.mark.parametrize("task", TASKS.values(), ids=str)


def read(task, row, folder):
    (folder / "data.jsonl").write_text(json.dumps(row))
    return read_examples(DataConfig(path=str(folder / "data.jsonl")), task, locate(folder))


@every_task
def test_it_is_found_by_name_and_can_be_sent_to_a_worker(task):
    assert find_task(str(task)) is task
    copy = pickle.loads(pickle.dumps(task))
    assert copy == task and hash(copy) == hash(task)


@every_task
def test_its_columns_are_distinct_and_include_the_common_ones(task):
    assert task.required_columns and len(set(task.columns)) == len(task.columns)
    assert set(EVERY_TASKS_COLUMNS) <= set(task.optional_columns)


@every_task
def test_its_prompts_have_a_place_for_the_question_and_nothing_else(task):
    assert task.max_new_tokens > 0
    for prompt in (task.prompt, *(prompt for prompt in task.family_prompts.values() if prompt is not None)):
        places = {name for _, name, _, _ in string.Formatter().parse(prompt) if name}
        assert places == ({"question"} if task.takes_question else set())


@every_task
def test_its_rules_exist_and_it_reads_their_ground_truth(task):
    assert "given" in task.label_rules and task.rule_for_wrong_answers in (None, *task.label_rules)
    for name in task.label_rules:
        assert RULES[name].ground_truth in task.columns
        assert RULES[name].span_kind in (None, task.span_kind)
    assert RULES[task.label_rules[0]].span_kind == task.span_kind


@every_task
def test_its_default_detectors_exist(task):
    assert set(task.default_detectors) <= set(DETECTORS)
    assert len(set(task.default_detectors)) == len(task.default_detectors)


@every_task
def test_a_table_of_its_columns_is_read_and_labelled_by_default(task, tmp_path):
    examples = read(task, {name: CELLS[name] for name in task.columns if name in CELLS}, tmp_path)
    labeller = Labeller.for_examples(LabelConfig(), task, examples, bare_photos=False)
    assert labeller.source == task.label_rules[0]
    assert [row["hallucinated"] for row in labeller.label(examples * 2, ["A dog.", "A cat."])] == [False, True]


@every_task
def test_a_table_without_a_required_column_is_refused(task, tmp_path):
    for missing in task.required_columns:
        with pytest.raises(HaluError, match=missing):
            read(task, {name: CELLS[name] for name in task.columns if name in CELLS and name != missing}, tmp_path)


def test_the_default_task_suits_the_model_and_a_typo_gets_a_suggestion():
    assert [default_task(sees_images).takes_image for sees_images in (True, False)] == [True, False]
    with pytest.raises(HaluError, match="Did you mean caption"):
        find_task("captions")


def test_a_span_stores_only_what_is_set():
    span = Span("dog", 0, 3, hallucinated=False)
    assert span.to_json() == {"category": "dog", "start": 0, "end": 3, "hallucinated": False}
    assert Span.from_json(span.to_json()) == span
