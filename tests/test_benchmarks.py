"""These tests run the GPU benchmark's code on tiny models, on whatever device there is."""

import re
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import gpu_collect
from benchmarks.limits import device_rates, most_tokens_per_second
from halu.models.config import ModelConfig
from halu.models.loading import load_model


@pytest.mark.parametrize("name", ["llama", "llava", "qwen2_5_vl"])
def test_collection_is_reported_beside_generate_and_the_devices_limits(checkpoint, capsys, monkeypatch, name):
    monkeypatch.setattr(gpu_collect, "LONGEST", 20)
    model = load_model(ModelConfig(checkpoint(name), dtype="float32"))
    gpu_collect.measure(model, 3, (2, 3), device_rates(model.device, model.dtype, 64))
    printed = capsys.readouterr().out
    assert printed.count("generate, one batch") == printed.count("of the limit") == 2
    profiles = re.findall(r"Of ([\d.]+) s, prompts took ([\d.]+), with ([\d.]+)", printed)
    assert len(profiles) == 2 and all(float(a) >= float(b) >= float(c) for a, b, c in profiles)


def test_the_limits_count_what_the_transformers_model_does(checkpoint):
    model = load_model(ModelConfig(checkpoint("llama"), dtype="float32"))
    by_bandwidth, by_arithmetic = most_tokens_per_second(model, [20], [1], 1, 1)
    with FlopCounterMode(display=False) as counter:
        ids = torch.ones(1, 21, dtype=torch.long, device=model.device)
        cache = model.module(ids, logits_to_keep=1, use_cache=True)[model.cache_argument]
    assert 1 / by_arithmetic == pytest.approx(counter.get_flop_counts()["Global"][torch.ops.aten.mm], rel=0.01)
    read = [*model.layers.parameters(), model.module.lm_head.weight]
    read += [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    assert 1 / by_bandwidth == pytest.approx(sum(tensor.nbytes for tensor in read))


def test_the_gpu_benchmarks_need_nothing_of_the_cluster():
    absent = "sys.modules.update(dict.fromkeys(['ray', 'deepspeed', 'optuna', 'pydantic', 'fastapi']))"
    script = f"import sys; {absent}; import benchmarks.__main__, benchmarks.gpu_collect, benchmarks.ssp_step"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
