import json
import pickle

import pytest

from halu.datasets.example import Example
from halu.errors import HaluError
from halu.labels.rules import LabelConfig, Labeller
from halu.tasks import CAPTION, QA

CAPITAL = Example("q", "q", question="What is the capital of France?", answers=("Paris",))


def labelled(config, example, outputs, task=QA):
    rows = Labeller.for_examples(config, task, [example], bare_photos=False).label([example] * len(outputs), outputs)
    return [row["hallucinated"] if row["status"] == "labelled" else row["status"] for row in rows]


def test_empty_outputs_and_refusals_are_counted_apart():
    outputs = ["Paris.", "Lyon.", " ", ":", "I don't know."]
    assert labelled(LabelConfig(), CAPITAL, outputs) == [False, True, "empty", "empty", "refusal"]


def test_the_chair_threshold_moves_the_label():
    photo, captions = Example("p", "p", objects=("dog", "bench")), ["A dog on a bench.", "A dog and a cat on a bench."]
    assert labelled(LabelConfig(), photo, captions, CAPTION) == [False, True]
    assert labelled(LabelConfig(threshold=0.4), photo, captions, CAPTION) == [False, False]


def test_a_row_with_no_truth_is_not_taken_for_a_hallucination():
    known, unknown = Example("a", "a", objects=()), Example("b", "b")
    labeller = Labeller.for_examples(LabelConfig(), CAPTION, [known, unknown], bare_photos=False)
    assert [row["status"] for row in labeller.label([known, unknown], ["A dog."] * 2)] == ["labelled", "unlabelled"]
    with pytest.raises(
        HaluError, match=r"give the data a column `objects`, or `hallucinated` .*, or set labels\.object_detector"
    ):
        Labeller.for_examples(LabelConfig(), CAPTION, [unknown], bare_photos=False)
    assert "model-labelled" in Labeller.for_examples(LabelConfig(), CAPTION, [unknown], bare_photos=True).source


def test_a_column_of_one_class_is_refused():
    examples = [Example("a", "a", hallucinated=True), Example("b", "b"), Example("c", "c", hallucinated=True)]
    with pytest.raises(HaluError, match="one class: all 2 are hallucinated"):
        Labeller.for_examples(LabelConfig(), QA, examples, bare_photos=False)


def test_an_endpoint_judges_and_its_key_is_in_nothing_that_is_stored(server):
    def answer(body):
        reply = "Yes" if "City of Light" in str(body) else "No" if "Lyon" in str(body) else "Hmm"
        return 200, {"choices": [{"message": {"content": reply}}]}

    server.answer, config = answer, LabelConfig(judge="grader", judge_url=server.url)
    assert labelled(config, CAPITAL, ["The City of Light", "Lyon", "Nice"]) == [False, True, "unlabelled"]
    assert {key for _, key, _ in server.seen} == {f"Bearer {server.key}"}
    labeller = Labeller.for_examples(config, QA, [CAPITAL], bare_photos=False)
    assert server.key.encode() not in pickle.dumps((labeller, labeller.recipe, labeller.source))
    with pytest.raises(HaluError, match="no password"):
        LabelConfig(judge="grader", judge_url="http://me:sk-secret@127.0.0.1/v1")


def detected(captions, config=None, photo=None):
    photo = photo or Example("p", "p")
    labeller = Labeller.for_examples(config or LabelConfig(), CAPTION, [photo], bare_photos=True)
    scores = dict.fromkeys(labeller.vocabulary.categories, 0.001) | {"dog": 0.99, "bench": 0.5}
    scores |= {"motorcycle": 0.9, "fork": 0.1, "zebra": 0.1}
    rows = labeller.label([photo] * len(captions), captions, [scores] * len(captions))
    return [(row["hallucinated"], [mention["hallucinated"] for mention in row["mentions"]]) for row in rows]


def test_a_mention_is_invented_only_where_the_detector_is_sure():
    captions = ["A dog.", "A dog on a bench.", "A cat on a bench.", "A table.", "A desk."]
    assert detected(captions) == [
        (False, [False]),
        (None, [False, None]),
        (True, [True, None]),
        (True, [True]),
        (None, [None]),
    ]
    assert detected(["A zebra, a fork, a bike and a bicycle."]) == [(True, [True, None, None, True])]
    assert detected(["A bench by a desk."], photo=Example("p", "p", objects=("bench",))) == [(True, [False, True])]


def test_a_caption_has_a_label_unless_its_unsure_mentions_could_change_it():
    captions = ["A dog, a dog and a bench.", "A dog, a cat and a bench.", "A cat, a cat and a bench."]
    assert [label for label, _ in detected(captions, LabelConfig(threshold=0.5))] == [False, None, True]


def test_both_thresholds_move_the_labels_and_are_checked():
    configs = [LabelConfig(), LabelConfig(object_threshold=0.01), LabelConfig(absent_threshold=0.8)]
    assert [detected(["A bench."], config)[0][0] for config in configs] == [None, False, True]
    specs = [Labeller.for_examples(config, CAPTION, [], bare_photos=True).recipe for config in configs]
    assert len(set(map(json.dumps, specs))) == 3
    with pytest.raises(HaluError, match="object_threshold must be between 0 and 1"):
        LabelConfig(object_threshold=70)
    with pytest.raises(HaluError, match="both absent and present"):
        LabelConfig(object_threshold=0.2, absent_threshold=0.5)
