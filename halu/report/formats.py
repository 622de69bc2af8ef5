"""Tables in each output format.

JSON, CSV and Parquet hold every column in full; the first two hold bytes in base64. The formats for reading put each
interval beside its figure, and shorten arrays.
"""

import base64
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

from halu.report.results import Table

if TYPE_CHECKING:
    import pyarrow as pa

READING_FORMATS = ("table", "markdown", "latex")
NUMBERS_SHOWN = 3
NONE_RECOMMENDED = "No detector has beaten chance on held-out rows, so none is recommended."
ONLY_IN_FILES = ("settings", "n_validation", "n_test_hallucinated", "tpr_at_5", "winner")
SAID_ONCE = ("model", "data", "trained_on", "train_labels", "n_train", "n_test", "labels", "note")
LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}
# A streamed table's widths are set by its first rows, and later ones may be longer.
LEAST_WIDTH, MOST_WIDTH = 7, 80


def render(rows: Table, format: str) -> bytes:
    """Return the rows, which all have the same columns, as a document in one of the formats."""
    if format == "json":
        return (json.dumps(rows, indent=1, ensure_ascii=False, default=_base64) + "\n").encode()
    if format == "parquet":
        import pyarrow as pa

        return render_arrow(pa.Table.from_pylist(rows), format)
    if format == "csv":
        return _csv([rows[0], *(row.values() for row in rows)] if rows else []).encode()
    return (_for_reading(rows, format) + "\n").encode() if rows else b""


def render_titled(tables: dict[str, Table], format: str) -> bytes:
    """Return tables in one of `READING_FORMATS`, each under its title if it has one. In LaTeX a title is a comment."""
    parts = []
    for title, rows in tables.items():
        heading = f"% {_escape(title, 'table')}" if format == "latex" else _escape(title, format)
        parts.append(f"{heading}\n\n".encode() * bool(title) + render(rows, format))
    return b"\n".join(parts)


def render_arrow(table: "pa.Table", format: str) -> bytes:
    """Return an Arrow table in one of the formats. Parquet keeps the columns' types."""
    if format == "parquet":
        from halu.store.parquet import to_parquet

        return to_parquet(table)
    rows = (row for batch in table.to_batches(64) for row in batch.to_pylist())
    if format in READING_FORMATS:
        # Taps are shortened batch by batch, since all their numbers would take gigabytes as Python lists.
        rows = ({column: figure(row, column) for column in row} for row in rows)
    return render(list(rows), format)


@contextmanager
def streaming(file: BinaryIO, schema: "pa.Schema", format: str) -> Iterator[Callable[[Table], None]]:
    """Yield a function that writes some rows to `file` and flushes it. Every row has the schema's columns.

    However the block ends, the rows so far are left as a whole document. A killed process leaves whole lines,
    except in Parquet, which cannot be read without its footer.
    """
    writer: AbstractContextManager[Callable[[Table], None]]
    if format == "parquet":
        writer = _parquet_writer(file, schema)
    else:
        writer = _text_writer(lambda text: file.write(text.encode()), schema.names, format)
    try:
        with writer as write:

            def write_and_flush(rows: Table) -> None:
                write([{column: _encodable(row.get(column)) for column in schema.names} for row in rows])
                file.flush()

            yield write_and_flush
    finally:
        file.flush()


def figure(row: dict[str, Any], column: str) -> str:
    """Return one cell as text for reading, such as `0.712 [0.650, 0.771]` where the row has an interval for it.

    A mean over seeds also shows its spread: `0.712 ± 0.020 [0.650, 0.771]`.
    """
    value = row.get(column)
    if row.get(f"{column}_low") is not None:
        digits = 4 if column.endswith("mse") else 3
        spread = "" if (sd := row.get(f"{column}_sd")) is None else f" ± {sd:.{digits}f}"
        return f"{value:.{digits}f}{spread} [{row[f'{column}_low']:.{digits}f}, {row[f'{column}_high']:.{digits}f}]"
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 0.01 else f"{value:.3f}" if abs(value) < 10 else f"{value:.0f}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, list) and value and isinstance(value[0], int | float | list):
        return _brief_array(value)
    if isinstance(value, list):
        return "; ".join(str(item.get("category")) if isinstance(item, dict) else str(item) for item in value)
    return "" if value is None else str(value)


