from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax

from halu.detectors.baselines.consistency import nli_of
from halu.detectors.baselines.haloscope import memberships
from halu.detectors.registry import find
from halu.errors import HaluError
from halu.evaluation.metrics import auroc
from halu.features import columns
from halu.features.taps import entropy
from halu.inference.decode import Job
from halu.inference.engine import Engine
from halu.inference.entailment import load_nli, meanings, sentences
from halu.inference.follow_ups import CONFIDENCE, FOLLOW_UPS, VERDICT, next_turn
from halu.inference.interfaces import Request
from halu.inference.passes import run_passes
from halu.models.model import load_model
from halu.pipeline.extra_passes import PassShard
from halu.pipeline.generate import GenerationSpec
from halu.pipeline.ingest import INPUTS
from halu.store.artifact import Artifact
from halu.store.files import locate
from halu.store.parquet import to_table
from halu.store.rows import HeldColumns, Rows, StoredColumns
from halu.training.prefix_cache import requests_of
from tests import tiny
from tests.contexts import answered, setup_for

torch.backends.cudnn.allow_tf32 = False

STATISTICS = [
    {
        "id": "unsure",
        "logprobs": np.array([-0.5, -2.0, -0.2]),
        "entropy": np.array([1.0, 2.5, 0.4]),
        "verdict": np.array([-1.5, -0.5, -2.0, -0.25]),
        "samples": ["Paris", "Lyon in France", "Paris in France", "France", "Paris"],
        "meanings": [0, 1, 0, 2, 0],
        "sample_logprobs": np.array([-1.0, -4.0, -2.5, -3.0, -1.0]),
        "sample_lengths": [1, 4, 5, 2, 1],
        "sample_last": np.sin(np.arange(40.0) ** 2).reshape(5, 8),
    },
    {
        "id": "sure",
        "logprobs": np.array([-0.1]),
        "entropy": np.array([0.3]),
        "verdict": np.array([-0.25, -2.0, -0.5, -1.0]),
        "samples": ["Rome", "Rome", "Rome", "rome.", "Rome"],
        "meanings": [0, 0, 0, 0, 0],
        "sample_logprobs": np.array([-0.1, -0.1, -0.1, -3.0, -0.1]),
        "sample_lengths": [1, 1, 1, 2, 1],
        "sample_last": np.cos(np.arange(16.0) ** 2).reshape(2, 8)[[0, 0, 0, 1, 0]],
    },
]
MUTUAL = {("Paris", "Paris in France"), ("Rome", "rome.")}
ENTAILS = MUTUAL | {pair[::-1] for pair in MUTUAL} | {("Paris", "France"), ("France", "Lyon in France")}
# What lm-polygraph's estimators give for these statistics, at its commit efea882d.
POLYGRAPH = [
    ("perplexity", {}, [0.9, 0.1]),
    ("entropy", {}, [1.3, 0.3]),
    ("p_true", {}, [1.5, 0.25]),
    ("lexical_similarity", {}, [-0.366667, -1.0]),
    ("semantic_entropy", {}, [1.52065, -1.299956]),
    ("semantic_entropy", {"variant": "frequency"}, [0.950271, 0.0]),
    ("eigenscore", {}, [0.919487, -3.618091]),
]


def held(rows):
    return Rows(HeldColumns(rows), [row["id"] for row in rows])


@pytest.fixture(scope="module")
def setup(checkpoint):
    return setup_for(checkpoint("llama"))


@pytest.fixture(scope="module")
def engine(setup):
    return Engine(load_model(setup.model), setup.prompting)


@pytest.fixture(scope="module")
def make(setup, nli_folder):
    def make(name, **settings):
        kind = find(name)
        return kind(setup, **({"nli_model": nli_folder} if hasattr(kind, "nli_model") else {}) | settings)

    return make


@pytest.mark.parametrize(("name", "settings", "expected"), POLYGRAPH)
def test_estimators_equal_lm_polygraphs(make, name, settings, expected):
    np.testing.assert_allclose(make(name, **settings).score(held(STATISTICS)), expected, atol=2e-6)


