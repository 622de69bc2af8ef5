"""Collection beside one batched `generate` with `output_hidden_states`.

Weights are random, so each output's length is forced. Both sides decode the photos, run the processor and
bring the same taps to the host. The baseline takes the best of several batch sizes that fit.
"""

import gc

import numpy as np
import torch
import transformers

from benchmarks import shapes
from benchmarks.timing import timed
from halu.datasets.images import decode_image
from halu.models.config import Prompting
from halu.models.engine import Engine, Request
from tests import tiny

SHORTEST, LONGEST = 16, 256
CASES = {"llava-13b": (256, (40, 80)), "qwen2.5-vl-7b": (256, (128, 256)), "llama-8b": (1024, (256, 512, 1024))}


class Lengths(transformers.StoppingCriteria):
    def __init__(self, ends_B):
        self.ends_B = ends_B

    def __call__(self, input_ids, scores, **_):
        return input_ids.shape[1] >= self.ends_B


def baseline(model, requests, layers):
    model.tokenizer.padding_side = "left"
    if model.family.sees_images:
        texts = [model.family.wrap(model.processor, r.question, True) for r in requests]
        inputs = model.processor(
            text=texts, images=[decode_image(r.image) for r in requests], padding=True, return_tensors="pt"
        )
        inputs = inputs.to(model.device, model.dtype)
    else:
        inputs = model.tokenizer([r.question for r in requests], padding=True, return_tensors="pt").to(model.device)
    limits_B = torch.tensor([r.limit for r in requests], device=model.device)
    stop = Lengths(limits_B + inputs["input_ids"].shape[1])
    settings = {
        "do_sample": False,
        "max_new_tokens": LONGEST,
        "eos_token_id": None,
        "stopping_criteria": [stop],
    }
    steps = model.module.generate(
        **inputs, **settings, output_hidden_states=True, return_dict_in_generate=True
    ).hidden_states
    for layer in layers:
        output_BTD = torch.cat([step[layer] for step in steps[1:]], dim=1)
        real_BT1 = (torch.arange(output_BTD.shape[1], device=model.device) < limits_B[:, None] - 1)[..., None]
        taps = [
            steps[0][layer][:, -1],
            steps[0][layer].mean(1),
            (output_BTD * real_BT1).sum(1) / real_BT1.sum(1),
        ]
        torch.stack(taps).cpu()


def measure(name, count, batch_sizes):
    model = shapes.build(name)
    model.__dict__["stop_ids"] = frozenset()
    sees, random = model.family.sees_images, np.random.default_rng(0)
    limits = np.clip(random.lognormal(np.log(90), 0.5, count), SHORTEST, LONGEST).astype(int).tolist()
    requests = [
        Request(
            str(i),
            shapes.photo(i) if sees else None,
            tiny.sentence(i, 8 if sees else random.integers(15, 60)),
            limit=limit,
        )
        for i, limit in enumerate(limits)
    ]
    layers = sorted({max(1, model.n_layers * quarter // 4) for quarter in range(5)})
    rates = {}
    baseline(model, [Request("", requests[0].image, "a dog", limit=4)] * 2, layers)
    for size in batch_sizes:
        try:
            seconds, peak = timed(lambda size=size: baseline(model, requests[:size], layers))
            rates[size] = sum(limits[:size]) / seconds
            print(f"  generate, one batch of {size}: {rates[size]:.0f} tokens/s, peak {peak:.0f} GB", flush=True)
        except torch.OutOfMemoryError:
            print(f"  generate, one batch of {size}: out of memory", flush=True)
        gc.collect()
        torch.cuda.empty_cache()

    engine = Engine(model, Prompting("vqa" if sees else "qa", "{question}", LONGEST))
    groups = ["logits", *["vision"] * sees, *(f"states_{layer}" for layer in layers)]
    prompt_tokens = len(engine.encode(requests[0]).ids)
    parameters = sum(weight.numel() for weight in model.layers.parameters())
    for shard in ("first shard", "later shard"):
        rows = []
        seconds, peak = timed(lambda rows=rows: rows.extend(engine.generate(requests, groups)))
        assert [len(row["token_ids"]) for row in rows] == limits
        rate, tflops = (
            sum(limits) / seconds,
            2 * parameters * (sum(limits) + count * prompt_tokens) / seconds / 1e12,
        )
        print(
            f"  halu, {shard} of {count}, {engine.slots.size} slots: {rate:.0f} tokens/s, peak {peak:.0f} GB, "
            f"{tflops:.0f} decoder TFLOP/s, {rate / max(rates.values()):.2f} times",
            flush=True,
        )


def main(options):
    # With cuDNN's attention, which plans anew for each length, `generate` is several times slower.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for name in options.shapes or CASES:
        print(f"{name}, transformers {transformers.__version__}", flush=True)
        measure(name, *CASES[name])
        gc.collect()
        torch.cuda.empty_cache()
