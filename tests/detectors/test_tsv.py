import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.special import softmax

from halu.config.spaces import SweepConfig, boundary_configs, search_for
from halu.detectors.tsv import Steering, Tsv, sinkhorn
from halu.errors import HaluError
from halu.evaluation.metrics import auroc
from halu.store.rows import HeldColumns, Rows
from halu.training.context import DistributedStrategy, TrainingContext
from halu.training.prefix_cache import requests_of
from tests import tiny
from tests.contexts import answered, setup_for

torch.backends.cudnn.allow_tf32 = False


def literal_unit(detector, learner, engine, request):
    """One stock forward pass over prompt and output, with a hook that adds the vector."""
    model, prompt = engine.model, engine.encode(request)
    output = torch.tensor([request.token_ids])
    tails = {"input_ids": output, "mm_token_type_ids": 0 * output, "token_type_ids": 0 * output + 1}
    inputs = {k: torch.cat([v, tails[k]], 1) if k in tails else v for k, v in prompt.inputs.items()}
    steered_L1 = torch.arange(inputs["input_ids"].shape[1])[:, None] >= len(prompt.ids) * prompt.has_image
    shift_LD = steered_L1.to(model.device) * detector.strength * learner.vector_D
    with model.layers[detector.layer - 1].register_forward_hook(lambda _, __, states: states + shift_LD):
        inputs = {k: v.to(model.device) for k, v in inputs.items()}
        last_D = model.module(**inputs, output_hidden_states=True).hidden_states[-1][0, -1]
    return last_D / last_D.norm()


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "smolvlm", "qwen2_5_vl"])
def test_a_step_equals_the_literal_one_and_skips_the_lower_layers(checkpoint, name):
    setup = setup_for(checkpoint(name))
    rows, detector, training = (
        answered(setup, 3),
        Tsv(setup, layer=2),
        TrainingContext.load(setup.model, setup.prompting, tiny.LAYERS),
    )
    model = training.engine.model
    learner = detector.build(training)
    torch.manual_seed(0)
    learner.vector_D.data.normal_(std=0.1)
    learner.prototypes_2D.copy_(torch.nn.functional.normalize(torch.randn(2, 32)))
    learner.to(model.device)
    units_BD = torch.stack([literal_unit(detector, learner, training.engine, r) for r in requests_of(rows)])
    labels_B = torch.tensor(rows.labels, device=model.device)
    logits_B2 = 10 * units_BD @ learner.prototypes_2D.clone().T
    literal_B = torch.nn.functional.cross_entropy(logits_B2, labels_B, reduction="none")
    means_2D = torch.stack([units_BD[labels_B == label].mean(0) for label in (0, 1)]).detach()
    followed_2D = torch.nn.functional.normalize(0.99 * learner.prototypes_2D + 0.01 * means_2D)

    detector.risks(training, learner, rows)
    ran = []
    for at, layer in enumerate(model.layers, 1):
        layer.register_forward_hook(lambda *_, at=at: ran.append(at))
    fast_B = detector.losses(training, learner, rows, labels_B, len(rows))
    assert ran == [3, 4]
    torch.testing.assert_close(fast_B, literal_B, atol=1e-4, rtol=1e-3)
    fast_D, literal_D = (torch.autograd.grad(x.sum(), learner.vector_D)[0] for x in (fast_B, literal_B))
    assert (fast_D - literal_D).norm() < 2e-3 * literal_D.norm()
    torch.testing.assert_close(learner.prototypes_2D, followed_2D)


def test_sinkhorn_is_where_the_iteration_ends():
    logits_N2 = np.random.default_rng(0).normal(size=(40, 2)) / 5
    plan_N2 = softmax(logits_N2, axis=1) ** (1 / 0.05)
    for _ in range(2000):
        plan_N2 *= 40 * np.array([0.7, 0.3]) / plan_N2.sum(0)
        plan_N2 /= plan_N2.sum(1, keepdims=True)
    np.testing.assert_allclose(sinkhorn(np.diff(logits_N2)[:, 0], 0.3, 0.05), plan_N2[:, 1], atol=1e-6)


