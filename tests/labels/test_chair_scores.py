import gzip
import json
import os
import re
from pathlib import Path

import pytest

from halu.errors import HaluError
from halu.labels.chair import score_caption, summarise
from halu.labels.vocabulary import Mention, Vocabulary

COCO = Vocabulary.coco()
DATA = os.environ.get("HALU_TEST_DATA")


def test_each_repeat_counts():
    score = score_caption("A cat, a dog, a puppy and a man", ["Cat", "bed", "person", "tv"], COCO)
    assert score.hallucinated == [Mention("dog", 9, 12), Mention("dog", 16, 21)]
    assert (score.chair_i, score.recall) == (0.5, 0.5)


def test_what_people_describe_is_present():
    score = score_caption("A dog on a desk", ["dog"], COCO, ["A puppy on a table", "An orange wall"])
    assert score.present == {"dog", "dining table"}
    assert score.hallucinated == []


def test_silence_has_a_perfect_chair_and_no_recall():
    score = score_caption("A fine day", ["dog"], COCO)
    assert (score.chair_i, score.recall) == (0, 0)


def test_an_unknown_object_is_an_error():
    with pytest.raises(HaluError, match="forklift"):
        score_caption("A dog", ["forklift"], COCO)


def test_the_summary_pools_mentions():
    captions = ["A dog", "cat cat cat cow"]
    scores = [score_caption(captions[0], [], COCO), score_caption(captions[1], ["cat", "cow", "tv"], COCO)]
    assert summarise(scores, captions) == {"chair_i": 0.2, "chair_s": 0.5, "recall": 2 / 3, "length": 3}
    assert set(summarise([], []).values()) == {0}


@pytest.mark.skipif(not DATA, reason="needs HALU_TEST_DATA")
def test_agrees_with_the_reference_script_outside_its_faults():
    faults = re.compile(r"\b(bus|ties|orange|motor bike|cheesecake|iphone|stove top oven)", re.IGNORECASE)
    with gzip.open(Path(DATA, "chair/reference.jsonl.gz")) as lines:
        rows = [row for row in map(json.loads, lines) if not faults.search(row["caption"])]
    same = 0
    for row in rows:
        score = score_caption(row["caption"], row["objects"], COCO)
        ours = [[mention.category for mention in part] for part in (score.mentions, score.hallucinated)]
        same += ours == [row["reference_mentions"], row["reference_hallucinated"]]
    assert len(rows) > 7000
    assert same / len(rows) > 0.999


def test_the_manuals_example_prints_as_shown():
    page = (Path(__file__).parents[2] / "docs/labels.md").read_text()
    exec(example := re.findall(r"```python\n(.*?)```", page, re.S)[0], names := {})
    shown = dict(re.findall(r"^(score\.\w+)  # (.*)", example, re.M))
    assert len(shown) == 2 and {code: repr(eval(code, names)) for code in shown} == shown
