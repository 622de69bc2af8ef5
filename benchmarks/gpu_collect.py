"""This benchmark compares halu's collection with one batched `generate` call that returns hidden states.

Weights are random, so each output's length is forced. Both sides decode the photos, run the processor and bring the
same taps to the host. The baseline takes the best of several batch sizes that fit.
"""

import gc
from collections import Counter
from contextlib import ExitStack

import numpy as np
import torch
import transformers

from benchmarks import shapes
from benchmarks.limits import device_rates, most_tokens_per_second
from benchmarks.timing import now, timed
from halu.datasets.images import decode_image
from halu.inference.engine import Engine
from halu.inference.interfaces import Request
from halu.models.config import Prompting
from halu.tasks import QA, VQA
from tests import tiny

SHORTEST, LONGEST = 16, 256
# Each architecture has a number of requests, and the batch sizes that the baseline tries.
CASES = {"llava-13b": (256, (40, 80)), "qwen2.5-vl-7b": (256, (128, 256)), "llama-8b": (1024, (256, 512, 1024))}


class StopAtLengths(transformers.StoppingCriteria):
    """This stopping criterion ends each row of `generate` at its own total length."""

    def __init__(self, ends_B):
        self.ends_B = ends_B

    def __call__(self, input_ids, scores, **_):
        return input_ids.shape[1] >= self.ends_B


def baseline(model, requests, layers):
    """Generate for the requests as one batch with transformers alone, and bring their taps to the host."""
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
    stop = StopAtLengths(limits_B + inputs["input_ids"].shape[1])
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


class ProfiledEngine(Engine):
    """This engine counts the seconds spent on prompts, including image processing, and in the vision encoder."""

    def __init__(self, model, prompting):
        super().__init__(model, prompting)
        self.seconds = Counter()

    def prefill(self, *arguments):
        prefixes = super().prefill(*arguments)
        with ExitStack() as hooks:
            if self.model.family.sees_images:
                encoder = self.model.family.vision_encoder(self.model.module)
                hooks.enter_context(encoder.register_forward_pre_hook(lambda *_: self.add_time("vision", -1)))
                hooks.enter_context(encoder.register_forward_hook(lambda *_: self.add_time("vision", 1)))
            while True:
                self.add_time("prompts", -1)
                prefix = next(prefixes, None)
                self.add_time("prompts", 1)
                if prefix is None:
                    return
                yield prefix

    def add_time(self, part, sign):
        """Start timing a part of the work with `sign` -1, or stop with `sign` 1."""
        self.seconds[part] += sign * now()


def requests_for(model, count):
    """Return `count` random requests, whose output lengths follow a log-normal distribution."""
    sees, random = model.family.sees_images, np.random.default_rng(0)
    limits = np.clip(random.lognormal(np.log(90), 0.5, count), SHORTEST, LONGEST).astype(int).tolist()
    return [
        Request(
            str(i),
            shapes.photo(i) if sees else None,
            tiny.sentence(i, 8 if sees else random.integers(15, 60)),
            limit=limit,
        )
        for i, limit in enumerate(limits)
    ]


def best_baseline(model, requests, layers, batch_sizes):
    """Print the baseline's tokens a second at each batch size, and return the best."""
    rates = []
    baseline(model, [Request("", requests[0].image, "a dog", limit=4)] * 2, layers)
    for size in batch_sizes:
        try:
            seconds, peak = timed(baseline, model, requests[:size], layers)
            rates.append(sum(request.limit for request in requests[:size]) / seconds)
            print(f"  generate, one batch of {size}: {rates[-1]:.0f} tokens/s, peak {peak:.0f} GB", flush=True)
        except torch.OutOfMemoryError:
            print(f"  generate, one batch of {size}: out of memory", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    return max(rates)


def measure(model, count, batch_sizes, rates):
    """Print halu's speed on `count` requests, beside the baseline's and the limits that the device's `rates` set."""
    model.__dict__["stop_ids"] = frozenset()
    sees, requests = model.family.sees_images, requests_for(model, count)
    limits = [request.limit for request in requests]
    layers = sorted({max(1, model.n_layers * quarter // 4) for quarter in range(5)})
    baseline_rate = best_baseline(model, requests, layers, batch_sizes)
    engine = ProfiledEngine(model, Prompting(VQA if sees else QA, "{question}", LONGEST))
    groups = ["logits", *["vision"] * sees, *(f"states_{layer}" for layer in layers)]
    prompts = [len(engine.encode(request).ids) for request in requests]
    bounds = most_tokens_per_second(model, prompts, limits, *rates)
    print(f"  the device allows {bounds[0]:.0f} tokens/s by its bandwidth, and {bounds[1]:.0f} by its arithmetic")
    for shard in ("first shard", "later shard"):
        rows, engine.seconds = [], Counter()
        seconds, peak = timed(lambda rows=rows: rows.extend(engine.generate(requests, groups)))
        assert [len(row["token_ids"]) for row in rows] == limits
        rate = sum(limits) / seconds
        print(
            f"  halu, {shard} of {count}, {engine.slots.size} slots: {rate:.0f} tokens/s, "
            f"{rate / baseline_rate:.2f} times, "
            f"{rate / min(bounds):.0%} of the limit, peak {peak:.0f} GB. Of {seconds:.1f} s, prompts took "
            f"{engine.seconds['prompts']:.1f}, with {engine.seconds['vision']:.1f} in the vision encoder",
            flush=True,
        )


def main(options):
    """Measure each chosen architecture on the GPU."""
    # With cuDNN's attention, which plans anew for each length, `generate` is several times slower.
    torch.backends.cuda.enable_cudnn_sdp(False)
    rates = device_rates("cuda", torch.bfloat16, 8192)
    print(f"transformers {transformers.__version__}; {rates[0] / 1e12:.2f} TB/s, {rates[1] / 1e12:.0f} TFLOP/s")
    for name in options.shapes or CASES:
        print(name, flush=True)
        count, batch_sizes = CASES[name]
        measure(shapes.build(name), options.rows or count, batch_sizes, rates)
        gc.collect()
        torch.cuda.empty_cache()
