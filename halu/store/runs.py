"""Reading and writing runs by name."""

import itertools
import re
from dataclasses import replace

from halu.errors import HaluError, suggestion
from halu.progress import say
from halu.store import format1
from halu.store.files import Location
from halu.store.index import ExampleIndex
from halu.store.records import encode_record, read_record
from halu.store.run_record import CollectionRecord, RunRecord
from halu.store.store import Store

RUN_NAME = r"[A-Za-z0-9][A-Za-z0-9_. -]{0,99}"
# An unfinished attempt has a file of its own, so that one that fails leaves the last finished run whole.
FINISHED, ATTEMPT = "run.json", "attempt.json"


def begin_run(store: Store, run: RunRecord) -> None:
    """Store the record of a run that is starting. An attempt that had labelled other outputs under its name is kept."""
    earlier = _read(store.runs / run.name / ATTEMPT)
    if earlier and earlier.state != "collecting" and not _outputs(earlier) <= _outputs(run):
        _keep_under_another_name(store, earlier)
    write_run(store, run)


def write_run(store: Store, run: RunRecord) -> None:
    """Store the run's record. A finished run takes the place of its attempt, and of the same run finished earlier."""
    folder = store.runs / run.name
    if run.state != "complete":
        (folder / ATTEMPT).write(encode_record(run.to_json()))
        return
    if (earlier := _read(folder / FINISHED)) and not set(_folders(earlier)) <= set(_folders(run)):
        _keep_under_another_name(store, earlier)
    (folder / FINISHED).write(encode_record(run.to_json()))
    (folder / ATTEMPT).delete()


def _keep_under_another_name(store: Store, run: RunRecord) -> None:
    """Copy a run that is about to be replaced to `NAME.1`, or the next free number, so that its work is kept."""
    taken = set(store.runs.folders())
    name = next(name for number in itertools.count(1) if (name := f"{run.name[:90]}.{number}") not in taken)
    write_run(store, replace(run, name=name))
    say(f'The store had a different run called "{run.name}". That run is kept, and is now called "{name}".')


def records_of(store: Store, name: str) -> list[RunRecord]:
    """Return the finished run of this name if there is one, and then any later attempt."""
    files = [store.runs / name / file for file in (FINISHED, ATTEMPT)] if re.fullmatch(RUN_NAME, name) else []
    return [record for record in map(_read, files) if record]


def read_run(store: Store, name: str, latest: bool = False) -> RunRecord:
    """Return the finished run if there is one, unless `latest` asks for an attempt that came after it."""
    if records := records_of(store, name):
        return records[-1 if latest else 0]
    names = store.runs.folders()
    advice = suggestion(name, names) if names else "It has no runs yet."
    raise HaluError(f"The store {store.root} has no run {name!r}. {advice}")


def load_index(store: Store, collection: CollectionRecord) -> ExampleIndex:
    """Return the examples of a collection whose outputs are labelled, with the rows that it used."""
    if collection.index is None:
        return format1.index_of(store, collection.artifacts)
    return ExampleIndex.load(store, collection.index, collection.artifacts)


def _read(file: Location) -> RunRecord | None:
    record = read_record(file)
    return RunRecord.from_json(record) if record else None


def _outputs(run: RunRecord) -> set[tuple[str, str]]:
    """Return each collection's data set with the artifact of its outputs."""
    return {(collection.data, collection.artifacts["generations"]) for collection in run.collections}


def _folders(run: RunRecord) -> list[str]:
    """Return the names of the artifacts and sweeps that the run uses."""
    artifacts = [name for collection in run.collections for name in collection.artifacts.values()]
    return artifacts + [sweep.folder for sweep in run.sweeps]
