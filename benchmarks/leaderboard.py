"""An experiment's detectors on its fixed test rows, as the mean of several seeds, each paired with `fusion`.

    python -m benchmarks.leaderboard EXPERIMENT [KEY=VALUE ...] [--store URI] [--seeds 5]

Every seed is a run of its own: NAME, then NAME-1 and so on.
"""

import argparse
from collections import defaultdict

import numpy as np
import pyarrow.compute as pc

from halu.config.experiment import load_experiment
from halu.evaluation.metrics import Bootstrap, interval
from halu.pipeline.run import run_experiment
from halu.report.formats import render
from halu.report.results import rectangular
from halu.store.store import Store
from halu.store.sweeps import SweepFolder


def mean_of_seeds(store, runs):
    """Every seed meets the same resamples of the test groups, so the intervals are of the mean."""
    statistics, costs = defaultdict(list), defaultdict(list)
    for run in runs:
        for sweep in run.sweeps:
            test = SweepFolder(store.sweeps / sweep.folder).scores().filter(pc.field("split") == "test")
            found = Bootstrap(test["group"].to_pylist()).ranking(test["label"].to_numpy(), test["score"].to_numpy())
            statistics[sweep.train_labels, sweep.when, sweep.detector].append(found)
        for row in run.results:
            costs[row["detector"], row["when"]].append(row["cost_ms"])
    means = {key: {m: np.mean([s[m] for s in seeds], axis=0) for m in seeds[0]} for key, seeds in statistics.items()}
    rows = []
    for (labels, when, detector), mean in means.items():
        row = {"train_labels": labels or "all", "detector": detector, "when": when} | interval("auroc", mean["auroc"])
        row["seed_sd"] = float(np.std([seed["auroc"][0] for seed in statistics[labels, when, detector]]))
        if detector != "fusion" and (fusion := means.get((labels, when, "fusion"))):
            row |= interval("vs_fusion", mean["auroc"] - fusion["auroc"])
        row |= {metric: float(mean[metric][0]) for metric in ("auprc", "tpr_at_10")}
        rows.append(row | {"cost_ms": float(np.median(costs[detector, when]))})
    return sorted(rows, key=lambda row: (str(row["train_labels"]), row["when"] != "before", -row["auroc"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment")
    parser.add_argument("changes", nargs="*")
    parser.add_argument("--store")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_intermixed_args()
    store, name = Store.open(options.store, write=True), load_experiment(options.experiment, options.changes).name
    changes = (
        [*options.changes, f"seed={s}", f"name={name}-{s}" if s else f"name={name}"] for s in range(options.seeds)
    )
    runs = [run_experiment(load_experiment(options.experiment, each), store) for each in changes]
    print(render(rectangular(mean_of_seeds(store, runs)), "markdown").decode())


if __name__ == "__main__":
    main()
