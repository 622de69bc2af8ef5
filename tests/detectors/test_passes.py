from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from halu.cluster.resources import Cluster, Resources
from halu.detectors.base import Detector
from halu.detectors.baselines.egh import UnpromptedPass
from halu.detectors.baselines.nli import nli_model_of
from halu.detectors.baselines.p_true import VerdictPass
from halu.detectors.baselines.semantic_entropy import cluster_by_meaning
from halu.detectors.baselines.verbalised import ConfidencePass
from halu.detectors.registry import find, passes_for
from halu.errors import HaluError
from halu.inference.decode import Job
from halu.inference.engine import Engine
from halu.inference.entailment import load_nli
from halu.inference.follow_ups import next_turn
from halu.inference.interfaces import Request
from halu.inference.passes import run_passes
from halu.inference.samples import SamplesPass
from halu.pipeline.extra_passes import PassWorker, pass_artifacts
from halu.pipeline.generation_spec import GenerationSpec
from halu.pipeline.stage import run_stage
from halu.store.index import ExampleIndex
from halu.store.rows import Rows, StoredColumns
from halu.store.store import Store
from halu.training.prefix_cache import requests_of
from tests import tiny
from tests.contexts import answered, held, setup_for

torch.backends.cudnn.allow_tf32 = False


def follow_ups(setup):
    return [kind(setup.model_info) for kind in (VerdictPass, ConfidencePass, UnpromptedPass)]


@pytest.fixture(scope="module")
def engine(setup, loaded):
    return Engine(loaded("llama"), setup.prompting)


def stock(model, ids, prompt=None):
    """Log-probabilities and states of one stock forward pass, over a prompt and these tokens."""
    inputs = dict(prompt.inputs) if prompt else {}
    inputs["input_ids"] = torch.tensor([(prompt.ids.tolist() if prompt else []) + ids])
    output = model.module(**{k: v.to(model.device) for k, v in inputs.items()}, output_hidden_states=True)
    return output.logits[0].log_softmax(-1).cpu(), torch.cat(output.hidden_states).cpu()


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2", "llava"])
def test_follow_ups_equal_stock_passes_over_the_whole_text(checkpoint, loaded, name):
    setup = setup_for(checkpoint(name))
    engine, requests = Engine(loaded(name), setup.prompting), requests_of(answered(setup, 3))
    model, seconds = engine.model, {}
    found = dict(run_passes(engine, requests, follow_ups(setup), seconds=seconds))
    assert set(seconds) == {"verdict", "confidence", "unprompted"}
    true, false, space, bracket, a, b = map(tiny.VOCABULARY.index, ["▁True", "▁False", "▁", "(", "A", "B"])
    for request, verdict, confidence, effect in zip(requests, *found.values(), strict=True):
        prompt, output = engine.encode(request), request.token_ids
        asked = output + next_turn(model, *VerdictPass.question)
        close(verdict["verdict"][:2], stock(model, asked, prompt)[0][-1, [true, false]])
        close(verdict["verdict"][2:], stock(model, [*asked, space, bracket], prompt)[0][-1, [a, b]])
        close(verdict["said_true"], stock(model, [*asked, true], prompt)[1][2:, -1])
        close(verdict["said_false"], stock(model, [*asked, false], prompt)[1][2:, -1])
        logprobs_V = stock(model, output + next_turn(model, *ConfidencePass.question), prompt)[0][-1]
        close(confidence["confidence"][5], logprobs_V[tiny.VOCABULARY.index("▁5")])

        with_LV, with_KLD = stock(model, output, prompt)
        alone_LD = stock(model, [tiny.BOS, *output])[1][-1].requires_grad_()
        alone_TV = (alone_LD[:-1] @ model.module.get_output_embeddings().weight.cpu().T).log_softmax(-1)
        with_TV = with_LV[-len(output) - 1 : -1]
        (with_TV.exp() * (with_TV - alone_TV)).sum().backward()
        close(effect["prompt_gradient"], alone_LD.grad[:-1].mean(0))
        close(effect["prompt_shift"], (with_KLD[-1, -len(output) :] - alone_LD[1:].detach()).mean(0))


def test_the_next_turn_is_in_the_chat_format(engine):
    ids = next_turn(engine.model, "what is there", "the dog")
    assert engine.model.tokenizer.decode(ids).strip() == "USER: what is there A: the dog"