def test_token_entropy_equals_lm_polygraphs():
    assert entropy(torch.tensor([0.5, 0.25, 0.25]).log()) == pytest.approx(1.039721, abs=1e-6)


def test_lexical_similarity_drops_articles_and_does_not_stem(make):
    rows = held([{"id": "a", "samples": ["the horse", "a horse"]}, {"id": "b", "samples": ["horses", "horse"]}])
    assert make("lexical_similarity").score(rows).tolist() == [-1, 0]


def test_the_other_variants(make):
    def scores(name, variant, rows=STATISTICS):
        return make(name, variant=variant).score(held(rows))

    assert scores("p_true", "words").tolist() == [1, -1.75]
    assert scores("p_true", "letters").tolist() == [1.75, -0.5]
    shares = softmax([np.log(2 * np.exp(-1) + np.exp(-0.5)), -1, -1.5])
    assert scores("semantic_entropy", "normalised") == pytest.approx([-shares @ np.log(shares), 0])
    digits = np.full(10, -50.0)
    digits[[0, 9]] = np.log([0.1, 0.3])
    rows = [{"id": "a", "confidence": digits, "contradictions": np.array([[0.1, 0.3], [0.5, 0.9]])}]
    assert scores("verbalised", "expected", rows) == pytest.approx([0.325])
    assert scores("verbalised", "likeliest", rows) == pytest.approx([0.1])
    assert scores("selfcheck_nli", "mean", rows) == pytest.approx([0.45])
    assert scores("selfcheck_nli", "worst", rows) == pytest.approx([0.7])
    with pytest.raises(HaluError, match="one of true, words, letters"):
        make("p_true", variant="other")


def test_meanings_equal_lm_polygraphs_and_judge_no_pair_twice():
    asked = []

    def entailed(pairs):
        asked.extend(set(pairs))
        return ENTAILS & set(pairs)

    assert meanings([row["samples"] for row in STATISTICS], entailed) == [r["meanings"] for r in STATISTICS]
    assert len(asked) == len(set(asked)) == 8


def test_sentences():
    assert sentences("Dr. J. K. Rowling wrote it. Did she?\nYes") == [
        "Dr. J. K. Rowling wrote it.",
        "Did she?",
        "Yes",
    ]
    assert sentences("") == [""]


def test_glsim_reads_the_first_token_of_a_categorys_first_mention(setup):
    grounding = np.zeros((6, 3))
    grounding[1:3, 1:], grounding[3, 1:] = [[0.5, 1.0], [-1, -1]], [0.5, -0.5]
    rows = [
        {
            "id": "a",
            "text": "a hot dog cat and cat",
            "token_ends": [1, 5, 9, 13, 17, 21],
            "grounding_4": grounding,
        },
        {"id": "b", "text": "", "token_ends": [], "grounding_4": np.zeros((0, 0))},
    ]
    detector = find("glsim")(setup)
    assert detector.spans(held(rows)) == [
        [
            {"category": "hot dog", "start": 2, "end": 9, "risk": pytest.approx(0.15)},
            {"category": "cat", "start": 10, "end": 13, "risk": pytest.approx(0.45)},
            {"category": "cat", "start": 18, "end": 21, "risk": pytest.approx(0.45)},
        ],
        [],
    ]
    assert detector.score(held(rows)) == pytest.approx([0.45, 0])
    assert detector.unsupported_reason(setup) == "it is for captions"


def test_memberships():
    x_ND = 5 + np.array([[3.0, 0], [-3, 0], [0, 1], [0, -1]])
    first, second = 9 * 18**0.5, 2**0.5
    np.testing.assert_allclose(memberships(x_ND)[[0, 2]], [[first, first / 2], [0, second / 2]], atol=1e-9)


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("haloscope", {}),
        ("harp", {}),
        ("egh", {"mix": 0.2}),
        ("egh", {"mix": None}),
        ("ccs", {"epochs": 200}),
    ],
)
def test_probes_find_a_planted_direction_whichever_class_it_marks(make, name, settings, flipped):
    random, rows = np.random.default_rng(0), []
    for at in range(120):
        marked = at % 4 == 0
        state, other = random.normal(size=(2, 8))
        stance = 6 * (marked - 0.5) * np.ones(8)
        pair = {"said_true": [other, state + stance, other], "said_false": [other, state - stance + 9, other]}
        features = dict.fromkeys(["output_last_2", "weak", "prompt_gradient"], state + 4 * marked)
        labels = {"id": str(at), "group": str(at), "hallucinated": marked ^ flipped}
        rows.append(labels | features | pair | {"prompt_shift": other})
    train, validation, test = map(held(rows).take, (range(60), range(60, 80), range(80, 120)))
    detector = make(name, **settings | ({"layer": 3} if name == "ccs" else {}))
    assert auroc(validation.labels, detector.fit(train, validation)) > 0.95
    assert auroc(test.labels, detector.score(test.blind())) > 0.95


