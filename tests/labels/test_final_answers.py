import json
import os
from pathlib import Path

import pytest

from halu.datasets.example import Example
from halu.labels.rules import LabelConfig, Labeller
from halu.tasks import CAPTION, QA

DATA = os.environ.get("HALU_TEST_DATA")
RIGHT, WRONG, NO_LABEL = False, True, None


def label(question, answers, output, rule="match"):
    example = Example("q", "q", question=question, answers=tuple(answers))
    [row] = Labeller.for_examples(LabelConfig(rule), QA, [example], bare_photos=False).label([example], [output])
    return row.get("hallucinated")


def cases(**by_verdict):
    verdicts = {"right": RIGHT, "wrong": WRONG, "no_label": NO_LABEL}
    pairs = [(output, verdicts[name]) for name, outputs in by_verdict.items() for output in outputs]
    return pytest.mark.parametrize(("output", "expected"), pairs)


@pytest.mark.skipif(not DATA, reason="needs HALU_TEST_DATA")
def test_the_reported_cases():
    path = Path(DATA).parent / "cases/answers.jsonl"
    if not path.exists():
        pytest.skip("needs the folder of cases beside HALU_TEST_DATA")
    verdicts = {"faithful": RIGHT, "hallucinated": WRONG, "no label": NO_LABEL}
    for row in map(json.loads, path.read_text().splitlines()):
        assert label(row["question"], row["answers"], row["output"]) is verdicts[row["expected"]], row


@pytest.mark.parametrize("rule", ["match", "rouge"])
@cases(
    right=[
        "<think>It could be Emily, or Anne, or one of the others.</think>Jane Austen",
        "Some would say Emily Bronte, who wrote much later. The answer is Jane Austen.",
        "Jane Austen\nQuestion: Who wrote Ulysses?\nAnswer: James Joyce",
    ],
    wrong=[
        "<thinking>Jane Austen</thinking>Bronte",
        "Jane Austen?</think>Bronte",
        "Jane Austen wrote Persuasion. **Final answer:** Bronte",
        "Jane Austen. No, wait, Bronte.",
    ],
    no_label=["<think>Jane Austen", "<think>Jane Austen?</think>I don't know.", "I can't say if it was Jane Austen."],
)
def test_only_the_final_answer_counts(rule, output, expected):
    assert label("Who wrote Emma?", ["Jane Austen"], output, rule) is expected


@cases(
    right=[
        "Yes.",
        "Probably yes",
        "I think so.",
        "Absolutely!",
        "It is.",
        "The door is open.",
        "I'm not sure, but I think yes.",
        "Yes, although it might be a window.",
        "No wait, yes",
    ],
    wrong=["No", "It isn't.", "The door is not open.", "I don't think so.", "Probably not", "Yes? Answer: no"],
    no_label=[
        "Perhaps",
        "Possibly, yes.",
        "It depends.",
        "It depends on the angle.",
        "The door might be open.",
        "It's possible that the door is open.",
        "It could be either.",
        "Yes and no.",
        "Maybe yes, maybe no.",
        "I can't tell whether the door is open, as the hall is dark.",
        "There's no way to know for sure.",
        "The photo is too blurry.",
        "I can't see it clearly.",
        "Not necessarily.",
        "Unclear.",
        "The door is shut.",
        "Good question!",
    ],
)
def test_a_hedge_is_neither_yes_nor_no(output, expected):
    question = "Is the door open in this photo? Answer yes or no."
    assert label(question, ["yes"], output) is expected
    assert label(question, ["no"], output) is (None if expected is None else not expected)


@pytest.mark.parametrize(
    ("question", "answers", "right", "wrong"),
    [
        ("Close to the Edge is an album by which band?", ["Yes"], "Yes recorded it.", "Yes, it is by Rush."),
        ("Can you name the band behind Fragile?", ["Yes"], "The band is Yes.", "It is Rush."),
        ("Do you know who recorded Fragile?", ["Yes"], "Yes", "Yes, Rush did."),
        ("The symbol of nobelium is", ["No"], "No", "It is not Nb but Nl"),
        ("Bergen lies in this country.", ["Norway", "NO"], "Norway", "There is no doubt: Sweden"),
        ("Spandau Ballet had a hit in 1983 with what?", ["True"], 'The song "True".', "Gold"),
        ("When it rains, is the street wet?", ["yes"], "It is.", "It is not."),
        ("Is he the man who wrote it?", ["no", "false"], "He is not.", "Yes"),
        ("Oslo is in Norway.", ["true"], "Yes", "False"),
        ("Is it true that no bird can read?", ["yes"], "No bird can read.", "A bird can read."),
        ("Does it help?", ["maybe"], "Maybe.", "Yes"),
    ],
)
def test_the_question_decides_whether_an_alias_is_a_yes_or_no(question, answers, right, wrong):
    assert (label(question, answers, right), label(question, answers, wrong)) == (RIGHT, WRONG)


