"""The whole flow, in order: collect, sweep, test once, report."""

from dataclasses import asdict, replace
from typing import Any

import halu
from halu.cluster.resources import Cluster
from halu.cluster.tune import run_sweeps
from halu.config.experiment import Experiment
from halu.evaluation.leaderboard import grid_rows, leaderboard
from halu.evaluation.selection import Finalist
from halu.evaluation.splits import check_sizes, split
from halu.features.columns import passes_for
from halu.pipeline.collection import Collection, model_name, plan, some_errors
from halu.pipeline.sweep import LabelledSplits, Sweep
from halu.pipeline.transfer import score_elsewhere
from halu.progress import say
from halu.store.records import fingerprint
from halu.store.rows import Rows
from halu.store.runs import Run, write_run
from halu.store.store import Store


def run_experiment(experiment: Experiment, store: Store, collect_only: bool = False) -> Run:
    cluster = Cluster(experiment.resources, store)
    collections = plan(experiment, cluster, will_run=True)
    run: Run = {
        "name": experiment.name,
        "state": "collecting",
        "version": halu.__version__,
        "experiment": experiment.model_dump(mode="json"),
        "collections": [_describe(collection) for collection in collections],
        "sweeps": [],
        "results": [],
        "grid": [],
    }
    write_run(store, run)
    for collection in collections:
        collection.ingest()
    for collection in () if collect_only else collections:
        collection.check_resources()
        groups = {example.id: example.group for example in collection.data.examples}
        check_sizes(groups, experiment.split, experiment.seed, collection.title)
    for collection, record in zip(collections, run["collections"], strict=True):
        collection.collect()
        record["summary"] = collection.summary()
        _say_summary(collection, record["summary"])
    run["state"] = "collected" if collect_only else "sweeping"
    write_run(store, run)
    if collect_only:
        return run

    for collection in collections:
        collection.check_both_classes(collection.labelled(), collection.title)
    for budget in experiment.split.budgets:
        swept = [_sweep(run, cluster, collection, budget) for collection in collections]
        for source, sweeps in zip(collections, swept, strict=True) if experiment.transfer else ():
            for target, [other, *_] in zip(collections, swept, strict=True):
                if target is not source and target.spec.model == source.spec.model:
                    tables = score_elsewhere(cluster, sweeps, other.splits)
                    place = _place(source, sweeps[0].splits, budget) | {"data": target.data.name}
                    run["results"] += _leaderboard(place, target, sweeps, other.splits, tables)
    run["state"] = "complete"
    write_run(store, run)
    from halu.report.page import render_page

    (page := store.runs / experiment.name / "report.html").write(render_page(store, run).encode())
    say(f"The report is {page}")
    return run


def _sweep(run: Run, cluster: Cluster, collection: Collection, budget: int | None) -> list[Sweep]:
    splits = labelled_splits(collection, budget)
    if collection.passes:
        # They come after the split's checks, which are cheap, and may find more bad examples.
        collection.ask_more()
        splits = labelled_splits(collection, budget)
    sweeps = [Sweep.of(cluster.store, e.kind, e.setup, e.search, splits) for e in collection.detector_plans]
    place, earlier = _place(collection, splits, budget), run["results"]
    run["sweeps"] += [place | _name(sweep) | {"folder": sweep.folder.location.name} for sweep in sweeps]
    write_run(cluster.store, run)
    for _ in run_sweeps(cluster, sweeps):
        done = [sweep for sweep in sweeps if sweep.folder.finalist()]
        run["results"] = earlier + _leaderboard(place, collection, done, splits)
        write_run(cluster.store, run)
    test = Rows(splits.columns, splits.split.test)
    for sweep in (sweep for sweep in sweeps if sweep.kind.has_grid_table):
        train = splits.rows("train") if sweep.setup.has_chair else None
        run["grid"] += [place | _name(sweep) | row for row in grid_rows(sweep.folder, test, train)]
    return sweeps


def labelled_splits(collection: Collection, budget: int | None) -> LabelledSplits:
    experiment, labelled = collection.experiment, collection.labelled()
    groups = {example.id: example.group for example in collection.data.examples if example.id in labelled}
    sides = split(groups, experiment.split, experiment.seed, budget)
    for side in ("train", "validation"):
        labels = {id: labelled[id] for id in getattr(sides, side)}
        collection.check_both_classes(labels, f"the {side} rows of {collection.title}", ", or change split.*")
    if not sides.test:
        collection.check_both_classes({}, f"the test rows of {collection.title}", ", or raise split.test")
    basis = fingerprint(
        [
            collection.labels.name,
            collection.labels.digest,
            collection.spec.generations.digest,
            asdict(sides),
        ]
    )
    return LabelledSplits(collection.columns, sides, basis, collection.data.labeller.source)


def _leaderboard(
    place: dict[str, Any],
    tested: Collection,
    sweeps: list[Sweep],
    splits: LabelledSplits,
    tables: list[Any] | None = None,
) -> list[Any]:
    finalists = []
    for sweep in sweeps:
        finalist = Finalist.load(sweep.kind.name, sweep.setup.when, sweep.folder)
        assert finalist is not None
        passes = passes_for((sweep.folder.finalist() or {})["needs"])
        extra = sum(tested.passes[name].seconds_per_row for name in passes)
        finalists.append(replace(finalist, seconds_per_row=finalist.seconds_per_row + extra))
    rows = leaderboard(finalists, Rows(splits.columns, splits.split.test), tables) if finalists else []
    return [place | row for row in rows]


def _place(collection: Collection, splits: LabelledSplits, budget: int | None) -> dict[str, Any]:
    names = {"model": model_name(collection.spec.model), "data": collection.data.name}
    counts = {"n_train": len(splits.split.train), "n_validation": len(splits.split.validation)}
    return names | {"trained_on": collection.data.name, "train_labels": budget, "labels": splits.labels} | counts


def _name(sweep: Sweep) -> dict[str, str]:
    return {"detector": sweep.kind.name, "when": sweep.setup.when}


def _describe(collection: Collection) -> dict[str, Any]:
    spec = collection.spec
    return {
        "model": model_name(spec.model),
        "data": collection.data.name,
        "labels": collection.data.labeller.source,
        "model_config": asdict(spec.model),
        "prompting": asdict(spec.prompting),
        "n_layers": spec.model_info.n_layers,
        "artifacts": {role: artifact.name for role, artifact in collection.artifacts.items()},
    }


def _say_summary(collection: Collection, summary: dict[str, Any]) -> None:
    apart = ", ".join(f"{summary[kind]} {kind}" for kind in ("bad", "empty", "refusal", "unlabelled") if summary[kind])
    say(
        f"{collection.title}: {summary['hallucinated']} of {summary['labelled']} outputs are hallucinated "
        f"({collection.data.labeller.source}); {summary['truncated']} were cut off"
        + (f"; left out: {apart}" if apart else "")
    )
    if summary["bad"]:
        say(some_errors(collection.errors()))