def stock(model, ids, prompt=None):
    """Log-probabilities and states of one stock forward pass, over a prompt and these tokens."""
    inputs = dict(prompt.inputs) if prompt else {}
    inputs["input_ids"] = torch.tensor([(prompt.ids.tolist() if prompt else []) + ids])
    output = model.module(**{k: v.to(model.device) for k, v in inputs.items()}, output_hidden_states=True)
    return output.logits[0].log_softmax(-1).cpu(), torch.cat(output.hidden_states).cpu()


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2", "llava"])
def test_follow_ups_equal_stock_passes_over_the_whole_text(checkpoint, name):
    setup = setup_for(checkpoint(name))
    engine, requests = Engine(load_model(setup.model), setup.prompting), requests_of(answered(setup, 3))
    model, seconds = engine.model, {}
    found = dict(run_passes(engine, requests, FOLLOW_UPS, seconds=seconds))
    assert set(seconds) == set(FOLLOW_UPS)
    true, false, space, bracket, a, b = map(tiny.VOCABULARY.index, ["▁True", "▁False", "▁", "(", "A", "B"])
    for request, verdict, confidence, effect in zip(requests, *found.values(), strict=True):
        prompt, output = engine.encode(request), request.token_ids
        asked = output + next_turn(model, *VERDICT)
        close(verdict["verdict"][:2], stock(model, asked, prompt)[0][-1, [true, false]])
        close(verdict["verdict"][2:], stock(model, [*asked, space, bracket], prompt)[0][-1, [a, b]])
        close(verdict["said_true"], stock(model, [*asked, true], prompt)[1][2:, -1])
        close(verdict["said_false"], stock(model, [*asked, false], prompt)[1][2:, -1])
        logprobs_V = stock(model, output + next_turn(model, *CONFIDENCE), prompt)[0][-1]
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
        [(_, rows)] = run_passes(engine, requests, ["samples"])
    assert [rows for rows, length in prefilled if length > 1] == [3]
    [(_, [alone])] = run_passes(Engine(model, setup.prompting, 3), requests[1:2], ["samples"])
    [(_, [renamed])] = run_passes(engine, [replace(requests[1], id="other")], ["samples"])
    assert rows[1]["samples"] == alone["samples"] != renamed["samples"]
    assert len(alone["samples"]) == 10 and len(set(alone["samples"])) > 1
    [prefix], at = engine.prefill([engine.encode(requests[1])]), int(np.argmax(alone["sample_lengths"]))
    [(_, trace)] = engine.decode([Job(None, prefix, 10, 0.5, [f"r1 {at}"])], 1)
    ids = trace.ids
    assert model.detokenize(ids)[0] == alone["samples"][at]
    logprobs_LV, states_KLD = stock(model, ids, engine.encode(requests[1]))
    close(alone["sample_logprobs"][at], logprobs_LV[range(-len(ids) - 1, -1), ids].sum())
    close(alone["sample_last"][at], states_KLD[2, -1])
    close(alone["sample_mean"][at], states_KLD[2, -len(ids) :].mean(0))


