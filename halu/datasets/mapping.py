"""Decide which column of a table holds each of halu's fields, and refuse to pass over one that matters."""

import shlex
from collections.abc import Collection, Mapping, Sequence

from halu.datasets import synonyms
from halu.datasets.cells import Row
from halu.datasets.tables import Table, column_name
from halu.errors import HaluError, suggestion
from halu.progress import say
from halu.tasks import TASKS, Task

LABELS = ("hallucinated", "not_hallucinated")
_ANY_TASK = {name for task in TASKS.values() for name in task.columns}


def checked_settings(columns: Mapping[str, str | None], task: Task) -> dict[str, str | None]:
    """Return `data.columns` with both sides as `column_name` gives them. Refuse a field that the task lacks."""
    fields = task.columns
    settings: dict[str, str | None] = {}
    for key, column in columns.items():
        name = column_name(key)
        if name not in fields and not (column is None and name in _ANY_TASK):
            hint = suggestion(name, fields)
            if column and (meant := column_name(column)) in fields:
                hint += f" If {key!r} is the table's column, halu's name comes first: write {_setting(meant, key)}."
            raise HaluError(f"data.columns names {key!r}, which is not a column of the task {task.name!r}. {hint}")
        if column is not None and not column.strip():
            raise HaluError(f"data.columns.{name} is empty. Give the name of a column, or null for none.")
        settings[name] = column and column_name(column)
    if all(settings.get(label) for label in LABELS):
        raise HaluError("data.columns sets both hallucinated and not_hallucinated. Keep one of them.")
    if any(label in settings for label in LABELS):
        return dict.fromkeys(LABELS) | settings
    return settings


