"""What a store holds, for `halu ls`, and which of it no run uses, for `halu gc`."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from halu.store import format1
from halu.store.artifact import SCRATCH
from halu.store.files import Location
from halu.store.index import ExampleIndex
from halu.store.run_record import RunRecord
from halu.store.runs import records_of
from halu.store.store import Store

FINGERPRINTED = re.compile(r".+-[0-9a-f]{16}|[0-9a-f]{24}\.parquet")
"""The names that halu gives. The store may be a folder that holds other things too, and those are never deleted."""


@dataclass
class Entry:
    """A run, artifact, sweep, index or download, or the unused segments of an artifact."""

    kind: str
    name: str
    state: str
    files: dict[Location, int]
    """The size of each of its files."""
    used_by: list[str] = field(default_factory=list)
    folder: Location | None = None
    """The folder that holds just these files, if there is one."""

    @property
    def row(self) -> dict[str, Any]:
        """The entry as `halu ls` and `halu gc` print it."""
        megabytes = sum(self.files.values()) / 1e6
        return {
            "kind": self.kind,
            "name": self.name,
            "state": self.state,
            "megabytes": megabytes,
            "used_by": self.used_by,
        }

    def delete(self) -> None:
        """Delete its folder, or else its files."""
        for place in [self.folder] if self.folder else self.files:
            place.delete()


def inventory(store: Store) -> list[Entry]:
    """Return every run, artifact, sweep and download, each with the runs that use it."""
    return [entry for entry in _survey(store)[0] if entry.kind != "index"]


def unused(store: Store) -> list[Entry]:
    """Return what no run uses: whole folders, indexes, and segments in which no run has a row."""
    entries, runs = _survey(store)
    found = [e for e in entries if e.kind != "run" and not e.used_by and FINGERPRINTED.fullmatch(e.name)]
    needed, growing = defaultdict(set), set()
    for run in runs:
        for collection in run.collections:
            index = collection.index and ExampleIndex.load(store, collection.index, collection.artifacts)
            for role, name in collection.artifacts.items():
                if index and role in index.pointers and run.state != "collecting":
                    needed[name].update(index.pointers[role].used_segments)
                else:
                    growing.add(name)
    for entry in (entry for entry in entries if entry.name in needed.keys() - growing):
        segments = {file: size for file, size in entry.files.items() if file.name.endswith(".parquet")}
        if spare := {file: size for file, size in segments.items() if file.name not in needed[entry.name]}:
            found.append(Entry("segments", entry.name, f"{len(spare)} of {len(segments)} segments", spare))
        if partial := {file: size for file, size in entry.files.items() if file.parent.name == SCRATCH}:
            found.append(Entry("scratch", entry.name, f"{len(partial)} unfinished rows", partial))
    return found


def _survey(store: Store) -> tuple[list[Entry], list[RunRecord]]:
    """Return every entry of the store with its users, and the records of all runs."""
    # Files are listed before the runs are read. A run writes its record first, so nothing new can seem unused.
    places = {"artifact": store.artifacts, "sweep": store.sweeps, "download": store.downloads}
    entries = [_folder_entry(kind, place / name) for kind, place in places.items() for name in place.folders()]
    entries += [Entry("index", name, "", {store.indexes / name: size}) for name, size in store.indexes.files().items()]
    runs = {name: records_of(store, name) for name in store.runs.folders()}
    used = {name: {each for record in records for each in _names_used(record)} for name, records in runs.items()}
    for entry in entries:
        entry.used_by = [name for name in runs if entry.name in used[name]]
    of_runs = [
        Entry("run", name, ", then ".join(record.state for record in records), _files(store.runs / name), [name])
        for name, records in runs.items()
    ]
    return of_runs + entries, [record for records in runs.values() for record in records]


def _names_used(run: RunRecord) -> list[str | None]:
    """Return the names of the artifacts, indexes, sweeps and downloads that a run uses."""
    names = [name for collection in run.collections for name in (*collection.artifacts.values(), collection.index)]
    names += [name for sweep in run.sweeps for name in (sweep.folder, sweep.cache)]
    return names + [data["source"] for data in run.experiment["data"]]


def _folder_entry(kind: str, folder: Location) -> Entry:
    """Describe an artifact's, a sweep's or a download's folder, without its users."""
    files = _files(folder)
    names = [file.uri.removeprefix(f"{folder}/") for file in files]
    if kind == "download":
        state = ""
    elif not FINGERPRINTED.fullmatch(folder.name):
        state = "not halu's"
    elif kind == "sweep":
        trials = sum(name.startswith("trials/") for name in names)
        state = "complete" if "finalist.json" in names else f"{trials} trials so far"
        if "-cache-" in folder.name:
            state = f"{sum(name.startswith('outcomes/') for name in names)} trials cached"
    else:
        state = "format 1" if format1.PLAN in names else f"{sum(name.endswith('.parquet') for name in names)} segments"
    return Entry(kind, folder.name, state, files, folder=folder)


def _files(folder: Location) -> dict[Location, int]:
    return {folder / name: size for name, size in folder.files(recursive=True).items()}
