"""The inputs that a caller gives a deployed detector, and their conversion to requests for the model."""

import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from PIL.Image import Image

from halu.datasets.example import Example
from halu.datasets.images import PICTURE_SUFFIXES, read_image
from halu.datasets.sources import DataConfig, iter_examples
from halu.errors import BadExample, HaluError
from halu.inference.interfaces import Request
from halu.store.files import Location, locate
from halu.tasks import Task

FIELDS = ("id", "image", "question", "context", "output")
AHEAD_ROWS, AHEAD_CHARACTERS = 50_000, 64 << 20

Input = str | os.PathLike[str] | bytes | Image | Mapping[str, Any] | Example
"""A picture (path, bytes or PIL image), a folder of them, a table, or a dictionary of `FIELDS`."""

Columns = Mapping[str, str | None]
"""The caller's name for each of halu's columns that it calls otherwise. None says that there is no such column."""


def entries(
    inputs: Input | Iterable[Input], task: Task, columns: Columns, judges_output: bool
) -> Iterator[dict[str, Any]]:
    """Yield a dictionary of `FIELDS` for each input, in order. Tables are read lazily, and no picture is read yet.

    With `judges_output`, a table is refused if it seems to hold outputs in a column that would go unread.
    """
    alone = isinstance(inputs, str | os.PathLike | bytes | Image | Mapping | Example)
    for place, entry in enumerate([inputs] if alone else inputs):  # type: ignore[arg-type]
        if isinstance(entry, str | os.PathLike):
            path = locate(entry)
            if not path.name.lower().endswith(PICTURE_SUFFIXES):
                yield from entries(_examples(path, task, columns, judges_output), task, {}, judges_output)
                continue
            entry = {"id": os.fspath(entry), "image": entry}
        elif isinstance(entry, Example):
            entry = {field: getattr(entry, field) for field in FIELDS}
        elif not isinstance(entry, Mapping):
            entry = {"image": entry}
        else:
            entry = _renamed(entry, columns)
        if unknown := set(entry) - set(FIELDS):
            fixed = " A detector's prompt is the one that it was trained with." * ("prompt" in unknown)
            raise HaluError(
                f"An input may have the keys {', '.join(FIELDS)}, not {', '.join(sorted(unknown))}. "
                f"Rename or remove those.{fixed}"
            )
        yield {"id": str(place), **entry}


def read_ahead(waiting: Iterator[dict[str, Any]]) -> tuple[Iterator[dict[str, Any]], int | None]:
    """Count the entries for a progress bar. Return the same entries, and their number or None if they are too many."""
    held, characters = [], 0
    for entry in waiting:
        held.append(entry)
        characters += sum(len(value) for value in entry.values() if isinstance(value, str | bytes))
        if len(held) > AHEAD_ROWS or characters > AHEAD_CHARACTERS:
            return itertools.chain(held, waiting), None
    return iter(held), len(held)


def _renamed(entry: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    """Return a dictionary input with the caller's keys changed to halu's, as `columns` maps them."""
    ours = {field: entry[name] for field, name in columns.items() if name is not None and name in entry}
    return {key: value for key, value in entry.items() if key not in (*columns, *columns.values())} | ours


def _examples(path: Location, task: Task, columns: Columns, judges_output: bool) -> Iterator[Example]:
    """Read a table or a folder as a run would, except that a doubtful column which scoring does not use is ignored."""

    def open_examples(settings: Columns) -> tuple[Example, Iterator[Example]]:
        """Return the first example and the rest. Reading the first makes the reader check the columns."""
        examples = iter_examples(DataConfig(path.uri, columns=dict(settings)), task, path)
        return next(examples), examples

    try:
        first, rest = open_examples(columns)
    except HaluError as refusal:
        if path.is_folder():
            raise
        needs_output = judges_output and columns.get("output", "output") is not None
        unused = dict.fromkeys(["hallucinated"] if needs_output else ["hallucinated", "output"])
        first, rest = open_examples({**unused, **columns})
        # Labels show that some column holds the outputs, even if its name does not.
        if needs_output and first.output is None:
            raise refusal from None
    return itertools.chain([first], rest)


def request_for(key: str, entry: Mapping[str, Any], task: Task) -> Request:
    """Turn an entry into a request for the engine, with its picture as bytes. Raises BadExample.

    `key` identifies the request in place of the caller's id, which need not be unique.
    """
    image, question = entry.get("image"), entry.get("question")
    if (image is not None, bool(question)) != (task.takes_image, task.takes_question):
        takes = f"{'an' if task.takes_image else 'no'} image and {'a' if task.takes_question else 'no'} question"
        raise BadExample(f"This detector's task is {task}, which takes {takes}. Change the input to match.")
    if isinstance(image, Image):
        # Lossless and quick, and it keeps the orientation tag, so the picture goes the same way as a file.
        image.save(content := io.BytesIO(), "TIFF", exif={274: image.getexif().get(274, 1)})
        image = content.getvalue()
    elif image is not None and not isinstance(image, bytes):
        image = read_image(os.fspath(image))
    return Request(key, image, question, entry.get("context"), entry.get("output"))
