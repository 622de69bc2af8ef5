"""These tests compare every model family with transformers alone, run one row at a time. They use a GPU if any."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from halu.detectors.baselines.egh import UnpromptedPass
from halu.features import columns
from halu.inference.continuation import append
from halu.inference.engine import Engine, checked_row
from halu.inference.follow_ups import run_follow_ups
from halu.inference.interfaces import Request
from halu.inference.prefill import prefill
from halu.models.config import ModelConfig, Prompting
from halu.models.info import read_model_info
from halu.models.loading import load_model
from halu.tasks import QA, VQA
from tests import tiny

LIMIT = 10
LAYERS = (1, 2, tiny.LAYERS)
SIZES = [(64, 48), (40, 120), (100, 100), (150, 40), (48, 48)]

torch.backends.cudnn.allow_tf32 = False


class Case:
    """A case is one tiny model, with some requests and the rows that halu generates for them."""

    def __init__(self, name, folder):
        self.name, self.config = name, ModelConfig(folder, dtype="float32")
        self.model, self.model_info = load_model(self.config), read_model_info(self.config)
        sees = self.model_info.sees_images
        self.prompting = Prompting(VQA if sees else QA, "{question}", LIMIT)
        self.requests = [
            Request(f"r{i}", tiny.picture(i, size) if sees else None, tiny.sentence(i, 2 + 7 * i % 17))
            for i, size in enumerate(SIZES)
        ]
        self.groups = ["logits", "weak", "tokens_2", *(f"states_{layer}" for layer in LAYERS)]
        self.groups += ["vision"] * sees + ["lens_2"] * self.model_info.has_image_tokens
        # Fewer slots than rows, so that rows wait, move and are refilled.
        self.engine = Engine(self.model, self.prompting, batch_size=3)
        self.rows = self.engine.generate(self.requests, self.groups)

    def inputs(self, request):
        inputs = {k: v.to(self.model.device) for k, v in self.engine.encode(request).inputs.items()}
        return inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}


@pytest.fixture(scope="module", params=[*tiny.LANGUAGE_MODELS, *tiny.VISION_MODELS])
def case(request, checkpoint):
    return Case(request.param, checkpoint(request.param))


def assert_same(rows, expected, but=()):
    assert [row["id"] for row in rows] == [row["id"] for row in expected]
    for row, other in zip(rows, expected, strict=True):
        assert "error" not in row and row.keys() == other.keys()
        for key, value in row.items():
            if isinstance(value, np.ndarray):
                close(value, other[key], key)
            elif key not in but and not key.startswith("lens_words"):
                assert value == other[key], key


def close(actual, expected, name):
    expected = expected.detach().cpu().numpy() if isinstance(expected, torch.Tensor) else expected
    np.testing.assert_allclose(actual, expected, atol=3e-4, rtol=3e-4, err_msg=name)


def test_greedy_output_equals_generate(case):
    for request, row in zip(case.requests, case.rows, strict=True):
        inputs = case.inputs(request)
        length = inputs["input_ids"].shape[1]
        settings = {
            "do_sample": False,
            "repetition_penalty": 1.0,
            "temperature": 1.0,
            "max_new_tokens": LIMIT,
        }
        if case.name == "blip":
            inputs = case.model.processor(tiny.Image.open(tiny.io.BytesIO(request.image)), request.question)
            inputs = {
                "pixel_values": torch.stack(list(inputs["pixel_values"])).to(case.model.device),
                # Its `generate` expects the tokenizer's closing token, and drops it.
                "input_ids": torch.tensor([[*inputs["input_ids"], tiny.EOS]]).to(case.model.device),
            }
        if case.name == "gpt2":
            # With no chat template, an answer ends with its line.
            settings["eos_token_id"] = sorted(case.engine.stop_ids)
        ids = case.model.module.generate(**inputs, **settings)[0, length:].tolist()
        assert row["token_ids"] == [token for token in ids if token not in case.engine.stop_ids]
        assert not (row["truncated"] and tiny.EOS in ids)
    assert len({row["text"] for row in case.rows}) > 1


def test_each_tap_is_a_slice_of_one_forward_pass(case):
    module = case.model.module
    for request, row in zip(case.requests, case.rows, strict=True):
        inputs = case.inputs(request)
        prompt, output = inputs["input_ids"][0], torch.tensor([row["token_ids"]], dtype=torch.long)
        output = output.to(prompt.device)
        tails = {"input_ids": output, "attention_mask": torch.ones_like(output)}
        tails["token_type_ids"] = torch.full_like(output, int(case.name == "paligemma"))
        tails["mm_token_type_ids"] = torch.zeros_like(output)
        inputs = {k: torch.cat([v, tails[k]], 1) if k in tails else v for k, v in inputs.items()}
        seen = []
        if case.model_info.sees_images:
            encoder = case.model.family.vision_encoder(module)
            hook = encoder.register_forward_hook(lambda _m, _a, out, seen=seen: seen.append(dict(out)))
        if case.name == "blip":
            image = module.vision_model(inputs.pop("pixel_values"))[0]
            reference = module.text_decoder(**inputs, encoder_hidden_states=image, output_hidden_states=True)
        else:
            reference = module(**inputs, output_hidden_states=True)

        n, expected = len(prompt), {}
        logprobs = reference.logits[0, n - 1 : -1].log_softmax(-1)
        expected["logprobs"] = logprobs.gather(1, output.T)[:, 0]
        expected["entropy"] = -(logprobs.exp() * logprobs).sum(-1)
        expected["output_tokens_2"] = reference.hidden_states[2][0, n:]
        for layer in LAYERS:
            states = reference.hidden_states[layer][0]
            expected[f"query_{layer}"] = states[n - 1]
            expected[f"output_last_{layer}"] = states[-1]
            expected[f"output_mean_{layer}"] = states[n:].mean(0) if row["token_ids"] else states[-1]
            if case.model_info.has_image_tokens:
                at = (prompt == tiny.IMAGE).nonzero()[:, 0]
                expected[f"image_{layer}"] = states[at[-1]]
                expected[f"after_image_{layer}"] = states[at[-1] + 1]
                expected[f"image_mean_{layer}"] = states[at].mean(0)
                expected[f"image_max_{layer}"] = states[at].amax(0)
        if case.model_info.has_image_tokens:
            lens = module.lm_head(case.model.decoder.norm(reference.hidden_states[2][0, at])).log_softmax(-1).amax(0)
            close(row["grounding_2"][:, 0], lens[output[0]], "grounding")
            words = case.model.tokenizer.convert_tokens_to_ids([f"▁{word}" for word in row["lens_words_2"]])
            expected["lens_logprobs_2"] = lens[words]
        if case.model_info.sees_images:
            hook.remove()
            patches = seen[0]["last_hidden_state"].flatten(0, -2)
            pooler = case.name in ("llava", "llava_next", "blip")
            expected["vision"] = (seen[0]["pooler_output"] if pooler else patches).mean(0)
            expected["vision_max"] = patches.amax(0)
        for name, value in expected.items():
            if row["token_ids"] or name != "output_tokens_2":
                close(row[name], value, name)


def test_a_batch_equals_its_rows_alone_in_any_order(case):
    alone = [case.engine.generate([request], case.groups)[0] for request in reversed(case.requests)]
    assert_same(alone[::-1], case.rows)


def test_teacher_forcing_gives_the_states_of_generating(case):
    given = [replace(r, token_ids=row["token_ids"]) for r, row in zip(case.requests, case.rows, strict=True)]
    assert_same(case.engine.read(given, case.groups), case.rows, but=["truncated"])


def test_a_text_that_is_run_in_chunks_gives_the_same_rows(case, monkeypatch):
    # Outputs that are empty, that end inside a chunk or at its edge, and that outgrow a sliding window.
    outputs = [[12 + (7 * at) % 20 for at in range(length)] for length in (0, 1, 6, 7, 20)]
    given = [replace(request, token_ids=ids) for request, ids in zip(case.requests, outputs, strict=True)]

    def read():
        rows = case.engine.read(given, case.groups)
        if case.model.batchable:
            rows += run_follow_ups(case.engine, given[1:], [UnpromptedPass(case.model_info)], {})["unprompted"]
            prefixes = prefill(case.model, [case.engine.encode(request) for request in given[1:]])
            # The second call reads the cache that the first one left.
            longer = append(case.model, append(case.model, prefixes, outputs[1:]), outputs[:0:-1], [2])
            rows += [checked_row(p.id, {"logits": p.logits_V, "query": p.states.query_D[2]}) for p in longer]
        return rows

    whole = read()
    monkeypatch.setattr("halu.inference.continuation.CHUNK_TOKENS", 3)
    monkeypatch.setattr("halu.inference.forcing.CHUNK_TOKENS", 3)
    monkeypatch.setattr("halu.features.taps.LENS_CHUNK_TOKENS", 3)
    assert_same(read(), whole)


def test_the_last_token_changes_no_earlier_state(case):
    given = [replace(case.requests[0], id=str(last), token_ids=[12, 13, 14, last]) for last in (15, 16)]
    one, other = case.engine.read(given, case.groups)
    close(one["output_tokens_2"][:-1], other["output_tokens_2"][:-1], "earlier tokens")
    close(one["query_2"], other["query_2"], "query")
    assert not np.allclose(one["output_last_2"], other["output_last_2"], atol=1e-2)


def test_a_shared_image_or_passage_changes_nothing(case):
    passage = tiny.sentence(9, 10) + " A B" * 15
    requests = [replace(r, image=case.requests[1].image, context=passage) for r in case.requests[:3]]
    tokens = []
    count = case.model.layers[0].register_forward_pre_hook(lambda _m, args: tokens.append(args[0][..., 0].numel()))
    case.engine.prompt_features(requests, ["states_1"])
    count.remove()
    if case.model.batchable and case.name != "paligemma":
        assert sum(tokens) < 0.7 * sum(len(case.engine.encode(request).ids) for request in requests)
    together = case.engine.generate(requests, case.groups)
    assert_same(together, [case.engine.generate([request], case.groups)[0] for request in requests])


def test_a_model_loaded_to_half_depth_gives_the_same_early_taps(case):
    for depth, groups in [(2, ["states_2"]), *[(0, ["vision"])] * case.model_info.sees_images]:
        shallow = load_model(case.config, depth=depth)
        assert len(shallow.layers) == depth
        for engine in (case.engine, Engine(shallow, case.prompting)):
            for row, whole in zip(engine.prompt_features(case.requests, groups), case.rows, strict=True):
                assert len(row) > 1
                assert_same([row], [{key: whole[key] for key in row}])


def test_rows_have_the_stored_columns_and_one_bos(case):
    names = [name for group in case.groups for name in columns.schema(group, case.model_info).names]
    assert set(case.rows[0]) == {"id", *columns.GENERATIONS.names, *names}
    assert case.engine.encode(case.requests[0]).ids.tolist().count(tiny.BOS) == int(case.name != "gpt2")


def test_only_a_model_that_cannot_be_batched_has_a_reason(case):
    reason = case.model_info.unbatchable_reason
    assert (reason is None) == case.model.batchable == (case.name not in ("blip", "bloom", "lfm2"))
    assert reason is None or repr(case.model_info.model_type) in reason
