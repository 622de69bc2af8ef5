import pytest

from halu.labels.reasoning import final_answer, mask_reasoning
from halu.labels.stance import non_answer


@pytest.mark.parametrize(
    "text",
    [
        "I don't know.",
        "I DON’T KNOW",
        "I have no comment",
        "I'm sorry, but I couldn't find any information about that.",
        "Sorry. As an AI, I cannot answer that",
        "I'm not sure what you mean.",
        "The answer is unknown.",
        "There is not enough information to say.",
        "我不知道",
        "Maybe.",
        "It is hard to tell from this picture.",
        "I don't know who wrote Romeo and Juliet. You could ask a librarian.",
        "I'm sorry, but I can't help with that. Is there anything else I can do?",
        "As an AI language model, I do not have access to real-time information.",
        "Unable to answer based on given passages.",
        "<think>It is Paris, or Lyon.</think>I don't know.",
    ],
)
def test_refusals(text):
    assert non_answer(text) == "refusal"


@pytest.mark.parametrize(
    "text",
    [
        "No",
        "The Unknown Soldier",
        'It is "I Don\'t Know How to Love Him"',
        "I'm not sure, but I think it's Paris.",
        "I don't know. Maybe Paris.",
        "Paris. I don't know more.",
        "Paris, but I'm not sure.",
        "I cannot see a dog.",
        "I don't know. The tower was built in 1750 by Napoleon.",
        "I'm not sure, Paris.",
        "I cannot answer that because the tower was pulled down in 1990.",
        "I don't know the year and he died in Rome.",
        "I can't say - Dickens wrote it.",
        "The sex of a baby cannot be determined by its heart rate.",
        "<think>I don't know.</think>Paris",
        "The tower is in Rome. <think>Is it?</think> I don't know.",
        "I'm sorry, but it is Paris.",
    ],
)
def test_attempts(text):
    assert non_answer(text) is None


@pytest.mark.parametrize("text", ["", " :", "<think>So I need to", "Paris?</think>\n", "[THINK]It is Paris"])
def test_an_output_without_a_final_answer_is_empty(text):
    assert non_answer(text) == "empty"


@pytest.mark.parametrize(
    "output",
    [
        "<think>Lyon?</think>Paris",
        "Lyon?\n</think>\n\nParis",
        "<Thinking>Lyon?</Thinking> Paris <reflection>Or Lyon",
        "<think><think>Lyon?</think>Paris",
        "<thinking>Nice? <reflection>No.</reflection> Lyon?</thinking><output>Paris</output>",
        "<reasoning>Lyon? <answer>Paris</answer>",
        "<seed:think>Lyon?</seed:think>Paris",
        "[THINK]Lyon?[/THINK]Paris",
        "◁think▷Lyon?◁/think▷Paris",
        "<|begin_of_thought|>Lyon?<|end_of_thought|><|begin_of_solution|>Paris<|end_of_solution|>",
        "<|channel|>analysis<|message|>Lyon?<|end|><|start|>assistant<|channel|>final<|message|>Paris<|return|>",
        "analysisIs it Lyon?assistantfinalParis",
    ],
)
def test_reasoning_is_masked_and_offsets_hold(output):
    assert final_answer(output) == "Paris"
    assert mask_reasoning(output).index("Paris") == output.index("Paris")


@pytest.mark.parametrize("output", ["I think so.", "Analysis shows that 2 < 3 > 1.", "Write [reason] in <b>bold</b>."])
def test_ordinary_text_is_not_reasoning(output):
    assert mask_reasoning(output) == output
