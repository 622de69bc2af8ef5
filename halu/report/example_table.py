"""`halu table`: a run's examples with their outputs, labels, split and chosen taps, in one table."""

from collections.abc import Sequence

import pyarrow as pa

from halu.errors import HaluError, suggestion
from halu.evaluation.splits import SplitConfig, side_of
from halu.store.run_record import CollectionRecord, RunRecord
from halu.store.runs import load_index
from halu.store.store import Store

BOOKKEEPING = {"id", "key", "error", "seconds", "output_key", "group", "output", "hallucinated", "signature"}


def example_table(store: Store, run: RunRecord, taps: Sequence[str] = ()) -> pa.Table:
    """Return a row per example: `id`, `group`, `split`, `output`, `hallucinated`, and the stored columns `taps`.

    A value is null where an example is bad or has no label. A run of several models or data sets also gets the
    columns `model` and `data`. With `seeds`, `split` is the first seed's, and a later seed N has `split_seed_N`.
    """
    if run.state == "collecting":
        raise HaluError(f'Run "{run.name}" stopped before its outputs were labelled. Run it again to finish it.')
    tables = []
    for collection in run.collections:
        table = _collection_table(store, run, collection, taps)
        for name in ("data", "model") if len(run.collections) > 1 else ():
            table = table.add_column(0, name, pa.repeat(getattr(collection, name), len(table)))
        tables.append(table)
    return pa.concat_tables(tables, promote_options="default")


def _collection_table(store: Store, run: RunRecord, collection: CollectionRecord, taps: Sequence[str]) -> pa.Table:
    """Return the part of `example_table` for one model on one data set."""
    index, settings = load_index(store, collection), run.experiment["split"]
    shares = SplitConfig(settings["test"], settings["calibration"], settings["validation"])
    groups = index.examples["group"].to_pylist()
    seeds = {"split": run.experiment["seed"]} | {f"split_seed_{seed}": seed for seed in run.seeds[1:]}
    columns = {
        "id": index.examples["id"],
        "group": index.examples["group"],
        **{name: [side_of(group, shares, seed) for group in groups] for name, seed in seeds.items()},
        "output": index.pointers["generations"].values("text"),
        "hallucinated": index.pointers["labels"].values("hallucinated"),
    }
    for tap in (tap for tap in taps if tap not in columns):
        if (role := index.role_of(tap)) is None:
            stored = {name for pointers in index.pointers.values() for name in pointers.column_names} - BOOKKEEPING
            raise HaluError(
                f'Run "{run.name}" has no column {tap!r}. {suggestion(tap, sorted(stored))} '
                "To collect more taps, set taps.layers or taps.also and run it again."
            )
        columns[tap] = index.pointers[role].values(tap)
    return pa.table(columns)
