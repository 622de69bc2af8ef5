"""A whole run, in order: collect, sweep, test once, report."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa

import halu
from halu.cluster.resources import Cluster
from halu.config.experiment import Experiment
from halu.detectors.registry import passes_filling
from halu.evaluation.leaderboard import Result, grid_rows, leaderboard
from halu.evaluation.seed_means import mean_of_seeds
from halu.evaluation.selection import Finalist
from halu.evaluation.trial_states import capped_at, trials_or_only_fit
from halu.pipeline.collection import Collection
from halu.pipeline.labelled_splits import LabelledSplits, check_both_classes, check_split_sizes, labelled_splits
from halu.pipeline.plan import plan
from halu.pipeline.run_log import RunLog
from halu.pipeline.summary import say_summary, summarise
from halu.pipeline.sweep import Sweep, run_sweeps
from halu.pipeline.transfer import score_elsewhere
from halu.progress import say
from halu.store.rows import Rows
from halu.store.run_record import RunRecord, SweepRecord
from halu.store.runs import begin_run, write_run
from halu.store.store import Store


def run_experiment(
    experiment: Experiment, store: Store, collect_only: bool = False, verbose: bool = False
) -> RunRecord:
    """Take an experiment through every stage, computing only what the store lacks, and return the run's record.

    Args:
        collect_only: Stop when the outputs are labelled.
        verbose: Also print Ray's and the workers' logs, which otherwise go only to the run's log in the store.
    """
    with RunLog(verbose) as log:
        cluster = Cluster(experiment.resources, store)
        collections = plan(experiment, cluster, will_run=True)
        records = tuple(collection.record for collection in collections)
        run = RunRecord(experiment.name, "collecting", halu.__version__, _without_secrets(experiment), records)
        begin_run(store, run)
        log.keep_in(store.runs / experiment.name)
        run = _saved(store, _collect(run, collections, collect_only))
        if collect_only:
            return run
        for collection in collections:
            check_both_classes(collection, collection.labels(), collection.title)
        run = _saved(store, replace(_sweep_all(run, experiment, collections), state="complete"))
        from halu.report.page import render_page

        (page := store.runs / experiment.name / "report.html").write(render_page(store, run).encode())
        say(f"The report is {page}")
        return run


def _without_secrets(experiment: Experiment) -> dict[str, Any]:
    """Return the experiment as JSON for the run's record. The query of a judge's URL may hold a key, and is dropped."""
    settings = experiment.model_dump(mode="json", exclude=None if experiment.seeds else {"seeds"})
    settings["seed"] = experiment.all_seeds[0]
    if url := experiment.labels.judge_url:
        settings["labels"]["judge_url"] = urlsplit(url)._replace(query="", fragment="").geturl()
    return settings


def _saved(store: Store, run: RunRecord) -> RunRecord:
    """Write the run's record to the store, and return it."""
    write_run(store, run)
    return run


def _collect(run: RunRecord, collections: Sequence[Collection], collect_only: bool) -> RunRecord:
    """Label every collection's outputs. All that can fail without the model is checked for all of them first."""
    for collection in collections:
        collection.ingest()
    for collection in () if collect_only else collections:
        collection.check_resources()
        check_split_sizes(collection)
    records = []
    for collection in collections:
        collection.collect()
        say_summary(collection, summary := summarise(collection))
        records.append(
            replace(collection.record, index=collection.index.save(collection.cluster.store), summary=summary)
        )
    return replace(run, state="collected" if collect_only else "sweeping", collections=tuple(records))


@dataclass
class _Tables:
    """The results of the sweeps that have finished."""

    results: list[Result] = field(default_factory=list)
    grid: list[Result] = field(default_factory=list)

    def recorded_in(self, run: RunRecord, unfinished: Sequence[Result] = ()) -> RunRecord:
        """Return the run with these tables. `unfinished` is a leaderboard that still lacks some detectors."""
        results = tuple(result.row for result in (*self.results, *unfinished))
        return replace(run, results=results, grid=tuple(result.row for result in self.grid))


def _sweep_all(run: RunRecord, experiment: Experiment, collections: Sequence[Collection]) -> RunRecord:
    """Sweep every collection at each seed and label budget, and return the run with all its tables."""
    tables, seeds, budgets = _Tables(), experiment.all_seeds, experiment.split.budgets
    for collection, seed, budget in itertools.product(collections, seeds[1:], budgets):
        # A later seed's split is refused now, and not after the earlier seeds' sweeps.
        labelled_splits(collection, budget, seed)
    for seed in seeds:
        if len(seeds) > 1:
            say(f"The sweeps of seed {seed} begin ({seeds.index(seed) + 1} of {len(seeds)}).")
        for budget in budgets:
            swept = []
            for number, collection in enumerate(collections):
                run, sweeps = _sweep(run, tables, collection, number, budget, seed)
                swept.append(sweeps)
            if experiment.transfer:
                tables.results += _transfer_results(collections, swept, budget, seed)
    if len(seeds) > 1:
        run = replace(
            run, mean_results=tuple(mean_of_seeds(tables.results)), mean_grid=tuple(mean_of_seeds(tables.grid))
        )
    return tables.recorded_in(run)


