"""Turn the rows of a table into examples."""

import hashlib
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import closing

from halu.datasets.cells import Row, UniqueIds
from halu.datasets.example import Example
from halu.datasets.mapping import ColumnMapping
from halu.datasets.tables import Table
from halu.errors import HaluError
from halu.store.files import Location, locate
from halu.tasks import Task


def table_examples(
    table: Table, task: Task, pictures: Location, settings: Mapping[str, str | None]
) -> Iterator[Example]:
    """Yield an example for each row. Picture names are relative to `pictures`, and `settings` is `data.columns`."""
    mapping = ColumnMapping(table, task, settings)
    with closing(UniqueIds()) as ids:
        for place, row in enumerate(table.rows(), 1):
            mapping.include(row)
            example = _example(row, mapping.sources, place, task, pictures)
            if example.hallucinated is not None and example.output is None:
                raise mapping.missing_output(row)
            ids.add(example.id, row)
            yield example


def text_group(text: str) -> str:
    """Return the default group of a passage or a question: a hash that ignores case, spacing and punctuation."""
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())
    return hashlib.sha256(" ".join(words).encode(errors="replace")).hexdigest()[:16]


def _example(row: Row, sources: Mapping[str, str], place: int, task: Task, pictures: Location) -> Example:
    """Build the example of one row. `sources` gives each field's column, and `place` counts data rows from 1."""
    column = sources.get
    id_, group, output = row.text(column("id")), row.text(column("group")), row.text(column("output"))
    if "not_hallucinated" in sources:
        hallucinated = row.label(sources["not_hallucinated"], yes_means=False)
    else:
        hallucinated = row.label(column("hallucinated"), yes_means=True)
    name, image = _image(row, sources["image"], pictures) if task.takes_image else (None, None)
    if name and not task.takes_question:
        objects = row.names(column("objects"))
        return Example(id_ or name, group or name, image, output=output, objects=objects, hallucinated=hallucinated)
    question, context = row.filled(sources["question"]), row.text(column("context")) or None
    return Example(
        # The default id is the place among the data rows, so that a title or an empty row changes no id.
        id=id_ or str(place),
        group=group or name or text_group(context or question),
        image=image,
        question=question,
        context=context,
        output=output,
        answers=row.texts(column("answers")),
        wrong_answers=row.texts(column("wrong_answers")) or (),
        hallucinated=hallucinated,
    )


def _image(row: Row, column: str, pictures: Location) -> tuple[str, str]:
    """Return the picture's name, which is the same for `a\\\\b.jpg` and `./a/b.jpg`, and its location."""
    name = row.filled(column)
    if "://" not in name:
        name = posixpath.normpath(name.replace("\\", "/"))
    try:
        return name, locate(name, pictures).uri
    except (HaluError, RuntimeError) as error:
        raise row.error(str(error)) from error
