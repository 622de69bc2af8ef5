"""Examples from a table in halu's own columns."""

import hashlib
import posixpath
import re
import unicodedata

from halu.datasets.example import Example
from halu.datasets.rows import Row, check_unique
from halu.datasets.tables import Table
from halu.errors import HaluError
from halu.store.files import Location, locate

_ALWAYS = ("id", "group", "output", "hallucinated")
_OF_QUESTIONS = (*_ALWAYS, "context", "answers", "wrong_answers")
REQUIRED = {"caption": ("image",), "qa": ("question",), "vqa": ("image", "question")}
OPTIONAL = {"caption": (*_ALWAYS, "objects"), "qa": _OF_QUESTIONS, "vqa": _OF_QUESTIONS}


def table_examples(table: Table, task: str, pictures: Location, limit: int | None) -> list[Example]:
    """The first `limit` rows. Columns that the task has no use for are not read."""
    if task != "caption" and "answer" in table.columns and "answers" not in table.columns:
        raise HaluError(
            f"{table.file}: the column 'answer' can mean two things. "
            "Rename it 'output' if a model gave these answers, or 'answers' if they are the right ones"
        )
    rows = table.require(REQUIRED[task], OPTIONAL[task])[:limit]
    examples = [_example(row, place, task, pictures) for place, row in enumerate(rows, 1)]
    check_unique(rows, (example.id for example in examples))
    return examples


def text_group(text: str) -> str:
    """The group of a passage or a question, whatever its letter case, spacing and punctuation."""
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())
    return hashlib.sha256(" ".join(words).encode(errors="replace")).hexdigest()[:16]


def _example(row: Row, place: int, task: str, pictures: Location) -> Example:
    id_, group = row.text("id"), row.text("group")
    output, hallucinated = row.text("output"), row.flag("hallucinated")
    name, image = (None, None) if task == "qa" else _image(row, pictures)
    if name and task == "caption":
        objects = row.names("objects")
        return Example(id_ or name, group or name, image, output=output, objects=objects, hallucinated=hallucinated)
    question, context = row.filled("question"), row.text("context") or None
    return Example(
        # The place among the data rows, so that a title or an empty row changes no id.
        id=id_ or str(place),
        group=group or name or text_group(context or question),
        image=image,
        question=question,
        context=context,
        output=output,
        answers=row.texts("answers"),
        wrong_answers=row.texts("wrong_answers") or (),
        hallucinated=hallucinated,
    )


def _image(row: Row, pictures: Location) -> tuple[str, str]:
    """The picture's name, one for `a\\\\b.jpg` and `./a/b.jpg`, and where it is."""
    name = row.filled("image")
    if "://" not in name:
        name = posixpath.normpath(name.replace("\\", "/"))
    try:
        return name, locate(name, pictures).uri
    except (HaluError, RuntimeError) as error:
        raise row.error(str(error)) from error
