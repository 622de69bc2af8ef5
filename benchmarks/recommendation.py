"""How close the recommended detector comes to the best fixed choice, on small subsamples of an experiment's data.

    python -m benchmarks.recommendation EXPERIMENT [KEY=VALUE ...] [--store URI] [--sizes 64 150 400]

A subsample stands for a data set of that size: it has the training and validation rows that the default split would
give. Every detector tries its fixed grid there, and is then judged on the experiment's other training and validation
rows. No test row is read.
"""

import argparse
from collections import Counter, defaultdict
from contextlib import suppress

import numpy as np
import pyarrow as pa

from halu.cluster.resources import Cluster
from halu.config.experiment import load_experiment
from halu.detectors.base import Collapsed
from halu.evaluation.metrics import auroc
from halu.evaluation.selection import Finalist, recommend, winners
from halu.pipeline.labelled_splits import labelled_splits
from halu.pipeline.plan import plan
from halu.report.formats import render
from halu.store.rows import HeldColumns, Rows
from halu.store.store import Store


def in_memory(collection):
    """Return the training and validation rows, with every column that a detector reads."""
    splits = labelled_splits(collection, None)
    stored = splits.rows("train") + splits.rows("validation")
    names = {
        column
        for detector_plan in collection.detector_plans
        for each in detector_plan.boundary_configs
        for column in each.needs()
    }
    columns = {name: stored[name] for name in {*names, "group", "hallucinated", "chair_i", "mentions", "present"}}
    rows = [{"id": id} | {name: values[at] for name, values in columns.items()} for at, id in enumerate(stored.ids)]
    return Rows(HeldColumns(rows), stored.ids)


def subsample(rows, size, shares, random):
    """Return training, validation and fresh rows. A draw with one class, which a run refuses, is drawn again."""
    kept = round(size * (1 - shares.test - shares.calibration))
    while True:
        parts = np.split(random.permutation(len(rows)), [round(kept * (1 - shares.validation)), kept])
        if all(len(set(rows.take(part).labels)) == 2 for part in parts):
            return [rows.take(part) for part in parts]


def finalist_of(detector_plan, train, validation, fresh):
    """Return the best of the detector's grid on the validation rows, and its AUROC on the fresh ones."""
    trials = []
    for settings in detector_plan.search.grid:
        with suppress(Collapsed):
            detector = detector_plan.kind(detector_plan.setup, **settings)
            scores_N = detector.fit(train, validation)
            trials.append((auroc(validation.labels, scores_N), detector, scores_N))
    merit, detector, scores_N = max(trials, key=lambda trial: trial[0])
    rows, sides = validation, ["validation"] * len(validation)
    if (train_N := detector.held_out_scores(train)) is not None:
        rows, sides, scores_N = rows + train, sides + ["train"] * len(train), np.append(scores_N, train_N)
    scores = pa.table({"id": rows.ids, "split": sides, "group": rows["group"], "label": rows.labels, "score": scores_N})
    finalist = Finalist(detector.name, detector_plan.setup.when, detector.settings, merit, 0, scores, len(trials))
    return finalist, auroc(fresh.labels, detector.score(fresh.blind()))


def summarise(subsamples, among, suits):
    """Return the mean AUROC on fresh rows of each way to choose among the finalists that `suits` accepts."""
    fixed, chosen, highest, passed = defaultdict(list), [], [], Counter()
    for results in subsamples:
        finalists = [finalist for finalist, _ in results if suits(finalist)]
        fresh = {id(finalist): figure for finalist, figure in results}
        for finalist in finalists:
            fixed[f"{finalist.detector} ({finalist.when})"].append(fresh[id(finalist)])
        best = recommend(finalists) if among != "before" else winners(finalists)["before"]
        chosen.append(fresh[id(best.finalist)])
        highest.append(fresh[id(max(finalists, key=lambda finalist: finalist.validation_auroc))])
        passed[best.beats_chance] += 1
    name = max(fixed, key=lambda name: np.mean(fixed[name]))
    return {
        "among": among,
        "best fixed choice": name,
        "its AUROC": np.mean(fixed[name]),
        "recommended": np.mean(chosen),
        "best on validation": np.mean(highest),
        "beat chance": f"{passed[True]} of {len(subsamples)}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiment")
    parser.add_argument("changes", nargs="*")
    parser.add_argument("--store")
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 150, 400])
    parser.add_argument("--subsamples", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    experiment = load_experiment(options.experiment, options.changes)
    [collection] = plan(experiment, Cluster(experiment.resources, Store.open(options.store, write=True)))
    collection.ingest()
    collection.collect()
    rows = in_memory(collection)
    choices = {
        "all": lambda finalist: True,
        "before": lambda finalist: finalist.when == "before",
        "all but fusion": lambda finalist: finalist.detector != "fusion",
    }
    for size in options.sizes:
        random = np.random.default_rng([options.seed, size])
        draws = (subsample(rows, size, experiment.split, random) for _ in range(options.subsamples))
        subsamples = [
            [finalist_of(detector_plan, *draw) for detector_plan in collection.detector_plans] for draw in draws
        ]
        table = [{"rows": size} | summarise(subsamples, *choice) for choice in choices.items()]
        print(render(table, "markdown").decode(), flush=True)


if __name__ == "__main__":
    main()
