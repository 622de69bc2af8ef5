from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.literal_ssp import literal_losses
from halu.detectors.ssp import PAPER, Ssp
from halu.errors import HaluError
from halu.inference.engine import Engine
from halu.models.loading import load_model
from halu.store.rows import HeldColumns, Rows
from halu.training.context import DistributedStrategy, TrainingContext, batches
from halu.training.prefix_cache import requests_of, run_prefixes
from tests import tiny
from tests.contexts import answered, setup_for

torch.backends.cudnn.allow_tf32 = False


def gradients(learner, losses_B):
    return torch.cat([g.flatten() for g in torch.autograd.grad(losses_B.sum(), list(learner.parameters()))])


@pytest.mark.parametrize("layer", [2, tiny.LAYERS])
@pytest.mark.parametrize(
    "name", ["llama", "mistral", "qwen2", "gemma2", "gpt2", "llava", "qwen2_5_vl", "paligemma", "smolvlm"]
)
def test_the_fast_step_equals_the_literal_one(checkpoint, loaded, name, layer):
    setup = setup_for(checkpoint(name))
    rows = answered(setup, 5)
    detector = Ssp(setup, layer=layer, mu=0.7, tau_t=0.0, tau_h=1.0)
    detector.noise = "written"
    training = TrainingContext.load(setup.model, setup.prompting, layer)
    whole = TrainingContext.on(Engine(loaded(name), setup.prompting))
    assert len(training.engine.model.layers) == layer
    torch.manual_seed(0)
    learner = detector.build(training).to(training.engine.model.device)
    detector.begin_epoch(training, learner, rows, 0)
    literal_B = literal_losses(detector, learner, whole.engine, rows)
    expected = gradients(learner, literal_B)
    assert expected[: learner.generator[0].weight.numel()].abs().max() > 0
    # A sweep runs a shallow trial on a deeper model, and reads its caches the second time.
    for each in (training, whole, whole):
        fast_B = detector.losses(each, learner, rows, torch.tensor(rows.labels, device=literal_B.device), len(rows))
        torch.testing.assert_close(fast_B, literal_B, atol=1e-4, rtol=1e-3)
        assert (gradients(learner, fast_B) - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("name", ["llama", "smolvlm"])
def test_sorted_and_shared_prefixes_equal_one_padded_pass_and_run_fewer_tokens(checkpoint, name):
    setup = setup_for(checkpoint(name))
    setup = replace(setup, prompting=replace(setup.prompting, prompt=tiny.sentence(0, 20) + " {question}"))
    rows, model = answered(setup, 8), load_model(setup.model, 2, "cpu")
    rows = Rows(HeldColumns([vars(r) | {"image": r.image and tiny.picture(0)} for r in requests_of(rows)]), rows.ids)
    engine, tokens = Engine(model, setup.prompting), []
    model.layers[0].register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[:2].numel()))
    fast, fast_tokens = run_prefixes(engine, rows), sum(tokens)
    model.sharded_by = "ZeRO-3"
    padded = run_prefixes(engine, rows)
    assert fast_tokens < 0.6 * (sum(tokens) - fast_tokens)
    assert [(p.id, p.next_position) for p in fast] == [(p.id, p.next_position) for p in padded]
    torch.testing.assert_close([p.past.banks for p in fast], [p.past.banks for p in padded], atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def llama(checkpoint):
    setup = setup_for(checkpoint("llama"))
    rows = answered(setup, 30)
    return setup, rows.take(range(18)), rows.take(range(18, 30)), TrainingContext.load(setup.model, setup.prompting, 2)


def fitted(llama, training=None, **settings):
    setup, train, validation, shared = llama
    detector = Ssp(setup, **{"epochs": 2, "width": 32} | settings)
    detector.training = training or shared
    return detector, detector.fit(train, validation)


ABLATIONS = [
    PAPER,
    {"noise": "static"},
    {"generator": "shared"},
    {"generator": "none"},
    {"encoder": False},
    {"reversed": True},
    {"mu": 4.0},
    {"tau_t": 0.9, "tau_h": 0.95},
    *({"distance": distance} for distance in ("manhattan", "euclidean", "kl")),
]


@pytest.fixture(scope="module")
def default_scores(llama):
    return fitted(llama)[1]


@pytest.mark.parametrize("settings", ABLATIONS, ids=str)
def test_each_ablation_is_one_setting_that_changes_the_scores(llama, default_scores, settings):
    scores_N = fitted(llama, **settings)[1]
    assert np.isfinite(scores_N).all()
    assert not np.allclose(scores_N, default_scores, atol=1e-5)


def test_mu_zero_is_the_unlearned_noise_prompt(llama):
    np.testing.assert_allclose(fitted(llama, mu=0.0)[1], fitted(llama, generator="none")[1], atol=1e-6)


@pytest.mark.parametrize("reverse", [False, True])
def test_training_ranks_the_training_rows_hallucinations_higher(llama, reverse):
    setup, train, _, training = llama
    detector = Ssp(setup, epochs=30, check_every=30, reversed=reverse)
    detector.training = training
    scores_N = detector.fit(train, train)
    assert scores_N[train.labels == 1].min() > scores_N[train.labels == 0].max()


def test_what_learns_stays_float32_on_a_bfloat16_model(llama):
    setup = replace(llama[0], model=replace(llama[0].model, dtype="bfloat16"))
    detector, scores_N = fitted((setup, *llama[1:]), TrainingContext.load(setup.model, setup.prompting, 2), **PAPER)
    assert detector.training.engine.model.dtype == torch.bfloat16
    assert {weight.dtype for weight in detector.weights.values()} == {np.dtype("float32")}
    rounded_N = torch.tensor(scores_N).bfloat16().double().numpy()
    assert len(set(scores_N)) == len(scores_N) and not np.array_equal(rounded_N, scores_N)


def test_a_resumed_training_equals_an_unbroken_one(llama):
    setup, train, validation, training = llama
    first = Ssp(setup, epochs=4, width=32)
    first.training = training
    checkpoint = first.checkpoint(next(first.train(train, validation)))
    assert sum(value.numel() for value in checkpoint["learner"].values()) < 6000
    second = replace(first)
    second.training = training
    *_, resumed = second.train(train, validation, checkpoint)
    *_, unbroken = first.train(train, validation)
    assert resumed.history == [pytest.approx(check, abs=1e-5) for check in unbroken.history] and resumed.steps == 20


@pytest.mark.parametrize(("count", "data_shards", "workers"), [(18, 4, 2), (7, 4, 3), (3, 4, 4), (10, 2, 5)])
def test_any_number_of_workers_make_the_same_batches_and_drop_no_row(llama, count, data_shards, workers):
    rows, parts = llama[1].take(range(count)), []
    for rank in range(workers):
        strategy = DistributedStrategy()
        strategy.rank, strategy.size = rank, workers
        parts.append([batch.ids[:real] for batch, real in batches(rows, data_shards, strategy, seed=1)])
    together = [sorted(id for part in step for id in part) for step in zip(*parts, strict=True)]
    assert together == [sorted(batch.ids) for batch, _ in batches(rows, data_shards, DistributedStrategy(), seed=1)]
    assert sorted(id for step in together for id in step) == sorted(rows.ids)


def test_settings_are_checked_and_blip_is_refused(llama, checkpoint):
    assert (Ssp(llama[0], tau_t=0.8, tau_h=0.2).tau_t, Ssp(llama[0], tau_t=0.8, tau_h=0.2).tau_h) == (
        0.2,
        0.8,
    )
    with pytest.raises(HaluError, match="distance is one of"):
        Ssp(llama[0], distance="cosin")
    assert "blip" in Ssp.unsupported_reason(setup_for(checkpoint("blip")))
