"""Empty outputs and refusals, which training leaves out, get a status and pass any guard."""

import pytest

import halu
from tests import tiny

UNSCORED = {"risk": None, "flagged": False}


def says(guard, sentence):
    """A random model cannot refuse, so read each of its tokens as the next word of this sentence."""
    engine, words = guard.engine(), sentence.split()
    engine.model.stop_ids = frozenset()

    def detokenize(ids):
        return " ".join(words[: len(ids)]), [len(" ".join(words[: at + 1])) for at in range(len(ids))]

    engine.model.detokenize = detokenize


def captioner(caption_run, folder, detector):
    halu.export("captions", folder, caption_run[1], detector, "after")
    guard = halu.load(folder)
    guard.saved.threshold = 0.0
    return guard


@pytest.mark.parametrize("detector", ["perplexity", "constant"])
def test_a_given_output(baseline, detector):
    outputs = ["I don't know.", "", " ... ", "a red bus", "I'm not sure, but I think it is a bus."]
    rows = halu.load(baseline(detector)).score([{"question": "what", "output": output} for output in outputs])
    assert [row["status"] for row in rows] == ["refusal", "empty", "empty", "scored", "scored"]
    assert all(UNSCORED.items() <= row.items() and "error" not in row for row in rows[:3])
    assert all(row["flagged"] and row["risk"] > 0 for row in rows[3:])


@pytest.mark.parametrize(("detector", "threshold"), [("perplexity", 0.0), ("constant", 1.0)])
def test_a_generated_output_is_not_withheld(baseline, detector, threshold):
    guard = halu.load(baseline(detector))
    guard.saved.threshold = threshold
    guard.engine().model.stop_ids = frozenset(range(len(tiny.VOCABULARY)))
    assert guard.generate({"question": "what"}) == [{"id": "0", "status": "empty", "output": ""} | UNSCORED]
    says(guard, "I don't know.")
    assert guard.generate({"question": "what"}) == [
        {"id": "0", "status": "refusal", "output": "I don't know."} | UNSCORED
    ]


def test_a_caption_that_mentions_an_object_is_no_refusal(caption_run, tmp_path):
    guard = captioner(caption_run, tmp_path, "objects")
    outputs = ["I do not know.", "I do not know whose dog."]
    refusal, claim = guard.score([{"image": tiny.picture(0), "output": output} for output in outputs])
    assert (refusal["status"], refusal["objects"], claim["status"]) == ("refusal", [], "scored")
    says(guard, outputs[0])
    [row] = guard.generate(tiny.picture(0), "rewrite", mention_threshold=0.0)
    assert (row["status"], row["output"], row["risk"], row["barred"]) == ("refusal", outputs[0], None, [])


def test_a_caption_that_rewriting_cuts_to_nothing_is_empty(caption_run, tmp_path):
    guard = captioner(caption_run, tmp_path, "objects")
    says(guard, "A dog is there")
    [row] = guard.generate(tiny.picture(0), "rewrite", mention_threshold=0.0)
    assert (row["status"], row["output"], row["risk"], row["barred"]) == ("empty", "", None, ["dog"])


@pytest.mark.parametrize(
    ("sentence", "status"),
    [
        ("I do not know what this is.", "refusal"),
        ("I am sorry, but I do not know.", "refusal"),
        ("I do not know what it is, but maybe a dog.", "scored"),
    ],
)
def test_an_opening_that_reads_as_a_refusal_is_settled_by_the_whole_output(caption_run, tmp_path, sentence, status):
    guard = captioner(caption_run, tmp_path, "opening")
    says(guard, sentence)
    [scored], [guarded] = guard.score(tiny.picture(0)), guard.generate(tiny.picture(0))
    assert scored["status"] == guarded["status"] == status
    assert scored["flagged"] == guarded["flagged"] == (status == "scored")
    assert guarded["output"] == (sentence if status == "refusal" else None)
