"""Runs by name. A run's record points at its artifacts and sweeps, and holds its result tables."""

import itertools
import re
from difflib import get_close_matches
from typing import Any

from halu.errors import HaluError
from halu.progress import say
from halu.store.records import encode_record, read_record
from halu.store.store import Store

RUN_NAME = r"[A-Za-z0-9][A-Za-z0-9_. -]{0,99}"
# An attempt has a file of its own, so that one that fails leaves the last finished run whole.
FINISHED, ATTEMPT = "run.json", "attempt.json"

Run = dict[str, Any]


def write_run(store: Store, run: Run) -> None:
    """Store the run's record. An earlier run of this name whose work it does not include is kept under another name."""
    folder, finished = store.runs / run["name"], run["state"] == "complete"
    file = folder / (FINISHED if finished else ATTEMPT)
    earlier = read_record(file)
    # An attempt is judged when the next one begins. It has no finished work before it is collected.
    replaces_work = finished or (run["state"] == "collecting" and earlier and earlier["state"] != "collecting")
    if earlier and replaces_work and not _work(earlier, finished) <= _work(run, finished):
        _keep(store, earlier, file.name)
    file.write(encode_record(run))
    if finished:
        (folder / ATTEMPT).delete()


def _work(run: Run, with_sweeps: bool) -> set[str]:
    artifacts = {name for collection in run["collections"] for name in collection["artifacts"].values()}
    return artifacts | {sweep["folder"] for sweep in run["sweeps"] if with_sweeps}


def _keep(store: Store, run: Run, file_name: str) -> None:
    taken = set(store.runs.folders())
    name = next(name for number in itertools.count(1) if (name := f"{run['name'][:90]}.{number}") not in taken)
    (store.runs / name / file_name).write(encode_record(run | {"name": name}))
    say(f'The store had a different run called "{run["name"]}". That run is kept, and is now called "{name}".')


def records_of(store: Store, name: str) -> list[Run]:
    """The finished run, then any later attempt."""
    files = [store.runs / name / file for file in (FINISHED, ATTEMPT)] if re.fullmatch(RUN_NAME, name) else []
    return [record for record in map(read_record, files) if record]


def read_run(store: Store, name: str, latest: bool = False) -> Run:
    """The finished run if there is one, unless `latest` asks for an attempt that came after it."""
    if records := records_of(store, name):
        return records[-1 if latest else 0]
    names = store.runs.folders()
    near = get_close_matches(name, names, 1)
    hint = f"Did you mean {near[0]}?" if near else f"It has {', '.join(names) or 'no runs'}"
    raise HaluError(f"the store {store.root} has no run {name!r}. {hint}")
