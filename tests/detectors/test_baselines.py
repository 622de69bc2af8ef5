from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax

from halu.detectors.baselines.haloscope import memberships
from halu.detectors.baselines.selfcheck_nli import split_sentences
from halu.detectors.baselines.semantic_entropy import cluster_by_meaning
from halu.detectors.registry import find
from halu.errors import HaluError
from halu.evaluation.metrics import auroc
from halu.features.taps import entropy
from halu.tasks.span import Span
from tests.contexts import held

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

    assert cluster_by_meaning([row["samples"] for row in STATISTICS], entailed) == [r["meanings"] for r in STATISTICS]
    assert len(asked) == len(set(asked)) == 8


def test_sentences():
    assert split_sentences("Dr. J. K. Rowling wrote it. Did she?\nYes") == [
        "Dr. J. K. Rowling wrote it.",
        "Did she?",
        "Yes",
    ]
    assert split_sentences("") == [""]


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
            Span("hot dog", 2, 9, pytest.approx(0.15)),
            Span("cat", 10, 13, pytest.approx(0.45)),
            Span("cat", 18, 21, pytest.approx(0.45)),
        ],
        [],
    ]
    assert detector.score(held(rows)) == pytest.approx([0.45, 0])
    assert detector.unsupported_reason(setup) == "it is for captions"


def test_glsims_mention_risks_are_probabilities_and_leave_its_scores_alone(setup):
    def caption(at, similarity, invented):
        mentions = [{"category": "cat", "hallucinated": invented}]
        columns = {"text": "cat", "token_ends": [3], "grounding_4": np.full((1, 3), similarity)}
        return {"id": str(at), "group": str(at), "mentions": mentions} | columns

    # Both distances are above 0.4, though 5% and 50% of their mentions are invented. Unsure mentions teach nothing.
    cases = [(0.2, at < 10) for at in range(200)] + [(0.1, at < 100) for at in range(200)] + [(0.2, None)] * 200
    rows = held([caption(at, *case) for at, case in enumerate(cases)])
    detector, both = find("glsim")(replace(setup, labelled_spans="object")), rows.take([0, 200])
    assert detector.fit(rows, both) == pytest.approx([0.4, 0.45])
    assert detector.held_out_scores(both) == pytest.approx([0.4, 0.45])
    assert [span.risk for [span] in detector.spans(both.blind())] == pytest.approx([0.05, 0.5], abs=0.01)


def test_memberships():
    x_ND = 5 + np.array([[3.0, 0], [-3, 0], [0, 1], [0, -1]])
    first, second = 9 * 18**0.5, 2**0.5
    np.testing.assert_allclose(memberships(x_ND)[[0, 2]], [[first, first / 2], [0, second / 2]], atol=1e-9)
    assert not memberships(np.ones((30, 20))).any()


@pytest.mark.parametrize("shape", [(40, 200), (200, 40)])
def test_memberships_equal_those_of_a_full_singular_value_decomposition(shape):
    x_ND = np.random.default_rng(0).normal(50, size=shape).astype(np.float32)
    left_NK, values_K, _ = np.linalg.svd(x_ND - x_ND.mean(0, dtype=float), full_matrices=False)
    expected_NK = (values_K**3 * left_NK**2)[:, :10].cumsum(1) / np.arange(1, 11)
    np.testing.assert_allclose(memberships(x_ND), expected_NK, atol=1e-3 * expected_NK.mean())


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