def test_samples_share_one_prefill_and_do_not_depend_on_their_batch(setup, engine):
    requests, model, prefilled = requests_of(answered(setup, 3)), engine.model, []
    with model.embeddings.register_forward_hook(lambda _, args, __: prefilled.append(args[0].shape)):
        [(_, rows)] = run_passes(engine, requests, [SamplesPass(setup.model_info)])
    assert [rows for rows, length in prefilled if length > 1] == [3]
    [(_, [alone])] = run_passes(Engine(model, setup.prompting, 3), requests[1:2], [SamplesPass(setup.model_info)])
    [(_, [renamed])] = run_passes(engine, [replace(requests[1], id="other")], [SamplesPass(setup.model_info)])
    assert rows[1]["samples"] == alone["samples"] != renamed["samples"]
    assert len(alone["samples"]) == 10 and len(set(alone["samples"])) > 1
    [prefix], at = engine.prefill([engine.encode(requests[1])]), int(np.argmax(alone["sample_lengths"]))
    [(_, trace)] = engine.decode([Job(None, prefix, 10, 0.5, f"r1 {at}")], 1)
    ids = trace.ids
    assert model.detokenize(ids)[0] == alone["samples"][at]
    logprobs_LV, states_KLD = stock(model, ids, engine.encode(requests[1]))
    close(alone["sample_logprobs"][at], logprobs_LV[range(-len(ids) - 1, -1), ids].sum())
    close(alone["sample_last"][at], states_KLD[2, -1])
    close(alone["sample_mean"][at], states_KLD[2, -len(ids) :].mean(0))


def test_nli_passes_draw_their_samples_and_read_labels_by_name(setup, engine, make):
    [request], detectors = requests_of(answered(setup, 1)), [make("semantic_entropy"), make("selfcheck_nli")]
    found = dict(run_passes(engine, [request], passes_for(detectors)))
    assert list(found) == ["samples", "entailment", "contradiction"]
    loaded = load_nli(nli_model_of(detectors), engine.model.device)

    def logits(*texts):
        pair = loaded.tokenizer(*(f"{request.question} {text}".strip() for text in texts), return_tensors="pt")
        return loaded.module(**pair.to(loaded.module.device)).logits[0].detach().cpu()

    samples, output = found["samples"][0]["samples"], engine.model.detokenize(request.token_ids)[0]
    expected = [logits(output, sample)[1:].softmax(0)[0] for sample in samples]
    close(found["contradiction"][0]["contradictions"], [expected])
    classes = cluster_by_meaning([samples], lambda pairs: {pair for pair in pairs if logits(*pair).argmax() == 2})
    assert [found["entailment"][0]["meanings"]] == classes


def test_a_run_has_one_nli_model_and_it_must_be_one(setup, engine, make, nli_folder):
    detector = make("semantic_entropy")
    assert nli_model_of([detector, make("eigenscore")]) == (nli_folder, detector.settings["nli_revision"])
    other = make("selfcheck_nli", nli_model=setup.model.name)
    with pytest.raises(HaluError, match="one NLI model"):
        nli_model_of([detector, other])
    with pytest.raises(HaluError, match="is no NLI model"):
        list(run_passes(engine, [], passes_for([other])))
    assert [each.name for each in passes_for([other])] == ["samples", "contradiction"]


def test_a_question_past_the_context_is_a_bad_example_and_an_empty_output_is_not(setup, engine):
    requests = [
        Request("long", question=tiny.sentence(0, 490), token_ids=[20]),
        Request("empty", question="what", token_ids=[]),
    ]
    passes = follow_ups(setup)
    for each, (_, (long, empty)) in zip(passes, run_passes(engine, requests, passes), strict=True):
        assert "past the model's context" in long["error"]
        assert set(empty) == {"id", *each.schema.names}


def test_passes_halve_their_batch_when_memory_runs_out(setup, engine):
    requests, tight = requests_of(answered(setup, 4)), Engine(engine.model, setup.prompting, 16)
    tight.prefill_tokens, passes = 128, [VerdictPass(setup.model_info), SamplesPass(setup.model_info)]
    expected = dict(run_passes(engine, requests, passes))

    def scarce(_module, args):
        if len(args[0]) > 10:
            raise torch.OutOfMemoryError

    with engine.model.layers[0].register_forward_pre_hook(scarce):
        found = dict(run_passes(tight, requests, passes))
    assert tight.batch_size < 16
    close([row["verdict"] for row in found["verdict"]], [row["verdict"] for row in expected["verdict"]])
    assert [row["samples"] for row in found["samples"]] == [row["samples"] for row in expected["samples"]]