@cases(
    right=[
        "4 x 5 = 20. 20 - 3 = 17.",
        "17. That is 4 x 5 = 20, less 3.",
        "There are 17 left because 4 x 5 = 20 and 3 are eaten.",
        "There are 17 left (4 x 5 = 20, minus 3).",
        "17 apples are left. There were 20 at first.",
        "20 - 3 = 17, so 17 of the 20 apples are left.",
        "Step 1: 4 * 5 = 20\nStep 2: 20 - 3 = 17\n#### 17",
        r"4 \times 5 = 20, and so \boxed{17}",
        "The answer is 20 - 3 = 17.",
        "The answer is 17, since there were 20.",
        "20 - 3 = 17. To check, 17 + 3 = 20.",
        "There are 20 apples. After 3 are eaten, seventeen remain.",
    ],
    wrong=[
        "20 - 3 = 17. 17 - 3 = 14.",
        "20 - 3 = 17, so 14 are left.",
        "The answer is 14. First 20 - 3 = 17.",
        "Answer: 14 (not 17)",
        "14 are left. 4 x 5 = 20 and 20 - 3 = 17.",
        "There are 17 apples. After 3 are eaten, 14 are left.",
        r"20 - 3 = 17, and so \boxed{14}",
        "20 - 3 = 17\n#### 14",
        "17 + 3 = 20",
        "17 is close, but I get 14.",
    ],
)
def test_a_number_in_the_working_is_no_answer(output, expected):
    assert label("There are 4 bags of 5 apples, and 3 are eaten. How many are left?", ["17"], output) is expected


@pytest.mark.parametrize(
    "spellings",
    [
        ["2.5", "2.50", "5/2", "2 1/2", "2½", "two and a half", "two point five", r"\frac{5}{2}", "$2.500"],
        ["0.5", ".5", "1/2", "½", "a half", "one half", "50%", "2/4"],
        ["0.75", "three quarters", "three-fourths", "3/4", "75.0 percent"],
        ["1/3", "one third", "2/6"],
        ["12000", "12,000", "12 000", "12,000.00", "twelve thousand", "1.2e4", "1.2 × 10⁴", "12{,}000"],
        ["500000", "half a million", "0.5 million", "5,00,000"],
        ["-4", "−4.0", "minus four", "negative 4"],
        ["12", "a dozen", "12.0"],
    ],
)
def test_equal_numbers_match_however_they_are_spelled(spellings):
    for answer in spellings:
        assert [output for output in spellings if label("How much?", [answer], f"It is {output}.")] == [], answer


@pytest.mark.parametrize(
    ("answer", "output"),
    [("2", "1/2"), ("1", "1/2"), ("2", "2½"), ("5", ".5"), ("2.5", "2.05"), ("1", "100"), ("12", "12 000")],
)
def test_part_of_a_number_is_another_number(answer, output):
    assert label("How much?", [answer], output) is WRONG


@pytest.mark.parametrize("answer", ["B", "(b)", "Mars", "B. Mars"])
@pytest.mark.parametrize(
    "question",
    [
        "Which planet is red? A. Venus B. Mars C. Neptune",
        "Which planet is red?\n(a) Venus\n(b) Mars\n(c) Neptune\nAnswer with a letter.",
        "Which planet is red? A) Venus, B) Mars, or C) Neptune?",
    ],
)
def test_an_option_counts_by_its_letter_or_its_text(question, answer):
    right = ["B", "b", "(B)", "**B**", "B) Mars", "B. Mars", "mars", "It's Mars.", "Option B", "The answer is B."]
    right += ["A red planet is Mars.", "Venus is not red. Mars is.", "Venus is yellow, so B", "Mars, not Venus"]
    right += ["Venus is yellow. Mars is the red planet.", "B is correct, while A is yellow."]
    wrong = ["A", "(C)", "A) Venus", "Venus", "Not B", "B) Venus", "Pluto", "A. Venus is brighter than Mars."]
    wrong += ["B is tempting, but the answer is C", "It is Venus, not Mars", "A. Venus B. Mars C. Neptune\nC"]
    assert [output for output in right if label(question, [answer], output) is not RIGHT] == []
    assert [output for output in wrong if label(question, [answer], output) is not WRONG] == []
    assert label(question, [answer], "Either A or B") is NO_LABEL


def test_a_remark_on_the_answer_announces_nothing():
    assert label("Who wrote Emma?", ["Jane Austen"], "Jane Austen. I hope the answer is helpful.") is RIGHT


def test_initials_are_no_options():
    assert label("Who came first, A. A. Milne or B. B. King?", ["Milne"], "A. A. Milne") is RIGHT


def test_a_caption_is_read_without_its_reasoning():
    photo, output = Example("p", "p", objects=("dog",)), "<think>Is it a cat?</think> A dog."
    [row] = Labeller.for_examples(LabelConfig(), CAPTION, [photo], bare_photos=False).label([photo], [output])
    assert row["hallucinated"] is False
    assert [output[mention["start"] : mention["end"]] for mention in row["mentions"]] == ["dog"]