def test_nli_passes_draw_their_samples_and_read_labels_by_name(setup, engine, make):
    [request], nli = requests_of(answered(setup, 1)), nli_of([make("selfcheck_nli")])
    found = dict(run_passes(engine, [request], ["entailment", "contradiction"], nli))
    assert list(found) == ["samples", "entailment", "contradiction"]
    loaded = load_nli(nli, engine.model.device)

    def logits(*texts):
        pair = loaded.tokenizer(*(f"{request.question} {text}".strip() for text in texts), return_tensors="pt")
        return loaded.module(**pair.to(loaded.module.device)).logits[0].detach().cpu()

    samples, output = found["samples"][0]["samples"], engine.model.detokenize(request.token_ids)[0]
    expected = [logits(output, sample)[1:].softmax(0)[0] for sample in samples]
    close(found["contradiction"][0]["contradictions"], [expected])
    classes = meanings([samples], lambda pairs: {pair for pair in pairs if logits(*pair).argmax() == 2})
    assert [found["entailment"][0]["meanings"]] == classes


def test_a_run_has_one_nli_model_and_it_must_be_one(setup, engine, make, nli_folder):
    detector = make("semantic_entropy")
    assert nli_of([detector, make("eigenscore")]) == (nli_folder, detector.settings["nli_revision"])
    other = make("selfcheck_nli", nli_model=setup.model.name)
    with pytest.raises(HaluError, match="one NLI model"):
        nli_of([detector, other])
    with pytest.raises(HaluError, match="is no NLI model"):
        list(run_passes(engine, [], ["contradiction"], nli_of([other]), samples=[]))
    assert columns.passes_for(other.needs()) == ["samples", "contradiction"]


def test_a_question_past_the_context_is_a_bad_example_and_an_empty_output_is_not(engine):
    requests = [
        Request("long", question=tiny.sentence(0, 490), token_ids=[20]),
        Request("empty", question="what", token_ids=[]),
    ]
    for name, (long, empty) in run_passes(engine, requests, FOLLOW_UPS):
        assert "past the model's context" in long["error"]
        assert set(empty) == {"id", *columns.PASSES[name].names}


def test_passes_halve_their_batch_when_memory_runs_out(setup, engine):
    requests, tight = requests_of(answered(setup, 4)), Engine(engine.model, setup.prompting, 16)
    tight.prefill_tokens = 128
    expected = dict(run_passes(engine, requests, ["verdict", "samples"]))

    def scarce(_module, args):
        if len(args[0]) > 10:
            raise torch.OutOfMemoryError

    with engine.model.layers[0].register_forward_pre_hook(scarce):
        found = dict(run_passes(tight, requests, ["verdict", "samples"]))
    assert tight.batch_size < 16
    close([row["verdict"] for row in found["verdict"]], [row["verdict"] for row in expected["verdict"]])
    assert [row["samples"] for row in found["samples"]] == [row["samples"] for row in expected["samples"]]


def test_stored_passes_score_as_fresh_ones(setup, engine, make, tmp_path):
    rows, names = answered(setup, 4), ["verdict", "confidence", "unprompted", "samples"]
    stored = {name: Artifact(locate(tmp_path / name)) for name in ["in", "out", *names, *columns.NLI_PASSES]}
    for artifact in stored.values():
        artifact.plan(lambda: [[*rows.ids, "bad"]])
    given = [*rows.source.by_id.values(), {"id": "bad", "error": "unreadable"}]
    stored["in"].write(0, to_table(given, INPUTS))
    stored["out"].write(0, to_table(given, columns.GENERATIONS))
    spec = GenerationSpec(setup.model, setup.model_info, setup.prompting, stored.pop("in"), stored.pop("out"))
    nli = nli_of([make("semantic_entropy")])
    PassShard(spec, stored, nli)(0)
    assert stored["entailment"].missing(stored["samples"]) == []
    assert all(a.errors == {"bad": "unreadable"} and a.seconds_per_row > 0 for a in stored.values())

    source = StoredColumns({column: a for name, a in stored.items() for column in columns.PASSES[name].names})
    passes = [own for _, own in run_passes(engine, requests_of(rows), stored, nli)]
    fresh = held([{k: v for part in parts for k, v in part.items()} for parts in zip(*passes, strict=True)])
    for name in (
        "p_true",
        "verbalised",
        "lexical_similarity",
        "eigenscore",
        "semantic_entropy",
        "selfcheck_nli",
    ):
        for settings in find(name).grid(setup):
            detector = make(name, **settings)
            close(detector.score(Rows(source, rows.ids)), detector.score(fresh))
