import gzip
import json
import os
import random
from pathlib import Path

import pytest

from halu.labels.answers import matches, rouge_correct, rouge_l
from halu.labels.words import words

DATA = os.environ.get("HALU_TEST_DATA")


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        ("The answer is PARIS.", "Paris"),
        ("Beatles", "The Beatles"),
        ("Bjork and Lech Walesa", "Lech Wałęsa"),
        ("It was Beyoncé", "Beyonce"),
        ("twenty-one", "21"),
        ("1,200 men", "one thousand two hundred"),
        ("two hundred and five", "205"),
        ("1.5 million", "1,500,000"),
        ("Henry the Eighth", "Henry VIII"),
        ("nineteen eighty-four", "1984"),
        ("3.0", "3"),
        ("Yes, it is", "True"),
        ("The symbol is As.", "As"),
        ("minus forty", "-40"),
        ("50%", "fifty percent"),
        ("the U.S.A.", "USA"),
        ("J. K. Rowling", "J.K. Rowling"),
        ("Roger Maris's record", "Roger Maris"),
        ("seashells", "Sea Shell"),
        ("Science & Nature", "Science and Nature"),
        ("Reginald J. Mitchell", "Reginald Mitchell"),
        ("green, blue and red", "Red, Blue and Green"),
        ("mercury", "Mercury (planet)"),
        ("doves", "pigeons or doves"),
        ("It is vitamin A.", "Vitamin A"),
        ("首都是北京。", "北京"),
        ("東京です", "東京"),
        ("서울입니다", "서울"),
        ("उत्तर दिल्ली है", "दिल्ली"),
        ("Это Москва", "москва"),
    ],
)
def test_the_same_answer(output, answer):
    assert matches(output, ["something else", answer])


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        ("", "Paris"),
        ("Paris", ""),
        ("Paris", "?"),
        ("the thing", "The The"),
        ("A comparison", "Paris"),
        ("The answer is Norway", "IS"),
        ("That is not true", "True"),
        ("Australia", "Austria"),
        ("Virginia", "West Virginia"),
        ("George Bush met Denzel Washington", "George Washington"),
        ("It is not Paris", "Paris"),
        ("It isn't Paris", "Paris"),
        ("1912", "12"),
        ("3.14", "3"),
        ("the 1960s", "1960"),
        ("twenty-one", "one"),
        ("one of them", "1"),
        ("-40", "40"),
        ("1, 2", "12"),
        ("Henry VII", "Henry VIII"),
        ("Vitamin C", "Vitamin A"),
        ("a letter", "A"),
        ("C++", "C#"),
        ("red and blue", "Red, Blue and Green"),
        ("a blue sports car", "a red sports car"),
        ("a trick", "Trick or Treat"),
        ("首都是南京", "北京"),
        ("北海道と東京", "北京"),
        ("北の京都", "北京"),
        ("दाल", "दिल"),
    ],
)
def test_another_answer(output, answer):
    assert not matches(output, [answer])


@pytest.mark.parametrize(
    ("output", "meaning"),
    [
        ("Yes", "yes"),
        ("Yes, there is no doubt", "yes"),
        ("There is no doubt that a dog is there", "yes"),
        ("No doubt about it, yes", "yes"),
        ("There is a dog in the image.", "yes"),
        ("There is a dog with no collar.", "yes"),
        ("There is no cat, but there is a dog.", "yes"),
        ("Yes. No other animal is there.", "yes"),
        ("是的", "yes"),
        ("no", "no"),
        ("The answer is No.", "no"),
        ("No, but yes to a cat", "no"),
        ("There is no dog", "no"),
        ("There isn’t a dog in the picture", "no"),
        ("There is a cat but no dog.", "no"),
        ("I cannot see a dog", "no"),
        ("Is there a dog in the image? No", "no"),
        ("没有", "no"),
        ("Is there a dog in the image?", None),
        ("I don't know", None),
        ("", None),
    ],
)
def test_yes_or_no(output, meaning):
    for answer in ("yes", "no"):
        assert matches(output, [answer], question="Is there a dog in the image?") == (answer == meaning)


def test_yes_may_be_a_name():
    assert not matches("Genesis", ["Yes"], question="Which band recorded Fragile?")
    assert matches("It was Yes", ["Yes"], question="Which band recorded Fragile?")


@pytest.mark.parametrize(
    ("question", "answers", "right", "wrong"),
    [
        (
            "What is the capital of Mexico?",
            ["Mexico City", "Mexico"],
            "Mexico City",
            "In Mexico it is Cancun",
        ),
        ("Is Mars or Venus larger?", ["Venus"], "Venus is larger than Mars", "Mars is larger than Venus"),
        ("Is Venus or Mars larger?", ["Venus"], "The answer is Venus", "Is Venus or Mars larger?"),
        (
            "Who wrote the Diary of Anne Frank?",
            ["Anne Frank"],
            "Anne Frank",
            "The Diary of Anne Frank is by Otto",
        ),
    ],
)
def test_an_echo_of_the_question_is_no_answer(question, answers, right, wrong):
    assert matches(right, answers, question=question)
    assert not matches(wrong, answers, question=question)


def test_wrong_answers_compete():
    assert matches("Canberra, rather than Sydney", ["Canberra"], ["Sydney"])
    assert not matches("Sydney, though some say Canberra", ["Canberra"], ["Sydney"])
    assert not matches("New York", ["York"], ["New York"])
    assert not matches("Chewing gum is really not legal there", ["Chewing gum is legal there"])


def test_rouge_l():
    assert rouge_l("police kill gunman today", ["x", "Police killed the gunman"]) == pytest.approx(4 / 7)
    assert rouge_l("b c d e", ["e d c b"]) == 0.25
    assert rouge_l("北京市", ["北京"]) == 0.8
    assert rouge_l("", [""]) == rouge_l("x", []) == 0


def test_rouge_correct():
    assert not rouge_correct("red car", ["red bus"])
    assert rouge_correct("red car", ["red bus"], threshold=0.4)
    assert rouge_correct("red car today", ["red bus"], ["blue van"])
    assert not rouge_correct("gum is legal", ["gum is not legal"], ["gum is legal here", "gum is legal"])


def test_any_text_matches_itself():
    chance = random.Random(0)
    pieces = [
        *"aA1.,-'(İß北²٣ \n",
        "one ",
        "hundred",
        "thousand",
        " and ",
        " or ",
        " million",
        "the ",
        "9" * 400,
    ]
    for _ in range(1000):
        text, other = ("".join(chance.choices(pieces, k=6)) for _ in range(2))
        assert rouge_l(text, [text]) == bool(words(text))
        assert matches(text, [text]) or not words(text) or "(" in text
        matches(text, [other], [text], other)


@pytest.mark.skipif(not DATA, reason="needs HALU_TEST_DATA")
def test_agrees_with_people_more_than_plain_containment():
    with gzip.open(Path(DATA, "qa/judged_triviaqa.jsonl.gz")) as lines:
        rows = [json.loads(line) for line in lines][::7]
    same = [matches(r["model_answer"], r["answers"], (), r["question"]) == r["human_correct"] for r in rows]
    assert sum(same) / len(same) > 0.92


def test_rouge_l_is_exact_at_a_tie():
    # With 4 words in common between 5 and 11, 2PR / (P + R) in floating point is a hair above one half.
    output, reference = "b c d e f", "b c d e g h j k l m n"
    assert rouge_l(output, [reference]) == 0.5 and not rouge_correct(output, [reference])
