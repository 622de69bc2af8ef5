"""One row of a table, and what its cells mean as text, lists and flags."""

import ast
import json
import math
import re
import reprlib
import sqlite3
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from halu.errors import HaluError
from halu.store.files import Location

MAX_CELL_CHARACTERS = 1_000_000
FLAGS = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), True) | dict.fromkeys(
    ("0", "0.0", "false", "f", "no", "n"), False
)
VERDICTS = dict.fromkeys(("hallucinated", "hallucination", "incorrect", "wrong", "unfaithful", "unsupported"), True) | (
    dict.fromkeys(("not hallucinated", "no hallucination", "correct", "faithful", "factual", "supported"), False)
)
"""Words that say by themselves whether an output is hallucinated, whatever their column is called."""
_ANY_SEPARATOR = re.compile(r"[;,|\n]")
# The comma in 1,000 or 1,500,000 separates nothing.
_DOUBTFUL_SEPARATOR = re.compile(r"[|\n]|(?<!\d),|,(?!\d{3}\b)")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(slots=True)
class Row:
    """One row of a table, with methods that read a cell as a given type.

    Each gives None for an absent or null cell, or for the column None, and raises HaluError for an unreadable cell.
    """

    file: Location
    number: int
    """The row's number as an editor or a spreadsheet counts, or its place in a JSON array or a Parquet file."""
    cells: dict[Any, Any]
    """The values by column name."""

    def error(self, cause: str) -> HaluError:
        """Return an error whose message names this row's file and number, and then `cause`."""
        return HaluError(f"{self.file}, row {self.number}: {cause}")

    def text(self, column: str | None) -> str | None:
        """Return the cell as text, without the space around it."""
        value = self.cells.get(column)
        return None if value is None else self._text(column, value)

    def filled(self, column: str) -> str:
        """Return the text of a cell that must not be empty."""
        if text := self.text(column):
            return text
        raise self.error(f"{column!r} is empty. Fill it in, or remove the row.")

    def flag(self, column: str | None) -> bool | None:
        """Return the cell as a yes or a no."""
        if not (text := self.text(column)):
            return None
        if text.lower() not in FLAGS:
            raise self._unreadable(column, "Write 1 or 0, yes or no, true or false.")
        return FLAGS[text.lower()]

    def label(self, column: str | None, yes_means: bool) -> bool | None:
        """Return whether the cell marks a hallucination. A yes gives `yes_means`; one of `VERDICTS` gives its value."""
        if not (text := self.text(column)):
            return None
        verdict = VERDICTS.get(text.lower().replace("_", " "))
        return self.flag(column) == yes_means if verdict is None else verdict

    def is_label(self, column: str) -> bool:
        """Tell whether `label` finds a label in the cell."""
        try:
            return self.label(column, yes_means=True) is not None
        except HaluError:
            return False

    def texts(self, column: str | None) -> tuple[str, ...] | None:
        """Return the items of an array, or those between semicolons. An empty cell gives None, and `[]` no items."""
        items = self._items(column)
        if isinstance(items, str):
            if ";" not in items and _DOUBTFUL_SEPARATOR.search(items):
                raise self._unreadable(
                    column, "Is that one item or several? Put a semicolon after each, or write a JSON array."
                )
            items = items.split(";")
        return None if items is None else self._distinct(column, items)

    def names(self, column: str | None) -> tuple[str, ...] | None:
        """Return a list of category names, in lower case. No name holds a comma, so commas separate items too."""
        items = self._items(column)
        if isinstance(items, str):
            items = _ANY_SEPARATOR.split(items)
        if items is None:
            return None
        return tuple(dict.fromkeys(" ".join(name.lower().split()) for name in self._distinct(column, items)))

    def _items(self, column: str | None) -> list[Any] | str | None:
        """Return the cell's items if it holds an array, or else its text for the caller to split. None is empty."""
        value = self.cells.get(column)
        if isinstance(value, list):
            return value
        text = self._text(column, value)
        if not text or not text.startswith("["):
            return text or None
        with suppress(ValueError, RecursionError):
            return json.loads(text, parse_float=str)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # pandas writes Python's spelling. Insist on it: NumPy's ['a' 'b'] would read as ['ab'].
            if isinstance(items := ast.literal_eval(text), list) and repr(items) == text:
                return items
        raise self._unreadable(column, 'Write a JSON array, as ["one", "two"], or put semicolons between items.')

    def _distinct(self, column: str | None, items: list[Any]) -> tuple[str, ...]:
        """Return the items as text, without empty or repeated ones."""
        return tuple(dict.fromkeys(text for item in items if (text := self._text(column, item))))

    def _text(self, column: str | None, value: Any) -> str | None:
        """Convert one value to text. `column` names its place in an error."""
        if isinstance(value, str):
            if len(value) > MAX_CELL_CHARACTERS:
                raise self.error(f"{column!r} is past the limit of {MAX_CELL_CHARACTERS:,} characters. Shorten it.")
            if not value.isascii() and _SURROGATE.search(value):
                raise self.error(f"{column!r} holds half of a Unicode surrogate pair. Remove that character.")
            return value.replace("\r\n", "\n").strip()
        if isinstance(value, float):
            # pandas turns a column of integers with a gap into floats, and the gap into NaN.
            return None if math.isnan(value) else str(value).removesuffix(".0")
        if isinstance(value, list | dict | bytes | tuple | set):
            raise self._unreadable(column, "halu expected text there. Write it as one string.")
        return None if value is None else str(value)

    def _unreadable(self, column: str | None, advice: str) -> HaluError:
        """Return an error that quotes the cell, and then gives `advice`."""
        return self.error(f"{column!r} is {reprlib.repr(self.cells[column])}. {advice}")


class UniqueIds:
    """A record of the ids seen so far, which refuses a repeat. Close it after use.

    It is a temporary SQLite database, which moves to disk past 2 MB, so memory does not grow with the rows.
    """

    def __init__(self) -> None:
        # A generator that holds this may be resumed on another thread, though never on two at once.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._cursor = self._database.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, row INTEGER) WITHOUT ROWID")

    def add(self, id_: str, row: Row) -> None:
        """Record the id of `row`. Raises HaluError, naming both rows, if an earlier row had it."""
        try:
            self._cursor.execute("INSERT INTO ids VALUES (?, ?)", (id_, row.number))
        except sqlite3.IntegrityError:
            [first] = self._cursor.execute("SELECT row FROM ids WHERE id = ?", (id_,)).fetchone()
            raise row.error(f"duplicate id {id_!r}, first used in row {first}. Give each row its own 'id'.") from None
        except sqlite3.OperationalError as error:
            raise row.error(f"the ids cannot be checked ({error}). Set TMPDIR to a folder with free space.") from error

    def close(self) -> None:
        """Discard the record."""
        self._database.close()
