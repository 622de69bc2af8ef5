"""An SSP sweep of 16 trials with SmolLM2-135M, beside a literal run for each, scaled from a few steps."""

import math
import statistics
import tempfile

import torch

from benchmarks.literal_ssp import literal_losses
from benchmarks.prepared import fresh_sweep
from benchmarks.timing import timed
from halu.cluster.train import plan_training
from halu.cluster.tune import run_trials
from halu.training.context import TrainingContext

TRIALS, LABELS, EPOCHS, TIMED_STEPS = 16, 32, 4, 3


def literal_seconds(sweep):
    """Of one trial at half depth: every step, and every look at the validation rows."""
    detector, rows = sweep.make(sweep.search.grid[0]), sweep.splits.rows("train")
    training = TrainingContext.load(sweep.setup.model, sweep.setup.prompting, sweep.setup.model_info.n_layers)
    learner, size = detector.build(training), detector.batch_size
    batches = [rows.take(range(at * size, (at + 1) * size)) for at in range(TIMED_STEPS)]

    def losses(batch):
        return literal_losses(detector, learner, training.engine, batch)

    step = statistics.mean(timed(lambda batch=batch: losses(batch).sum().backward())[0] for batch in batches)
    with torch.no_grad():
        look = statistics.mean(timed(losses, batch)[0] for batch in batches)
    looks = math.ceil(detector.epochs / detector.check_every)
    return (detector.epochs * len(rows) * step + looks * len(sweep.splits.split.validation) * look) / size


def main(options):
    labels = options.rows or LABELS
    settings = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": {"path": options.passages, "limit": 3 * labels},
        "split": {"test": 0.1, "validation": 0.5, "train_labels": labels, "validation_labels": labels},
        "detectors": "ssp",
        # Two points are always tried.
        "sweep.ssp": {"trials": TRIALS - 2, "settings": {"epochs": EPOCHS}},
    }
    with tempfile.TemporaryDirectory() as folder:
        cluster, sweep = fresh_sweep("triviaqa", list(settings.items()), options.store, folder)
        ours, _ = timed(run_trials, cluster, sweep, plan_training(cluster, sweep, sweep.depth))
        trials = sweep.folder.trials()
        stopped, seconds = sum(t["state"] == "pruned" for t in trials), [t["seconds"] for t in trials]
    literal = TRIALS * literal_seconds(sweep)
    print(f"{len(sweep.splits.split.train)} labels, {EPOCHS} epochs: {ours:.0f} s, {stopped} trials stopped early")
    print(f"the trials took {sum(seconds):.0f} s between them: {', '.join(f'{each:.0f}' for each in seconds)}")
    print(f"literal runs: {literal:.0f} s, {literal / ours:.1f} times")