def _brief_array(array: list[Any]) -> str:
    """Show an array, such as a tap, as its first numbers and its shape: `[0.12, -1.5, 3, …] (4096 numbers)`."""
    shape = [len(array)]
    while array and isinstance(array[0], list):
        array = array[0]
        shape.append(len(array))
    first = ", ".join(f"{item:.3g}" if isinstance(item, float) else str(item) for item in array[:NUMBERS_SHOWN])
    if len(shape) == 1 and len(array) <= NUMBERS_SHOWN:
        return f"[{first}]"
    return f"[{first}, …] ({' × '.join(map(str, shape))} numbers)"


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _for_reading(rows: Table, format: str) -> str:
    """Lay out a table for people. Empty columns are dropped, and what all rows share goes into a caption."""
    from tabulate import tabulate

    beside_a_figure = {f"{c}_{end}" for c in rows[0] if f"{c}_low" in rows[0] for end in ("low", "high", "sd")}
    columns = [c for c in rows[0] if c not in beside_a_figure and c not in ONLY_IN_FILES]
    cells = {column: [figure(row, column) for row in rows] for column in columns}
    remarks = []
    if "winner" in rows[0]:
        cells["vs_winner"] = [
            "winner, recommended" if row.get("recommended") else "winner" if row["winner"] else cell
            for row, cell in zip(rows, cells["vs_winner"], strict=True)
        ]
        if set(cells.pop("recommended", ())) == {"False"}:
            remarks.append(NONE_RECOMMENDED)
    if cells.get("trained_on") == cells.get("data"):
        cells.pop("trained_on", None)
    once = {c: cells.pop(c)[0] for c in SAID_ONCE if len(rows) > 1 and len(set(cells.get(c, ()))) == 1}
    cells = {column: values for column, values in cells.items() if any(values)}

    body = {_escape(column, format): [_escape(v, format) for v in values] for column, values in cells.items()}
    style = {"table": "simple", "markdown": "github", "latex": "latex_raw"}[format]
    table = tabulate(body, headers="keys", tablefmt=style, disable_numparse=True)
    caption = _escape("; ".join(f"{column}: {value}" for column, value in once.items() if value), format)
    separator = "\n% " if format == "latex" else "\n\n"
    return separator.join(filter(None, [table, caption, *remarks]))


def _encodable(value: Any) -> Any:
    """Escape the characters that UTF-8 cannot encode, which a file's name may hold."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _escape(text: str, format: str) -> str:
    """Make text safe to print in a terminal, in Markdown or in LaTeX."""
    # A model's text may hold a terminal's control codes, or break a row.
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)
    if format == "latex":
        return re.sub(r"^([\[*])", r"{\1}", "".join(LATEX.get(character, character) for character in text))
    special = r"[\\`*|<>&~]|\](?=[(\[])|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"
    return re.sub(special, r"\\\g<0>", text) if format == "markdown" else text


def _csv(lines: Iterable[Iterable[Any]]) -> str:
    """Return the lines as CSV, with lists and dictionaries as JSON."""

    def cell(value: Any) -> Any:
        if isinstance(value, bytes):
            return _base64(value)
        value = json.dumps(value, ensure_ascii=False, default=_base64) if isinstance(value, list | dict) else value
        # The apostrophe keeps a spreadsheet from running it as a formula.
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(cell, line) for line in lines)
    return text.getvalue()


@contextmanager
def _parquet_writer(file: BinaryIO, schema: "pa.Schema") -> Iterator[Callable[[Table], None]]:
    """Yield a function that appends rows to a Parquet file, whose footer is written when the block ends."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        yield lambda rows: writer.write_table(pa.Table.from_pylist(rows, schema))


@contextmanager
def _text_writer(put: Callable[[str], Any], columns: Sequence[str], format: str) -> Iterator[Callable[[Table], None]]:
    """Yield a function that passes rows to `put` as text, one line each.

    The heading waits for the first rows, so that an early error prints no table.
    """
    header = [_escape(column, format) for column in columns]
    widths: list[int] = []

    def line(cells: Sequence[str]) -> str:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]
        if format == "markdown":
            return f"| {' | '.join(padded)} |\n"
        return f"{' & '.join(padded)} \\\\\n" if format == "latex" else "  ".join(padded).rstrip() + "\n"

    def write(rows: Table) -> None:
        first = not widths
        cells = [[_escape(figure(row, column), format) for column in columns] for row in rows]
        if first:
            longest = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
            widths.extend(min(max(LEAST_WIDTH, length), MOST_WIDTH) for length in longest)
        if format == "json":
            put(
                ("[\n" if first else ",\n")
                + ",\n".join(json.dumps(row, ensure_ascii=False, default=_base64) for row in rows)
            )
        elif format == "csv":
            put(_csv([*[columns] * first, *(row.values() for row in rows)]))
        else:
            heading = line(header) + line(["-" * width for width in widths])
            if format == "latex":
                heading = f"\\begin{{tabular}}{{{'l' * len(columns)}}}\n\\hline\n{line(header)}\\hline\n"
            put(heading * first + "".join(map(line, cells)))

    try:
        yield write
    finally:
        if widths:
            put({"json": "\n]\n", "latex": "\\hline\n\\end{tabular}\n"}.get(format, ""))