def test_a_users_detector_gets_the_passes_whose_columns_it_names(setup, engine, make):
    class Mine(Detector):
        name, columns = "mine", ("noise", "said_true", "sample_lengths")

        def needs(self):
            return list(self.columns)

        def score(self, rows):
            return np.array([max(lengths) for lengths in rows["sample_lengths"]])

    mine = Mine(setup)
    found = dict(run_passes(engine, requests_of(answered(setup, 1)), passes_for([mine])))
    assert set(found) == {"noise", "verdict", "samples"}
    assert set(mine.needs()) < {column for [row] in found.values() for column in row}
    mine.columns = ("meanings",)
    assert [each.name for each in passes_for([mine, make("selfcheck_nli")])][1] == "entailment"
    with pytest.raises(HaluError, match="none names an NLI model"):
        passes_for([mine])


READERS = ["p_true", "verbalised", "lexical_similarity", "eigenscore", "semantic_entropy", "selfcheck_nli"]


def test_the_recipes_and_columns_are_those_that_earlier_releases_stored(setup, make, tmp_path):
    spec = GenerationSpec(Store(tmp_path), setup.model, setup.model_info, setup.prompting)
    artifacts = pass_artifacts(spec, passes_for(list(map(make, [*READERS, "egh", "ssp"]))))
    nli = nli_model_of([make("selfcheck_nli")])
    judged = {"samples": artifacts["samples"].name, "nli": nli.name.rpartition("/")[2], "nli_revision": nli.revision}
    stored = {
        "noise": ["noise"],
        "verdict": ["verdict", "said_true", "said_false"],
        "confidence": ["confidence"],
        "unprompted": ["prompt_shift", "prompt_gradient"],
        "samples": ["samples", "sample_lengths", "sample_logprobs", "sample_last", "sample_mean", "output_key"],
        "entailment": ["meanings"],
        "contradiction": ["contradictions"],
    }
    assert {name: artifact.schema.names for name, artifact in artifacts.items()} == stored
    for name, artifact in artifacts.items():
        recipe = {"version": 1, "generations": spec.generations.name, "asks": name}
        assert artifact.recipe == recipe | (judged if name in ("entailment", "contradiction") else {})
        assert artifact.name.rpartition("-")[0] == name


def test_stored_passes_score_as_fresh_ones(setup, engine, make, tmp_path):
    rows, store = answered(setup, 4), Store.open(tmp_path)
    spec = GenerationSpec(store, setup.model, setup.model_info, setup.prompting)
    spec.engine = engine
    bad = {"id": "bad", "question": tiny.sentence(0, 600), "token_ids": [20]}
    given = [row | {"key": row["id"]} for row in (*rows.source.by_id.values(), bad)]
    keys = pa.array([row["key"] for row in given])
    inputs = store.artifact("inputs", 1, pa.schema(dict.fromkeys(["question", "context", "output"], pa.string())))
    index = ExampleIndex(pa.table({"id": keys, "group": keys}))
    for role, artifact in {"inputs": inputs, "generations": spec.generations}.items():
        artifact.create()
        artifact.append(given, "given")
        index.pointers[role] = artifact.find(keys)

    def run(worker, keys):
        """Run a stage in this process, without Ray."""
        worker.pool = lambda cluster, tasks: None
        run_stage(Cluster(Resources(), store), index, keys, worker)

    # Entailment runs straight after the sampling. Contradiction comes later, and reads the stored samples.
    run(first := PassWorker(spec, passes_for(list(map(make, [*READERS[:-1], "egh"])))), keys)
    drawn = index.pointers["samples"].values("output_key").combine_chunks()
    assert first.artifacts["entailment"].find(drawn).stored_N.tolist() == [True] * 4 + [False]
    passes = passes_for(list(map(make, [*READERS, "egh"])))
    run(PassWorker(spec, passes, on_samples=True), drawn)
    for each in passes:
        errors = index.pointers[each.name].errors
        assert each.keyed_on == "samples" or (list(errors) == [4] and "past the model's context" in errors[4])
        assert index.seconds_per_row(each.name) > 0

    by_pass = [own for _, own in run_passes(engine, requests_of(rows), passes)]
    fresh = held([{k: v for part in parts for k, v in part.items()} for parts in zip(*by_pass, strict=True)])
    stored = Rows(StoredColumns(index.select(rows.ids)), rows.ids)
    for name in READERS:
        for settings in find(name).grid(setup):
            detector = make(name, **settings)
            close(detector.score(stored), detector.score(fresh))
