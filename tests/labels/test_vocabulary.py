import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from halu.errors import HaluError
from halu.labels.vocabulary import Mention, Vocabulary

COCO = Vocabulary.coco()
DATA = os.environ.get("HALU_TEST_DATA")


def found(caption, vocabulary=COCO):
    return [mention.category for mention in vocabulary.mentions(caption)]


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("", []),
        ("A dog, a dog and a DOG.", ["dog"] * 3),
        ("A bus, two buses, three busses", ["bus"] * 3),
        ("They wear ties and a bow tie", ["tie", "tie"]),
        ("A motor bike, a cheesecake and an iPhone", ["motorcycle", "cake", "cell phone"]),
        ("A stove top oven and a laptop computer", ["oven", "laptop"]),
        ("Seated, tied and skiing under blue skies; it cares for manes", []),
        ("men, geese, vases, knives, mice, calves", ["person", "bird", "vase", "knife", "mouse", "cow"]),
        ("puppies, canoes, wine glasses, skis, benches", ["dog", "boat", "wine glass", "skis", "bench"]),
        ("hot dogs, a hot-dog, a hot, dog", ["hot dog", "hot dog", "dog"]),
        ("teddy\nbears and a bear", ["teddy bear", "bear"]),
        ("A baby elephant, adult zebras, a baby animal and a baby", ["elephant", "zebra", "person"]),
        ("A passenger jet, a passenger train and a passenger", ["airplane", "train", "person"]),
        ("Home plate by the train tracks", []),
        ("A seat", ["chair"]),
        ("The seat of the toilet is a toilet seat; a chair", ["toilet", "toilet", "chair"]),
        ("A seat and toiletries", ["chair"]),
        ("A bird's-eye view of a horse-drawn cart at 3 o'clock", []),
        (
            "The dog's 'ball', a cat/cow, **pizza**--cake",
            ["dog", "sports ball", "cat", "cow", "pizza", "cake"],
        ),
        ("A scattered catalogue, a carpet, a café", []),
    ],
)
def test_mentions(caption, expected):
    assert found(caption) == expected


@pytest.mark.parametrize(
    "caption",
    [
        "Orange",
        "An orange.",
        "Two oranges and green grapes",
        "A ripe orange sits in the sun",
        "An apple and an orange on a plate",
        "An orange and a red apple",
        "A slice of orange, and tea",
        "There are orange slices",
        "apple, orange, and banana",
    ],
)
def test_orange_the_fruit(caption):
    assert found(caption).count("orange") == 1


@pytest.mark.parametrize(
    "caption",
    [
        "An orange shirt",
        "An orange and white cat",
        "The kite is orange.",
        "A man dressed in orange is running",
        "Stripes of red, orange, and blue",
        "Shades of orange in the sky",
        "The sky turns a deep orange at dusk",
        "An orange-colored wall",
        "An orange piece of cloth",
        "A red/orange",
    ],
)
def test_orange_the_colour(caption):
    assert "orange" not in found(caption)


@pytest.mark.parametrize("seed", range(20))
def test_planted_mentions_come_back_with_their_spans(seed):
    chance = random.Random(seed)
    fillers = [", and ", ". İİ ß 🙂: ", "; \n\n", " (", '" near the ']
    caption, planted = "", []
    for category in chance.choices([c for c in COCO.categories if c not in ("orange", "toilet")], k=60):
        word = chance.choice([str.upper, str.title, str.lower])(chance.choice(COCO.words(category)))
        caption += chance.choice(fillers)
        planted.append(Mention(category, len(caption), len(caption) + len(word)))
        caption += word
    assert COCO.mentions(caption) == planted
    assert found(caption * 3) == found(caption) * 3


def test_every_form_is_one_mention_of_its_category():
    assert len(COCO.categories) == 80
    for category in COCO.categories:
        assert COCO.words(category)[0] == category
        for word in COCO.words(category):
            assert COCO.mentions(word) == [Mention(category, 0, len(word))]


def test_ground_truth_names():
    for name in (" Dining  Table", "dining_table", "diningtable", "desk"):
        assert COCO.category(name) == "dining table"
    with pytest.raises(HaluError, match="Did you mean giraffe"):
        COCO.category("girafe")
    with pytest.raises(HaluError, match="no object 'train track'"):
        COCO.category("train track")


def test_a_users_vocabulary():
    own = Vocabulary.parse("\ufeffForklift, fork lift,\r\n\r\nshelf\nT-shirt\nc++\n猫, 小猫\n狗\nshelf, rack")
    assert own.categories == ("forklift", "shelf", "t-shirt", "c++", "猫", "狗")
    assert found("Fork lifts, shelves, racks, a dog", own) == ["forklift", "shelf", "shelf"]
    assert found("T-shirts and C++", own) == ["t-shirt", "c++"]
    assert found("一只小猫狗在跑", own) == ["猫", "狗"]


@pytest.mark.parametrize(("text", "message"), [(" \n,", "empty"), ("cat, pet\ndog, pet", "'cat' and 'dog'")])
def test_a_bad_vocabulary_is_refused(text, message):
    with pytest.raises(HaluError, match=message):
        Vocabulary.parse(text)


@pytest.mark.skipif(not DATA, reason="needs HALU_TEST_DATA")
def test_our_table_has_the_metrics_words_and_no_others():
    theirs = Vocabulary.parse(Path(DATA, "chair/synonyms.txt").read_text())
    assert theirs.categories == COCO.categories
    for category in COCO.categories:
        assert set(theirs.words(category)) == set(COCO.words(category))


def test_word_rules_import_nothing_heavy():
    code = "import sys, halu.labels.chair, halu.labels.answers; print({'torch', 'numpy'} & set(sys.modules))"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == "set()"
