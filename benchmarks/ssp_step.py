"""This benchmark times one SSP training step, fast and literal, on random weights. `--shapes llava-13b` needs a GPU."""

import itertools
import statistics

import torch

from benchmarks import shapes
from benchmarks.literal_ssp import literal_losses
from benchmarks.timing import timed
from halu.detectors.base import DetectorContext
from halu.detectors.ssp import Ssp
from halu.inference.engine import Engine
from halu.models.config import ModelConfig, Prompting
from halu.models.info import ModelInfo
from halu.store.rows import HeldColumns, Rows
from halu.tasks import QA, VQA
from halu.training.context import TrainingContext
from tests import tiny

BATCH = 4


def examples(model, count, prefix_tokens, answer_tokens):
    """Return made-up labelled rows, whose prompts and answers have about these numbers of tokens."""
    sees = model.family.sees_images
    rows = [
        {
            "id": str(i),
            "image": shapes.photo(i) if sees else None,
            "question": tiny.sentence(i, 12 if sees else prefix_tokens - answer_tokens - 5),
            "context": None,
            "token_ids": model.tokenize(tiny.sentence(-i - 1 + 10**6, answer_tokens))[:answer_tokens],
            "noise": tiny.sentence(i + 1000, 12),
            "hallucinated": bool(i % 2),
        }
        for i in range(count)
    ]
    return Rows(HeldColumns(rows), [row["id"] for row in rows])


def steps(model, rows, literal, cache_gb=8.0):
    """Fill the caches, and return an endless iterator of each training step's seconds and peak memory."""
    prompting = Prompting(VQA if model.family.sees_images else QA, "{question}", 96)
    model_info = ModelInfo("random", model.n_layers, model.text_config.hidden_size, 0)
    detector = Ssp(DetectorContext(ModelConfig("random"), prompting, model_info, ()))
    training = TrainingContext.on(Engine(model, prompting), cache_gb)
    learner = detector.build(training).to(model.device)
    optimizer = detector.optimizer_for(learner)

    def step(batch):
        labels_B = torch.tensor(batch.labels, device=model.device)
        if literal:
            losses_B = literal_losses(detector, learner, training.engine, batch)
        else:
            losses_B = detector.losses(training, learner, batch, labels_B, len(batch))
        optimizer.zero_grad()
        losses_B.mean().backward()
        optimizer.step()

    batches = [rows.take(range(at, at + BATCH)) for at in range(0, len(rows), BATCH)]
    for batch in batches[: 1 if literal else None]:
        step(batch)
    return (timed(step, batch) for batch in itertools.cycle(batches))


def summary(timings):
    """Return the median seconds and the highest peak memory of these steps."""
    seconds, peaks = zip(*timings, strict=True)
    return statistics.median(seconds), max(peaks)


def main(options):
    """Print the time of a literal step and of a fast one."""
    name = "llava-13b" if "llava-13b" in (options.shapes or ()) else "smollm2-135m"
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = shapes.build(name)
    print(f"{name}, layer {model.n_layers // 2} of {model.n_layers}, batch {BATCH}")
    if name == "smollm2-135m":
        for tokens, turn_count in ((70, 9), (400, 3)):
            rows = examples(model, 2 * BATCH, tokens, 12)
            # In turns, so that drift in the machine falls on both alike.
            slow, quick = steps(model, rows, True), steps(model, rows, False)
            turns = [(next(slow), summary(itertools.islice(quick, 5))) for _ in range(turn_count)]
            literal, fast = (summary(timings)[0] for timings in zip(*turns, strict=True))
            print(f"{tokens}-token prefix: literal {literal:.3f} s, fast {fast:.3f} s, {literal / fast:.1f} times")
        return
    rows = examples(model, 100, None, 96)
    literal, peak = summary(itertools.islice(steps(model, rows, True), 5))
    print(f"literal, all 40 layers loaded: {literal:.3f} s a step, peak {peak:.1f} GB")
    del model
    torch.cuda.empty_cache()
    model = shapes.build(name, n_layers=40, depth=20)
    for cache_gb in (32, 8):
        fast, peak = summary(itertools.islice(steps(model, rows, False, cache_gb), len(rows) // BATCH))
        print(f"fast, {cache_gb} GiB of prefixes on GPU: {fast:.3f} s, {literal / fast:.1f} times, peak {peak:.1f} GB")
