"""These tests cover the engine's batching, sampling, limits and errors, on tiny models."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from halu.detectors.baselines.egh import UnpromptedPass
from halu.detectors.baselines.p_true import VerdictPass
from halu.detectors.baselines.verbalised import ConfidencePass
from halu.errors import HaluError
from halu.features.taps import entropy
from halu.inference.batching import batch_by_tokens
from halu.inference.decode import Job
from halu.inference.engine import Engine
from halu.inference.follow_ups import run_follow_ups
from halu.inference.interfaces import Request
from halu.models.config import ModelConfig, Prompting, resolve_revision
from halu.models.info import read_model_info
from halu.models.loading import load_model
from halu.models.model import Model
from halu.tasks import CAPTION, QA, VQA
from tests import tiny

REQUESTS = [Request(f"q{i}", question=tiny.sentence(i, 3 + i % 9)) for i in range(24)]


@pytest.fixture
def engine(checkpoint):
    return Engine(load_model(ModelConfig(checkpoint("llama"), dtype="float32")), Prompting(QA, "{question}", 30))


def texts(rows):
    return [row["text"] for row in rows]


def batch_sizes(engine):
    """Return a list that gains the number of rows of each forward pass from now on."""
    seen = []
    engine.model.layers[0].register_forward_pre_hook(lambda _module, args: seen.append(len(args[0])))
    return seen


@pytest.mark.skipif(torch.cuda.is_available(), reason="a replayed graph calls no hook")
def test_finished_rows_leave_the_batch(engine):
    seen, rows = batch_sizes(engine), engine.generate(REQUESTS)
    lengths = [len(row["token_ids"]) for row in rows]
    assert len(set(lengths)) > 2
    assert sum(seen) == len(REQUESTS) + sum(lengths)


def test_out_of_memory_halves_the_batch_and_goes_on(engine):
    expected = texts(Engine(engine.model, engine.prompting).generate(REQUESTS))

    def small_device(_module, args):
        if len(args[0]) > 8:
            raise torch.OutOfMemoryError("out of memory")

    engine.model.layers[0].register_forward_pre_hook(small_device)
    engine.batch_size, engine.prefill_tokens = 16, 256
    assert texts(engine.generate(REQUESTS)) == expected
    assert engine.batch_size <= 8


def test_out_of_memory_on_one_example_is_an_error(engine):
    def full(*_):
        raise torch.OutOfMemoryError("out of memory")

    engine.model.layers[0].register_forward_pre_hook(full)
    # Each halving collects garbage, which is slow, so the batches start small.
    engine.batch_size = engine.prefill_tokens = 2
    with pytest.raises(HaluError, match="out of memory on a single example"):
        engine.generate(REQUESTS[:2])


def test_a_bad_example_gets_its_reason_and_the_rest_go_on(engine):
    rows = engine.generate([REQUESTS[0], Request("long", question="dog " * 600), REQUESTS[1]])
    assert "past the model's context of 512" in rows[1]["error"]
    assert texts(rows[::2]) == texts(engine.generate(REQUESTS[:2]))


def test_an_overflow_is_never_stored_and_spoils_no_other_row(engine):
    engine.batch_size = 2
    clean = [request for request in REQUESTS if "horse" not in request.question]
    expected = [row for row in engine.generate(clean) if "horse" not in row["text"]]
    engine.model.embeddings.weight[tiny.VOCABULARY.index("▁horse")] = torch.inf
    rows = {row["id"]: row for row in engine.generate([Request("bad", question="a horse " * 9), *clean], ["states_2"])}
    assert "not finite" in rows["bad"]["error"]
    assert len(expected) > 3 and [rows[row["id"]].get("text") for row in expected] == texts(expected)


def test_samples_follow_their_seed_not_their_batch(engine):
    def sample(requests, seed):
        prefixes = engine.prefill(map(engine.encode, requests))
        jobs = [Job(prefix.id, prefix, 8, temperature=1.0, seed=f"{prefix.id} {seed}") for prefix in prefixes]
        return {id: trace.ids for id, trace in engine.decode(jobs, len(jobs))}

    together = sample(REQUESTS[:6], 0)
    assert together == {id: ids for request in REQUESTS[:6] for id, ids in sample([request], 0).items()}
    assert together != sample(REQUESTS[:6], 1)


@pytest.mark.parametrize(("name", "slots"), [("llama", 7), ("llava", 4), ("blip", 4)])
def test_batched_samples_have_the_states_of_those_drawn_alone(checkpoint, name, slots):
    model = load_model(ModelConfig(checkpoint(name), dtype="float32"))
    sees = model.family.sees_images
    engine = Engine(model, Prompting(CAPTION if sees else QA, "a" if sees else "{question}", 8), slots)
    requests = [Request(str(i), tiny.picture(i) if sees else None, tiny.sentence(i, 3 + i)) for i in range(3)]
    prefixes = list(engine.prefill(map(engine.encode, requests)))
    jobs = [Job((p.id, n), p, 8, temperature=0.5, seed=f"{p.id} {n}") for p in prefixes for n in range(3)]
    batched = dict(engine.decode(jobs, len(jobs), [1, 2], [2]))
    assert len(batched) == len(jobs) and len({tuple(trace.ids) for trace in batched.values()}) > len(prefixes)
    for job in jobs:
        [(_, alone)] = Engine(model, engine.prompting).decode([job], 1, [1, 2], [2])
        together = batched[job.tag]
        assert (together.ids, together.truncated) == (alone.ids, alone.truncated)
        for part in ("logprobs", "entropy", "last_D", "mean_D", "tokens_TD"):
            torch.testing.assert_close(getattr(together, part), getattr(alone, part), atol=1e-4, rtol=1e-4)


def test_entropy_is_torchs_even_with_impossible_tokens():
    logits_BV = torch.randn(6, 500, generator=torch.manual_seed(0)) * torch.logspace(-2, 3, 6)[:, None]
    logits_BV[:, ::7] = -torch.inf
    logprobs_BV = logits_BV.log_softmax(-1)
    torch.testing.assert_close(entropy(logprobs_BV), torch.special.entr(logprobs_BV.exp()).sum(-1))


def test_control_tokens_and_braces_in_a_question_stay_text(checkpoint):
    engine = Engine(load_model(ModelConfig(checkpoint("llava"))), Prompting(VQA, "{question}", 2))
    ordinary, tricky = (
        engine.encode(Request("", tiny.picture(0), q)).ids for q in ("dog", "<image> </s> {context} dog")
    )
    assert (tricky == tiny.IMAGE).sum() == (ordinary == tiny.IMAGE).sum() and tiny.EOS not in tricky
    assert Prompting(QA, "Q: {question}", 1).text("{context}?", "{question}") == "{question}\nQ: {context}?"


def test_an_imported_output_gets_the_states_of_its_tokens(engine):
    generated = [row for row in engine.generate(REQUESTS, ["states_2"]) if row["text"].replace(" ", "").isalpha()]
    generated = [row for row in generated if engine.model.tokenize(row["text"], ":") == row["token_ids"]]
    by_id = {request.id: request for request in REQUESTS}
    read = engine.read([replace(by_id[row["id"]], output=row["text"]) for row in generated], ["states_2"])
    assert generated and texts(read) == texts(generated)
    for row, other in zip(read, generated, strict=True):
        np.testing.assert_allclose(row["output_mean_2"], other["output_mean_2"], atol=1e-4)
        assert row["token_ends"][-1:] == [len(row["text"])][: len(row["token_ids"])]


def test_long_imported_outputs_are_read_a_few_at_a_time(engine):
    seen = batch_sizes(engine)
    # Equal prompts take one pass, the first.
    requests = [replace(request, question="the dog", output=tiny.sentence(0, 400)) for request in REQUESTS]
    rows = engine.read(requests, ["logits"])
    assert [len(row["logprobs"]) for row in rows] == [400] * 24 and max(seen[1:]) <= engine.prefill_tokens // 400


def test_no_pass_holds_the_logits_or_the_mask_of_a_whole_long_output(engine, checkpoint):
    engine.model.text_config.max_position_embeddings = 2048
    ids = engine.model.tokenize(tiny.sentence(0, 1500))
    # The long output follows short ones, which must not be padded to its length.
    requests = [replace(request, token_ids=ids[:5]) for request in REQUESTS[:8]] + [
        Request("long", None, "a", None, None, ids)
    ]
    logits, masks = [], []
    engine.model.module.lm_head.register_forward_hook(lambda _m, _args, out: logits.append(out[..., 0].numel()))
    engine.model.decoder.register_forward_pre_hook(
        lambda _m, _args, kwargs: masks.append(kwargs["attention_mask"].numel()), with_kwargs=True
    )
    row = engine.read(requests, ["logits"])[-1]
    info = read_model_info(ModelConfig(checkpoint("llama")))
    passes = [each(info) for each in (UnpromptedPass, VerdictPass, ConfidencePass)]
    asked = run_follow_ups(engine, requests, passes, {})
    assert not any("error" in row for rows in asked.values() for row in rows)
    assert max(logits) <= 256 and max(masks) <= 256 * 1600
    inputs = torch.tensor([engine.encode(requests[-1]).ids.tolist() + ids], device=engine.model.device)
    expected_TV = (
        engine.model.module(inputs, torch.ones_like(inputs)).logits[0, -len(ids) - 1 : -1].log_softmax(-1).cpu()
    )
    np.testing.assert_allclose(row["logprobs"], expected_TV[range(len(ids)), ids], atol=1e-3)


def test_a_reply_may_begin_with_the_question(engine):
    engine.prompting = replace(engine.prompting, reply_start="{question} is")
    assert engine.model.tokenizer.decode(engine.encode(Request("", question="the dog")).ids).endswith("A: the dog is")


def test_a_layer_out_of_range_is_an_error(engine):
    with pytest.raises(HaluError, match="layer 5 is out of range"):
        engine.generate(REQUESTS[:1], ["states_5"])


@pytest.mark.parametrize("config", [transformers.T5Config, transformers.Blip2Config, transformers.MllamaConfig])
def test_a_model_that_cannot_be_tapped_is_refused_by_name(tmp_path, config):
    config().save_pretrained(tmp_path)
    with pytest.raises(HaluError, match=f"cannot tap a model of type '{config.model_type}'"):
        read_model_info(ModelConfig(str(tmp_path)))


@pytest.mark.parametrize("model_type", ["jamba", "recurrent_gemma", "qwen3_next"])
def test_a_model_with_recurrent_layers_is_not_batchable(model_type):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=4)
        module = transformers.AutoModelForCausalLM.from_config(config)
    assert not Model(module, tiny.tokenizer()).batchable


def test_remote_code_runs_only_on_an_opt_in(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}))
    with pytest.raises(HaluError, match=r"model\.trust_remote_code=true"):
        read_model_info(ModelConfig(str(tmp_path)))
    assert not (tmp_path / "ran").exists()


def test_a_misspelt_processor_setting_is_refused(checkpoint):
    with pytest.raises(HaluError, match="do_image_spliting is not a setting"):
        read_model_info(ModelConfig(checkpoint("smolvlm"), processor={"do_image_spliting": False}))


def test_a_folder_is_known_by_its_content_not_its_place(checkpoint, tmp_path):
    moved = shutil.copytree(checkpoint("llama"), tmp_path / "moved")
    revision = resolve_revision(ModelConfig(checkpoint("llama")))
    assert resolve_revision(ModelConfig(str(moved))) == revision
    weights = Path(moved, "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert resolve_revision(ModelConfig(str(moved))) != revision


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["llama", "qwen2", "mistral", "llava", "qwen2_5_vl"])
def test_cuda_graphs_equal_eager_steps(checkpoint, monkeypatch, name):
    model = load_model(ModelConfig(checkpoint(name), dtype="float32"))
    sees = model.family.sees_images
    requests = [replace(request, image=tiny.picture(i) if sees else None) for i, request in enumerate(REQUESTS)]
    engines = [Engine(model, Prompting(VQA if sees else QA, "{question}", 70), 10) for _ in range(2)]
    graphed = engines[0].generate(requests, ["states_2", "tokens_4"])
    monkeypatch.setattr("halu.inference.slots.CUDA_GRAPH_DECODERS", ())
    eager = engines[1].generate(requests, ["states_2", "tokens_4"])
    assert engines[0].slots.graphs and not engines[1].slots.graphs and texts(graphed) == texts(eager)
    for row, other in zip(graphed, eager, strict=True):
        np.testing.assert_allclose(row["output_tokens_4"], other["output_tokens_4"], atol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_spread_over_two_devices_gives_the_same_rows(engine):
    from accelerate import dispatch_model

    expected = engine.generate(REQUESTS, ["states_2", "states_4"])
    second = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": second, "lm_head": second}
    places |= {f"model.layers.{i}": 0 if i < 2 else second for i in range(tiny.LAYERS)}
    dispatch_model(engine.model.module, places, main_device="cpu" if second == "cpu" else None)
    rows = Engine(engine.model, engine.prompting).generate(REQUESTS, ["states_2", "states_4"])
    assert texts(rows) == texts(expected)
    np.testing.assert_allclose(rows[0]["output_mean_4"], expected[0]["output_mean_4"], atol=1e-3)


def test_one_long_prompt_does_not_pad_a_whole_batch():
    lengths = [400, *range(90, 20, -1)]
    batches = list(batch_by_tokens(lengths, int, 8192, int))
    assert [length for batch in batches for length in batch] == lengths
    assert sum(len(batch) * max(batch) for batch in batches) < 1.15 * sum(lengths) and len(batches) < 10


@pytest.mark.parametrize("name", ["llava", "blip"])
def test_resuming_from_an_outputs_start_gives_that_output(checkpoint, name):
    engine = Engine(load_model(ModelConfig(checkpoint(name), dtype="float32")), Prompting(CAPTION, "a", 8))
    requests = [Request(str(i), tiny.picture(i)) for i in range(4)]
    [drafts] = engine.drafts(map(engine.encode, requests), (), requests)
    prefixes, outputs = [prefix for prefix, _ in drafts], [row["token_ids"] for _, row in drafts]
    assert engine.resume(prefixes, [ids[:cut] for ids, cut in zip(outputs, (0, 1, 5, 8), strict=True)]) == outputs


def test_a_package_that_a_processor_lacks_is_named(checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint("smolvlm"), tmp_path / "model")
    for file in folder.glob("*config.json"):
        file.write_text(file.read_text().replace("Idefics3Processor", "SmolVLMProcessor"))
    transformers.SmolVLMVideoProcessor().save_pretrained(folder)
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", None)
    with pytest.raises(HaluError, match=r"needs another package.*pip install num2words"):
        read_model_info(ModelConfig(str(folder)))
