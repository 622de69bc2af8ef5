"""Read the rows of a table in JSON Lines, JSON, CSV, TSV or Parquet, as people save them, a few at a time."""

import csv
import difflib
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain, islice, tee
from typing import Any

import pyarrow as pa

from halu.datasets import text
from halu.datasets.cells import MAX_CELL_CHARACTERS, Row
from halu.errors import HaluError
from halu.store.files import Location

HEADER_WITHIN = 20
HEAD_ROWS = 100
PARQUET_BATCH_ROWS, PARQUET_BATCH_BYTES = 256, 2**20
# The first is taken where the header has one column, and so cannot tell.
DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".txt": "\t,;|"}
# "answer" or "outputs" is this close to the column meant; "content" is not to "context".
MISSPELT = 0.86

Records = Iterable[tuple[int, Any]]
"""JSON objects, each with its row number."""


@dataclass(frozen=True)
class Table:
    """A table in a file. Its columns go by their `column_name`, and its rows are read only when asked for."""

    file: Location
    rows: Callable[[], Iterator[Row]]
    """Each call reads the rows from the start."""
    spellings: dict[str, str] = field(default_factory=dict)
    """How the file writes the name of each column that has been read so far."""
    converted: Collection[str] = ()
    """A benchmark's own columns, whose content the rows also hold under halu's names."""

    @cached_property
    def head(self) -> list[Row]:
        """The first rows, from which the kind of table is told. A table without rows raises HaluError."""
        head: list[Row] = []
        try:
            for row in islice(self.rows(), HEAD_ROWS):
                head.append(row)
        except HaluError:
            # A later row's fault is reported when that row is reached, which under a limit it may never be.
            if not head:
                raise
        if not head:
            raise HaluError(f"{self.file}: the table has no rows. Add a row for each example.")
        return head

    @cached_property
    def columns(self) -> list[str]:
        """The columns of the first rows. In JSON, later rows may bring more."""
        return list(dict.fromkeys(name for row in self.head for name in row.cells if name))

    def has(self, column: str) -> bool:
        """Tell whether any row has this column. If the first rows lack it, the whole file may be read."""
        return column in self.columns or any(column in row.cells for row in self.rows())

    def spelling(self, column: str) -> str:
        """Return a column's name as the file writes it."""
        return self.spellings.get(column, column)

    def listed(self, columns: Collection[str]) -> str:
        """Return these columns' names as text for a message, shortened if there are many."""
        more = f" and {len(columns) - 20} more" if len(columns) > 20 else ""
        return ", ".join(repr(self.spelling(name)[:40]) for name in islice(columns, 20)) + more

    def require(self, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
        """Return the rows, after `check_columns`."""
        self.check_columns(required, optional, [name for name in self.columns if name not in (*required, *optional)])
        return self.rows()

    def check_columns(
        self,
        required: Sequence[str],
        optional: Sequence[str],
        unread: Sequence[str],
        remedy: Callable[[str, str], str] = lambda column, found: "",
    ) -> None:
        """Refuse a missing column, and a misspelt optional one, which would otherwise be passed over.

        Args:
            required: The columns that the table must have.
            optional: The other columns that the caller reads.
            unread: The table's columns that the caller does not read. A misspelt name is sought among them.
            remedy: Given a wanted column and the one found, returns a sentence with another way than renaming.
        """
        for column in required:
            if column not in self.columns:
                # The nearest name decides which column the advice renames or maps.
                near = difflib.get_close_matches(column, unread, n=1)
                hint = (
                    f"rename {self.spelling(near[0])!r} if that is it."
                    if near
                    else f"it has {self.listed(self.columns)}. Rename the one that holds the {column}."
                )
                raise HaluError(
                    f"{self.file}: the table has no column {column!r}; {hint}{remedy(column, near[0] if near else '')}"
                )
        for column in optional:
            near = difflib.get_close_matches(column, unread, n=1, cutoff=MISSPELT)
            if near and column not in self.columns:
                raise HaluError(
                    f"{self.file}: is the column {self.spelling(near[0])!r} meant as {column!r}? "
                    f"If so, rename it.{remedy(column, near[0])}"
                )


def column_name(spelling: str) -> str:
    """Return the name that a column is matched by: in lower case, with `_` for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", spelling.strip().lower())


def read_rows(file: Location, required: Sequence[str] = (), optional: Sequence[str] = ()) -> Iterator[Row]:
    """Return the rows of a table that has the `required` columns. Name in `optional` the others that you read."""
    return read_table(file, {*required, *optional}).require(required, optional)


def read_table(file: Location, known: Collection[str]) -> Table:
    """Open a table by its suffix. In CSV, the `known` column names tell the header from a title above it."""
    kind = text.suffix(file)
    if kind in text.JSON_SUFFIXES:
        return json_table(file, json_document(file))
    if kind in DELIMITERS:
        return _delimited_table(file, known)
    if kind == ".parquet":
        return record_table(file, lambda: enumerate(_parquet_records(file), 1))
    text.check_exists(file)
    raise HaluError(f"{file}: this is not a table that halu reads; save it as .csv, .tsv, .jsonl, .json or .parquet.")


def json_document(file: Location) -> Any:
    """Return the file's only JSON value, or None if it holds several, as JSON Lines does."""
    values = [value for _, value in islice(text.read_json(file), 2)]
    return values[0] if len(values) == 1 else None


def json_table(file: Location, document: Any) -> Table:
    """Open a JSON file as a table: one array of objects, or an object a line. `document` is from `json_document`."""
    if isinstance(document, list):
        return record_table(file, lambda: enumerate(document, 1))
    return record_table(file, lambda: text.read_json(file))


def record_table(file: Location, records: Callable[[], Records]) -> Table:
    """Make a table of the numbered dictionaries that `records()` gives. They need not all have the same keys."""
    spellings: dict[str, str] = {}

    def rows() -> Iterator[Row]:
        @lru_cache(maxsize=256)
        def header(keys: tuple[str, ...]) -> list[str]:
            return _column_names(file, number, keys, spellings)

        for number, record in records():
            if not isinstance(record, dict):
                raise Row(file, number, {}).error("expected a JSON object. Write one, with a key for each column.")
            names = header(tuple(record))
            if any(value is not None and value != "" for value in record.values()):
                yield Row(file, number, dict(zip(names, record.values(), strict=True)))

    return Table(file, rows, spellings)


def _parquet_records(file: Location) -> Iterator[dict[str, Any]]:
    """Yield the rows of a Parquet file as dictionaries, reading about a megabyte at a time."""
    import pyarrow.parquet as pq

    text.check_exists(file)
    try:
        # An Arrow thread that frees a Python-owned buffer while the interpreter exits aborts the process.
        # So Arrow owns the bytes, and reads them on this thread.
        with _gunzipped(file) if text.is_gzipped(file) else file.open() as source:
            parquet = pq.ParquetFile(source, buffer_size=PARQUET_BATCH_BYTES, pre_buffer=False)
            _column_names(file, 1, parquet.schema_arrow.names, {})
            groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
            text.check_size(file, sum(group.total_byte_size for group in groups), text.MAX_FILE_BYTES)
            for index, group in enumerate(groups):
                row_bytes = group.total_byte_size // max(group.num_rows, 1) + 1
                text.check_size(file, row_bytes, text.MAX_HELD_BYTES)
                batch_rows = min(PARQUET_BATCH_BYTES // row_bytes + 1, PARQUET_BATCH_ROWS)
                for batch in parquet.iter_batches(batch_rows, [index], use_threads=False):
                    yield from batch.to_pylist()
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise HaluError(f"{file}: this is not valid Parquet ({str(error).strip()}). Write the file again.") from error


def _gunzipped(file: Location) -> pa.NativeFile:
    """Unpack a gzipped Parquet file into memory, because Parquet is read out of order."""
    sink = pa.BufferOutputStream()
    with text.open_bytes(file) as stream:
        while block := stream.read(PARQUET_BATCH_BYTES):
            sink.write(block)
            text.check_size(file, sink.tell(), text.MAX_HELD_BYTES)
    return pa.BufferReader(sink.getvalue())


def _delimited_table(file: Location, known: Collection[str]) -> Table:
    """Open a CSV or TSV file as a table, skipping any title above its header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    delimiter, start = _find_header(file, known)
    spellings: dict[str, str] = {}

    def rows() -> Iterator[Row]:
        records = (
            record for record in _delimited_records(file, text.read_blocks(file), delimiter) if record[0] >= start
        )
        _, names = next(records, (start, []))
        header = _column_names(file, start, names, spellings)
        width = max((place for place, name in enumerate(header, 1) if name), default=0)
        for number, cells in records:
            row = Row(file, number, dict(zip(header, cells, strict=False)))
            # Cells that have slipped sideways would otherwise be read under another column's name.
            if len(cells) < width or len(cells) > len(header) or any(map(str.strip, cells[width:])):
                raise row.error(
                    f"{len(cells)} cells under a header of {width} cannot be matched to columns. "
                    f"Give every column a cell, and quote those that hold {delimiter!r}."
                )
            # Files joined end to end repeat their header.
            if [cells[0].lstrip("\ufeff"), *cells[1:]] != names:
                yield row

    return Table(file, rows, spellings)


def _find_header(file: Location, known: Collection[str]) -> tuple[str, int]:
    """Return the delimiter and the row number that give the most known columns. Of equals, the first wins."""
    delimiters = DELIMITERS[text.suffix(file)]
    candidates = []
    blocks = text.read_blocks(file)
    # The start of the file is read once for all delimiters, and a failure to read it is reported at once.
    copies = tee(chain([next(blocks, "")], blocks), len(delimiters))
    for delimiter, copy in zip(delimiters, copies, strict=True):
        widest = 0
        # Quotes that are out of place under a wrong delimiter only end that delimiter's turn.
        with suppress(HaluError):
            for number, cells in islice(_delimited_records(file, copy, delimiter), HEADER_WITHIN):
                names = [name for name in map(column_name, cells) if name]
                hits = len(set(names).intersection(known))
                # A data row with one cell that happens to say "image" or "question" is no header.
                if len(names) > widest or hits >= min(2, len(names)):
                    candidates.append(((hits, -number, len(names)), delimiter, number))
                widest = max(widest, len(names))
    _, delimiter, number = max(candidates, key=lambda found: found[0], default=(None, delimiters[0], 1))
    return delimiter, number


def _delimited_records(file: Location, blocks: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row that is not empty, numbered as in a spreadsheet."""
    lines = chain.from_iterable(map(io.StringIO, blocks))
    number = 0
    try:
        for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1):
            if any(map(str.strip, cells)):
                yield number, cells
    except csv.Error as error:
        raise Row(file, number + 1, {}).error(f"{error}; check the quotes in this row.") from error


def _column_names(file: Location, number: int, names: Sequence[str], spellings: dict[str, str]) -> list[str]:
    """Return each `column_name`, and note in `spellings` how it was written."""
    header = [column_name(name) for name in names]
    for name, count in Counter(header).items():
        if name and count > 1:
            raise Row(file, number, {}).error(f"two columns are named {name!r}. Rename or remove one.")
    spellings.update(zip(header, map(str.strip, names), strict=True))
    return header