def test_the_prototype_of_an_absent_class_stays():
    learner = Steering(2, 0)
    learner.update_prototypes(torch.eye(2), torch.tensor([0, 1]), decay=0)
    learner.update_prototypes(torch.tensor([[-1.0, 0.0]]), torch.tensor([0]), decay=0)
    assert learner.prototypes_2D.tolist() == [[-1, 0], [0, 1]]


@pytest.fixture(scope="module")
def splits(checkpoint):
    """An output is hallucinated when it ends in "dog", and not when it ends in "cat"."""
    setup = setup_for(checkpoint("llama"))
    rows = answered(setup, 32)
    for row in rows.source.by_id.values():
        row["token_ids"] += 6 * [tiny.VOCABULARY.index("▁dog" if row["hallucinated"] else "▁cat")]
    return (
        setup,
        rows.take(range(20)),
        rows.take(range(20, 32)),
        TrainingContext.load(setup.model, setup.prompting, tiny.LAYERS),
    )


def small(setup, training):
    detector = Tsv(setup, epochs=4, check_every=1, exemplars=9, joining=6, batch_size=4)
    detector.training = training
    return detector


def final_state(detector, *arguments):
    *_, progress = detector.train(*arguments)
    return detector.checkpoint(progress)["learner"], progress


def test_it_learns_and_labels_its_pool_without_the_pools_labels(splits):
    setup, train, validation, training = splits
    detector = small(setup, training)
    state, progress = final_state(detector, train, validation)
    assert progress.steps == 2 * 3 + 2 * 4
    assert progress.history[1]["loss"] < progress.history[0]["loss"]
    assert state["guesses_J"].round().tolist() == train.labels[9:][state["joined_J"].cpu()].tolist()
    assert state["guesses_J"].round().sum() == 2
    scores_N = detector.adopt(progress)
    assert auroc(validation.labels, scores_N) > 0.8
    np.testing.assert_allclose(detector.score(validation.blind()), scores_N, atol=1e-4)

    wrong = [
        row | {"hallucinated": row["hallucinated"] ^ (at >= 9)} for at, row in enumerate(train.source.by_id.values())
    ]
    other, _ = final_state(small(setup, training), Rows(HeldColumns(wrong), train.ids), validation)
    torch.testing.assert_close(other, state)


def test_a_run_resumed_after_the_pool_joined_ends_the_same(splits):
    setup, train, validation, training = splits
    detector = small(setup, training)
    saved = [copy.deepcopy(detector.checkpoint(progress)) for progress in detector.train(train, validation)]
    resumed, _ = final_state(small(setup, training), train, validation, saved[2])
    torch.testing.assert_close(resumed, saved[3]["learner"])


class Threads(DistributedStrategy):
    def __init__(self, rank, board, barrier):
        self.rank, self.size, self.board, self.barrier = rank, len(board), board, barrier

    def gather(self, value):
        self.board[self.rank] = value
        self.barrier.wait()
        values = list(self.board)
        self.barrier.wait()
        return values

    def step(self, loss):
        [vector_D] = self.optimizer.param_groups[0]["params"]
        vector_D.grad = sum(self.gather(torch.autograd.grad(loss, vector_D)[0])) / self.size
        self.optimizer.step()


def test_two_workers_agree_with_each_other_and_with_one(splits):
    setup, train, validation, training = splits
    alone, _ = final_state(small(setup, training), train, validation)
    board, barrier = [None, None], threading.Barrier(2, timeout=60)
    contexts = [
        TrainingContext.on(
            TrainingContext.load(setup.model, setup.prompting, tiny.LAYERS).engine,
            strategy=Threads(rank, board, barrier),
        )
        for rank in (0, 1)
    ]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda own: final_state(small(setup, own), train, validation)[0], contexts)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, alone, atol=1e-4, rtol=1e-3)


def test_the_space_stops_below_the_last_layer_and_reaches_every_label(splits):
    setup = splits[0]
    search = search_for(Tsv, setup, SweepConfig(space={"layer": "collected"}), on_gpu=True)
    detectors = boundary_configs(Tsv, setup, search)
    assert {detector.layer for detector in detectors} == {1, 2, 3}
    assert {detector.exemplars for detector in detectors} == {32, 128, None}
    with pytest.raises(HaluError, match="steers 1 to 3"):
        Tsv(setup, layer=4)
