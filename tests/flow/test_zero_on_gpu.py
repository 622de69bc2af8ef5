"""DeepSpeed with a bfloat16 model on one GPU. It needs no Ray."""

import numpy as np
import pytest
import torch

from tests.contexts import answered, setup_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def process_group(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "1", "NCCL_SOCKET_IFNAME": "lo"}.items():
            patch.setenv(name, value)
        meeting = f"file://{tmp_path_factory.mktemp('group')}/meeting"
        torch.distributed.init_process_group("nccl", meeting, rank=0, world_size=1)
        yield
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("zero", "offload"), [(2, False), (3, False), (3, True)])
def test_zero_matches_plain_training(checkpoint, process_group, zero, offload):
    from dataclasses import replace

    from halu.cluster.resources import Pool
    from halu.cluster.training_plan import TrainingPlan
    from halu.cluster.zero import load_training_context
    from halu.detectors.ssp import Ssp

    setup = setup_for(checkpoint("llava"))
    setup = replace(setup, model=replace(setup.model, dtype="bfloat16"))
    rows = answered(setup, 24)
    plain, sharded = (Ssp(setup, epochs=2, optimizer="sgd", learning_rate=0.05) for _ in range(2))
    expected_N = plain.fit(rows.take(range(14)), rows.take(range(14, 24)))
    sharded.training = load_training_context(setup, sharded.depth, TrainingPlan(Pool(1, 1, 1), zero, offload, 1.0, 0))
    assert sharded.training.engine.model.dtype == torch.bfloat16
    np.testing.assert_allclose(sharded.fit(rows.take(range(14)), rows.take(range(14, 24))), expected_N, atol=2e-3)
    assert {weight.dtype for weight in sharded.weights.values()} == {np.dtype("float32")}
