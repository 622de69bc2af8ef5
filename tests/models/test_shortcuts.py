"""Each shortcut gives what the plain way gives."""

import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
import transformers as T

from halu.features.columns import NliModel
from halu.features.taps import entropy
from halu.inference.decode import Job
from halu.inference.engine import Engine
from halu.inference.entailment import Nli
from halu.inference.interfaces import Request
from halu.models.activation import FAST_GELU
from halu.models.config import ModelConfig, Prompting
from halu.models.info import read_model_info
from halu.models.model import Model, load_model
from halu.tasks import CAPTION, QA
from tests import tiny


@pytest.mark.parametrize(("name", "slots"), [("llama", 32), ("llama", 7), ("llama", 1), ("llava", 12), ("blip", 4)])
def test_samples_that_share_a_slot_equal_those_drawn_alone(checkpoint, name, slots):
    model = load_model(ModelConfig(checkpoint(name), dtype="float32"))
    sees = model.family.sees_images
    engine = Engine(model, Prompting(CAPTION if sees else QA, "a" if sees else "{question}", 8), slots)
    requests = [Request(str(i), tiny.picture(i) if sees else None, tiny.sentence(i, 3 + i)) for i in range(3)]
    prefixes = list(engine.prefill(map(engine.encode, requests)))
    seeds = {prefix.id: [f"{prefix.id} {number}" for number in range(10)] for prefix in prefixes}

    def draw(jobs):
        return [trace for _, trace in engine.decode(jobs, 30, [1, 2], [2])]

    shared = draw([Job(None, prefix, 8, 0.1, seeds[prefix.id]) for prefix in prefixes])
    alone = draw([Job(None, prefix, 8, 0.1, [seed]) for prefix in prefixes for seed in seeds[prefix.id]])
    by_seed = {seed: trace for trace in shared for seed in trace.seeds}
    assert sum(len(trace.seeds) for trace in shared) == len(by_seed) == len(alone) == 30
    assert len(shared) > 3 and (len(shared) < 30) == (model.batchable and slots > 1)
    for plain in alone:
        fast = by_seed[plain.seeds[0]]
        assert (fast.ids, fast.truncated) == (plain.ids, plain.truncated)
        for part in ("logprobs", "entropy", "last_D", "mean_D", "tokens_TD"):
            torch.testing.assert_close(getattr(fast, part), getattr(plain, part), atol=1e-4, rtol=1e-4)


def test_entropy_is_torchs_even_with_impossible_tokens():
    logits_BV = torch.randn(6, 500, generator=torch.manual_seed(0)) * torch.logspace(-2, 3, 6)[:, None]
    logits_BV[:, ::7] = -torch.inf
    logprobs_BV = logits_BV.log_softmax(-1)
    torch.testing.assert_close(entropy(logprobs_BV), torch.special.entr(logprobs_BV.exp()).sum(-1))


def test_the_vision_encoders_gelu_is_the_stock_one(checkpoint):
    x = torch.cat([torch.linspace(-30, 30, 6001), torch.tensor([-1e20, 1e20])])
    torch.testing.assert_close(T.activations.ACT2FN[FAST_GELU](x), torch.nn.functional.gelu(x, approximate="tanh"))
    fast = load_model(ModelConfig(checkpoint("smolvlm"), dtype="float32"), device="cpu")
    stock = Model(T.AutoModelForImageTextToText.from_pretrained(checkpoint("smolvlm"), dtype="float32"), fast.processor)
    kinds = [{type(part).__module__ for part in model.module.modules()} for model in (fast, stock)]
    assert kinds[0] - kinds[1] == {"halu.models.activation"}
    requests = [Request(str(i), tiny.picture(i)) for i in range(3)]
    ours, theirs = (Engine(m, Prompting(CAPTION, "a", 8)).generate(requests, ["vision"]) for m in (fast, stock))
    for row, other in zip(ours, theirs, strict=True):
        assert row["token_ids"] == other["token_ids"]
        np.testing.assert_allclose(row["vision"], other["vision"], atol=1e-5)


@pytest.mark.parametrize(
    "positions",
    [
        {"relative_attention": True, "position_buckets": 32, "share_att_key": True},
        {"relative_attention": True, "max_relative_positions": 40},
        {"relative_attention": False},
    ],
)
def test_deberta_with_only_the_distances_that_occur_is_deberta(tmp_path, positions):
    labels = dict(enumerate(["neutral", "contradiction", "entailment"]))
    config = T.DebertaV2Config(**tiny.TEXT, **positions, pos_att_type=["p2c", "c2p"], id2label=labels)
    config.initializer_range = 0.3
    torch.manual_seed(0)
    T.DebertaV2ForSequenceClassification(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    nli = Nli(NliModel(str(tmp_path), None), torch.device("cpu"))
    # From inside the exact distances, through the buckets, to past them all.
    pairs = [(tiny.sentence(words, words), tiny.sentence(0, 2)) for words in (1, 5, 12, 20, 28, 36, 70)]
    with torch.no_grad():
        expected = {pair: nli.module(**nli.tokenizer(*pair, return_tensors="pt")).logits[0] for pair in pairs}
    for found in (nli.logits(pairs, 8), *(nli.logits([pair], 1) for pair in pairs)):
        for pair, logits_C in found.items():
            np.testing.assert_allclose(logits_C, expected[pair], atol=1e-4)


def test_a_shape_read_in_a_child_is_the_same_and_so_are_its_errors(checkpoint, tmp_path):
    script = """
import dataclasses, sys
from halu.errors import HaluError
from halu.models.config import ModelConfig
from halu.models.info_process import read_shape_during

for processor in ({}, {"tiles": 2}):
    try:
        shape = read_shape_during(ModelConfig(sys.argv[1], processor=processor), lambda: print("now"))
        print(dataclasses.asdict(shape))
    except HaluError as error:
        print(error)
print("torch" in sys.modules)
"""
    # A user's folder may hold anything.
    (tmp_path / "transformers.py").write_text("raise SystemExit(3)")
    command = [sys.executable, "-P", "-c", script, checkpoint("llava")]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).splitlines() == [
        "now",
        str(asdict(read_model_info(ModelConfig(checkpoint("llava"))))),
        "now",
        "model.processor.tiles is not a setting of LlavaProcessor",
        "False",
    ]
