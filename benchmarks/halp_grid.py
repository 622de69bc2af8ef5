"""The trials of HALP's grid, beside one plain Tune trial per probe, each loading its data. Ray is up for both."""

import tempfile

from benchmarks.prepared import fresh_sweep
from benchmarks.timing import timed
from halu.cluster.tune import run_trials

SCALED_FROM = 8


def main(options):
    changes = [f"data.path={options.photos}", ("data.limit", options.rows), "detectors=halp", "trials=0"]
    with tempfile.TemporaryDirectory() as folder:
        cluster, sweep = fresh_sweep("coco", changes, options.store, folder)
        grid = sweep.search.grid
        ours, _ = timed(run_trials, cluster, sweep, None)
        fitting = sum(trial["seconds"] for trial in sweep.folder.trials())
        from ray import tune

        some = grid[:: len(grid) // SCALED_FROM][:SCALED_FROM]
        tuner = tune.Tuner(
            lambda config: sweep.run_trial(config["settings"]),
            param_space={"settings": tune.grid_search(some)},
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        )
        plain = timed(tuner.fit)[0] * len(grid) / len(some)
    print(f"{len(grid)} probes on {len(sweep.splits.split.train)} rows: {ours:.0f} s, with {fitting:.0f} s in trials")
    print(f"one Tune trial each, scaled from {len(some)}: {plain:.0f} s, {plain / ours:.1f} times")