def _sweep(
    run: RunRecord, tables: _Tables, collection: Collection, number: int, budget: int | None, seed: int
) -> tuple[RunRecord, list[Sweep]]:
    """Sweep every detector on the run's collection of this number. Save the results, and add them to `tables`."""
    cluster, splits, records = collection.cluster, labelled_splits(collection, budget, seed), list(run.collections)
    if collection.passes:
        # The extra passes come after the split's checks, which are cheap. They may find more bad examples.
        collection.run_extra_passes()
        splits = labelled_splits(collection, budget, seed)
        records[number] = replace(records[number], index=collection.index.save(cluster.store))
    sweeps = [Sweep.of(cluster.store, each.with_seed(seed), splits) for each in collection.detector_plans]
    shared = _shared_columns(collection, splits, budget, seed)
    new = tuple(
        SweepRecord(**shared, **_name(sweep), folder=sweep.folder.location.name, cache=sweep.folder.shared.name)
        for sweep in sweeps
    )
    run = _saved(cluster.store, tables.recorded_in(replace(run, collections=tuple(records), sweeps=run.sweeps + new)))
    results: list[Result] = []
    for _ in run_sweeps(cluster, sweeps, collection.experiment):
        results = _results(shared, collection, sweeps, splits)
        run = _saved(cluster.store, tables.recorded_in(run, results))
    tables.results += results
    test = Rows(splits.columns, splits.split.test)
    for sweep in (sweep for sweep in sweeps if sweep.kind.has_grid_table):
        cells = grid_rows(sweep.folder, test, splits.rows("train") if sweep.setup.labelled_spans else None)
        tables.grid += [cell.after(shared | _name(sweep)) for cell in cells]
    return run, sweeps


def _transfer_results(
    collections: Sequence[Collection], swept: Sequence[list[Sweep]], budget: int | None, seed: int
) -> list[Result]:
    """Test each collection's finalists on the same model's other data sets."""
    results = []
    for source, sweeps in zip(collections, swept, strict=True):
        for target, [other, *_] in zip(collections, swept, strict=True):
            if target is not source and target.spec.model == source.spec.model:
                scores = score_elsewhere(source.cluster, sweeps, other.splits)
                shared = _shared_columns(source, sweeps[0].splits, budget, seed) | {"data": target.data.name}
                results += _results(shared, target, sweeps, other.splits, scores)
    return results


def _results(
    shared: dict[str, Any],
    tested: Collection,
    sweeps: Sequence[Sweep],
    splits: LabelledSplits,
    test_scores: list[pa.Table] | None = None,
) -> list[Result]:
    """Return the leaderboard of the sweeps that have a finalist. A detector's cost includes its extra passes.

    A finalist whose trials `max_steps` cut short gets the column `capped_at_steps`.
    """
    finalists, caps = [], {}
    for sweep in sweeps:
        if finalist := Finalist.load(sweep.kind.name, sweep.setup.when, sweep.folder):
            passes = passes_filling((sweep.folder.finalist() or {})["needs"])
            extra = sum(tested.index.seconds_per_row(each.name) for each in passes)
            finalists.append(replace(finalist, seconds_per_row=finalist.seconds_per_row + extra))
            caps[finalist.detector, finalist.when] = (
                capped_at(trials_or_only_fit(sweep.folder)) if sweep.depth else None
            )
    results = leaderboard(finalists, Rows(splits.columns, splits.split.test), test_scores) if finalists else []
    for result in results:
        if steps := caps[result.row["detector"], result.row["when"]]:
            result.row["capped_at_steps"] = steps
    return [result.after(shared) for result in results]


def _shared_columns(collection: Collection, splits: LabelledSplits, budget: int | None, seed: int) -> dict[str, Any]:
    """Return the columns that are the same in every result row of this collection, label budget and seed."""
    names = {"model": collection.spec.model.short_name, "data": collection.data.name}
    counts = {"n_train": len(splits.split.train), "n_validation": len(splits.split.validation)}
    shared = names | {"trained_on": collection.data.name, "train_labels": budget, "labels": splits.labels} | counts
    return shared | ({"seed": seed} if collection.experiment.seeds else {})


def _name(sweep: Sweep) -> dict[str, Any]:
    """Return the columns that identify a sweep's detector in a result row."""
    return {"detector": sweep.kind.name, "when": sweep.setup.when}