class ColumnMapping:
    """The column of a table that each of halu's fields is read from.

    Making one checks the table's first rows, and says which columns are ignored. `settings` are from
    `checked_settings`. Pass every row to `include`, since a later row of a JSON file may bring new columns.
    """

    def __init__(self, table: Table, task: Task, settings: Mapping[str, str | None]) -> None:
        self._table, self._task, self._settings = table, task, settings
        self._seen: dict[str, None] = {"": None}
        self._ignored: list[str] = []
        self._other_names: list[tuple[str, str]] = []
        """Pairs of an unread column and the read one whose field its name suggests."""
        self.sources: dict[str, str] = {}
        """The table's column for each field that it holds."""
        for name, column in settings.items():
            if column:
                self._check_setting(name, column)
        self._resolve(table.head)

    def include(self, row: Row) -> None:
        """Take account of any column that no earlier row had. Refuse a row that has a field under another name."""
        if not row.cells.keys() <= self._seen.keys():
            self._resolve([row])
        for other, source in self._other_names:
            if source not in row.cells and row.cells.get(other) not in (None, ""):
                raise row.error(
                    f"this row has {self._quoted(other)} where others have {self._quoted(source)}. "
                    "Use one name in all rows."
                )

    def missing_output(self, row: Row) -> HaluError:
        """Return the error for a row that has a label, and no output for it to be about."""
        return row.error(
            f"this row has a label and no {self._quoted(self.sources['output'])}, so the label would be attached to "
            "text that halu generates. Add the output that was judged, or remove the label. "
            "If another column holds the outputs, name it in data.columns.output."
        )

    def _check_setting(self, name: str, column: str) -> None:
        """Refuse a setting that names a column which the table lacks, or one that would reverse every label."""
        table = self._table
        if not table.has(column):
            hint = suggestion(column, [known[:40] for known in table.columns])
            raise HaluError(
                f"{table.file}: data.columns.{name} is {column!r}, and the table has no such column. {hint}"
            )
        sense = synonyms.label_sense(table.spelling(column))
        if name in LABELS and sense is not None and name != (meant := LABELS[not sense]):
            raise HaluError(
                f"{table.file}: the column {self._quoted(column)} says the opposite of {name!r}, so every label "
                f"would be reversed. Set {self._setting(meant, column)} instead."
            )

    def _resolve(self, rows: Sequence[Row]) -> None:
        """Match the fields to the columns seen so far, including those of `rows`, and check the result."""
        table, settings, task = self._table, self._settings, self._task
        self._seen |= dict.fromkeys(name for row in rows for name in row.cells)
        # A column that serves as the id or the group still has its own meaning too.
        taken = {column for name, column in settings.items() if name not in ("id", "group")}
        own = [name for name in task.columns if name not in settings and name not in taken]
        self.sources = {name: name for name in own if name in self._seen}
        self.sources |= {name: column for name, column in settings.items() if column}
        used = {"", *self.sources.values(), *table.converted}
        unread = [name for name in self._seen if name not in used]
        if self._is_unsettled("hallucinated") and self._is_unsettled("not_hallucinated"):
            self._find_label(unread, rows)
        if all(label in self.sources for label in LABELS):
            raise HaluError(f"{table.file}: the table has both 'hallucinated' and 'not_hallucinated'. Remove one.")
        if (
            "answers" in task.columns
            and "answer" in unread
            and self._is_unsettled("answers")
            and self._is_unsettled("output")
        ):
            raise HaluError(
                f"{table.file}: the column 'answer' can mean two things. Rename it 'output' if a model gave these "
                "answers, or 'answers' if they are the right ones. To leave the file as it is, set "
                "data.columns.output=answer or data.columns.answers=answer."
            )
        for name in task.required_columns:
            if name not in self.sources and (name in settings or name in taken):
                raise HaluError(f"The task {task.name!r} needs a {name}. Set data.columns.{name} to the column for it.")
        required = [name for name in task.required_columns if name not in self.sources]
        optional = [name for name in task.optional_columns if self._is_unsettled(name) and name not in LABELS]
        table.check_columns(required, (), unread, self._remedy)
        self._check_texts(unread, rows)
        table.check_columns((), optional, unread, self._remedy)
        if new := [name for name in unread if name not in self._ignored]:
            say(f"{table.file}: halu ignores the column{'s' * (len(new) > 1)} {table.listed(new)}.")
        self._ignored = unread
        self._other_names = [
            (other, source) for other in unread for name, source in self.sources.items() if self._resembles(other, name)
        ]

    def _find_label(self, unread: list[str], rows: Sequence[Row]) -> None:
        """Move the column that can only mean `hallucinated` from `unread` to the sources. Refuse a doubtful one."""
        spelling = self._table.spelling
        certain = [name for name in unread if synonyms.means_hallucinated(spelling(name))]
        if len(certain) == 1:
            self.sources["hallucinated"] = certain[0]
            unread.remove(certain[0])
            return
        for name in certain or unread:
            sense = synonyms.label_sense(spelling(name))
            # Without an output to judge, a column `label` is a class or the right answer.
            named = sense is not None or (synonyms.may_be_label(spelling(name)) and self._has_output(unread))
            if synonyms.mentions_hallucination(spelling(name)) or (named and _may_hold_labels(rows, name)):
                ways = [
                    f"{self._setting(label, name)} if yes or 1 marks {meaning}"
                    for label, meaning in zip(LABELS, ("a hallucination", "a sound output"), strict=True)
                    if sense is None or label == LABELS[not sense]
                ]
                raise HaluError(
                    f"{self._table.file}: the column {self._quoted(name)} looks like your own labels, and halu will "
                    f"not guess what it means. Set {', or '.join(ways)}. To ignore it and label by a rule, "
                    "set data.columns.hallucinated=null."
                )

    def _check_texts(self, unread: Sequence[str], rows: Sequence[Row]) -> None:
        """Refuse labels without an output, and a logged output or a passage that would go unread."""
        file = self._table.file
        outputs = [name for name in unread if self._resembles(name, "output")]
        label = self.sources.get("hallucinated") or self.sources.get("not_hallucinated")
        if label and "output" not in self.sources and not (self._is_unsettled("output") and self._table.has("output")):
            likely = outputs[0] if outputs else _wordiest(rows, unread)
            fix = (
                f"If {self._quoted(likely)} holds the text that was judged, set {self._setting('output', likely)}."
                if likely
                else "Add the text that was judged as a column 'output', or name its column in data.columns.output."
            )
            raise HaluError(
                f"{file}: the table has labels in {self._quoted(label)} and no column 'output', so they would be "
                f"attached to text that halu generates. {fix} To ignore the labels, set data.columns.hallucinated=null."
            )
        if label and "output" not in self.sources:
            self.sources["output"] = "output"
        if outputs and self._is_unsettled("output"):
            raise HaluError(
                f"{file}: the column {self._quoted(outputs[0])} looks like a model's logged output, and there is no "
                f"column 'output'. Set {self._setting('output', outputs[0])} to judge that text, "
                "or data.columns.output=null to ignore it and have the model generate its own."
            )
        passages = [name for name in unread if self._resembles(name, "context")]
        if passages and self._is_unsettled("context"):
            raise HaluError(
                f"{file}: the column {self._quoted(passages[0])} looks like a passage to answer from, and there is no "
                f"column 'context'. Set {self._setting('context', passages[0])} to show it to the model, "
                "or data.columns.context=null to ignore it."
            )

    def _is_unsettled(self, name: str) -> bool:
        """Tell whether the task has this field, and neither a column nor a setting has settled it."""
        return name in self._task.optional_columns and name not in self.sources and name not in self._settings

    def _resembles(self, column: str, name: str) -> bool:
        """Tell whether a column's name is another one for the field `name`."""
        spelling = self._table.spelling(column)
        if name == "output":
            return synonyms.looks_like_output(spelling, of_picture=not self._task.takes_question)
        if name == "context":
            return synonyms.looks_like_passage(spelling)
        return name in LABELS and synonyms.means_hallucinated(spelling)

    def _has_output(self, unread: Sequence[str]) -> bool:
        """Tell whether the table has outputs, either in a known column or in an unread one that is named like one."""
        logged = self._is_unsettled("output") and any(self._resembles(column, "output") for column in unread)
        return logged or "output" in self.sources

    def _remedy(self, name: str, column: str) -> str:
        """Return the sentences that tell how to map `column` to the field `name` without editing the file."""
        ignore = f" To ignore it, set data.columns.{name}=null." * (name in self._task.optional_columns)
        return f" To leave the file as it is, set {self._setting(name, column or 'COLUMN')}.{ignore}"

    def _setting(self, name: str, column: str) -> str:
        """Write the setting that maps a column, as the file spells it, to the field `name`."""
        return _setting(name, self._table.spelling(column))

    def _quoted(self, column: str) -> str:
        """Return a column's name for a message, in quotes and as the file spells it."""
        return self._table.listed([column])


def _setting(name: str, column: str) -> str:
    """Write a setting as it is typed on a command line."""
    return f"data.columns.{name}={shlex.quote(column)}"


def _may_hold_labels(rows: Sequence[Row], column: str) -> bool:
    """Tell whether some cell is a label, or all are empty so far. A column `correct` may hold right answers instead."""
    filled = [row for row in rows if row.cells.get(column) not in (None, "")]
    return not filled or any(row.is_label(column) for row in filled)


def _wordiest(rows: Sequence[Row], columns: Collection[str]) -> str | None:
    """Return the column with the most words in these rows, if any holds text."""
    counts = {
        column: sum(len(cell.split()) for row in rows if isinstance(cell := row.cells.get(column), str))
        for column in columns
    }
    return max((column for column in columns if counts[column]), key=counts.__getitem__, default=None)
