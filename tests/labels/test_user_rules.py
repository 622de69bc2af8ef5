import json
import os
import re
import shutil
from pathlib import Path

import pytest

import halu
from halu.cli import main
from halu.datasets.example import Example
from halu.errors import HaluError
from halu.labels.rules import LabelConfig, Labeller
from halu.tasks import QA, TASKS

EXAMPLE = Example("q7", "q7", question="When?", context="It opened in 1889.", answers=("1889",))


@pytest.fixture
def labeller(tmp_path):
    def labeller(source, name="rule", task=QA, file="mine.py"):
        (tmp_path / file).write_text(source)
        return Labeller.for_examples(LabelConfig(f"{tmp_path / file}:{name}"), task, [EXAMPLE], bare_photos=False)

    return labeller


def verdicts(labeller, outputs, example=EXAMPLE):
    return [row["hallucinated"] for row in labeller.label([example] * len(outputs), outputs)]


def test_the_manuals_examples_label(labeller):
    page = (Path(__file__).parents[2] / "docs/labels.md").read_text()
    function, subclass = re.findall(r"```python\n(.*?)```", page.partition("## Your own rule")[2], re.S)
    assert verdicts(labeller(function, "invents_a_number"), ["In 1889.", "In 1901."]) == [False, True]
    [row] = labeller(function, "invents_a_number").label([Example("q", "q")], ["In 1889."])
    assert (row["status"], row["reason"]) == ("unlabelled", "the label rule returned None")
    assert verdicts(labeller(subclass, "Exact"), ["1889", "In 1889."]) == [False, True]


@pytest.mark.parametrize("task", TASKS.values(), ids=str)
def test_a_rule_suits_any_task_has_its_own_stage_and_may_return_numpys_bool(labeller, task):
    own = labeller("import numpy\ndef rule(example, output): return numpy.bool_(True)", task=task)
    assert verdicts(own, ["x"])[0] is True
    assert own.asks_a_model and own.source == "mine.py:rule"


def test_an_edit_or_another_name_is_another_recipe_but_a_move_is_not(labeller):
    source = "def rule(example, output): return True\nother = rule\n"
    first, edited = labeller(source), labeller(source.replace("True", "False"))
    assert edited.recipe != first.recipe != labeller(source, "other").recipe
    assert labeller(source, file="moved.py").recipe == first.recipe
    assert (verdicts(first, ["x"]), verdicts(edited, ["x"])) == ([True], [False])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def rules(example, output): ...", "defines no 'rule'. Did you mean rules"),
        ("def rule(:", "failed to load: SyntaxError"),
        ("\nimport no_such_package", r"ModuleNotFoundError.*line 2 of"),
        ("rule = 3", "is not a label rule"),
        ("class rule: ...", "is not a label rule"),
        ("def rule(output): ...", "is not a label rule"),
        ("from halu.labels.rules import LabelRule\nclass rule(LabelRule): ...", "could not be created.*abstract"),
        (
            "from halu.labels.rules import LabelRule\nclass rule(LabelRule):\n ground_truth = 'answer'\n label = print",
            "no field of an example",
        ),
    ],
)
def test_a_rule_that_cannot_work_is_refused_at_once_and_every_time(labeller, source, message):
    for _ in range(2):
        with pytest.raises(HaluError, match=message):
            labeller(source)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(HaluError, match=r"no file .*gone\.py"):
        Labeller.for_examples(LabelConfig(f"{tmp_path}/gone.py:rule"), QA, [EXAMPLE], bare_photos=False)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 'no'", "returned 'no' for example q7.*not str"),
        ("return 0.3", "returned 0.3 for example q7"),
        ("return 1", "returned 1 for example q7"),
        ("return {}[output]", r"mine\.py:rule failed on example q7: KeyError: 'x' \(line 3 of"),
        ("raise SystemExit(0)", "failed on example q7: SystemExit"),
    ],
)
def test_a_wrong_result_or_an_exception_names_the_example(labeller, body, message):
    own = labeller(f"def rule(example, output):\n if example.id != 'q7': return True\n {body}")
    with pytest.raises(HaluError, match=message):
        own.label([Example("q1", "q1"), EXAMPLE], ["x", "x"])


def test_a_batch_must_give_a_label_for_each_case(labeller):
    source = "from halu.labels.rules import *\nclass rule(LabelRule):\n label = print\n label_batch = lambda *_: [True]"
    with pytest.raises(HaluError, match=r"example q7\. It must return one Label for each case"):
        verdicts(labeller(source), ["x"])


def test_a_ray_worker_labels_stored_outputs_without_the_file(caption_run, tmp_path):
    experiment, store = caption_run[0], shutil.copytree(caption_run[1], tmp_path / "store")
    generations = set(store.glob("artifacts/generations*/*"))
    # The file deletes itself as the driver loads it, so a worker can have only the text that was sent.
    (tmp_path / "mine.py").write_text(
        "import os, pathlib\n"
        "pathlib.Path(__file__).unlink(missing_ok=True)\n"
        "def odd(example, output):\n"
        f"    assert os.getpid() != {os.getpid()} and isinstance(example.objects, tuple)\n"
        "    return len(output) % 2 == 1\n"
    )
    changes = {"name": "own", "labels": {"rule": f"{tmp_path}/mine.py:odd"}, "detectors": ["length"], "sweep": {}}
    results = halu.run(experiment | changes, store)
    assert set(results.labels) == {"mine.py:odd"}
    table = halu.table("own", store).dropna()
    assert len(table) > 100 and list(table.hallucinated) == [len(output) % 2 == 1 for output in table.output]
    assert set(store.glob("artifacts/generations*/*")) == generations


def test_a_rule_that_reads_ids_labels_copies_of_an_example_apart(caption_run, photos, tmp_path):
    experiment, store = caption_run[0], shutil.copytree(caption_run[1], tmp_path / "store")
    rows = [json.loads(line) for line in photos.read_text().splitlines()[:10]]
    copies = [row | {"id": row["id"] + end, "image": str(photos.parent / row["image"])} for row in rows for end in "ab"]
    (tmp_path / "copies.jsonl").write_text("\n".join(map(json.dumps, copies)))
    (tmp_path / "mine.py").write_text("def by_id(example, output): return example.id.endswith('a')")
    changes = {"name": "ids", "data": str(tmp_path / "copies.jsonl"), "labels": {"rule": f"{tmp_path}/mine.py:by_id"}}
    changes |= {"detectors": ["length"], "sweep": {}}
    (tmp_path / "ids.yaml").write_text(json.dumps(experiment | changes))
    assert main(["collect", str(tmp_path / "ids.yaml"), "--store", str(store)]) == 0
    table = halu.table("ids", store)
    assert len(table) == 20 and list(table.hallucinated) == [id.endswith("a") for id in table.id]
