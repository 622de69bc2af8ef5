"""Tables as text. Files get every column; tables for reading fold each interval into its figure."""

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

ONLY_IN_FILES = ("settings", "n_validation", "n_test_hallucinated", "tpr_at_5", "winner")
SAID_ONCE = ("model", "data", "trained_on", "train_labels", "n_train", "n_test", "labels", "note")
LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
# A streamed table's widths are set by its first rows, and later ones may be longer.
LEAST_WIDTH, MOST_WIDTH = 7, 80


def render(rows: Table, format: str) -> bytes:
    if format == "json":
        return (json.dumps(rows, indent=1, ensure_ascii=False) + "\n").encode()
    if format == "parquet":
        return _parquet(rows)
    if format == "csv":
        return _csv([rows[0], *(row.values() for row in rows)] if rows else []).encode()
    return (_for_reading(rows, format) + "\n").encode() if rows else b""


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
    """A cell for reading: `0.712 [0.650, 0.771]` where the row has an interval."""
    value = row.get(column)
    if row.get(f"{column}_low") is not None:
        digits = 4 if column.endswith("mse") else 3
        return f"{value:.{digits}f} [{row[f'{column}_low']:.{digits}f}, {row[f'{column}_high']:.{digits}f}]"
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 0.01 else f"{value:.3f}" if abs(value) < 10 else f"{value:.0f}"
    if isinstance(value, list):
        return "; ".join(str(item.get("category")) if isinstance(item, dict) else str(item) for item in value)
    return "" if value is None else str(value)


def _for_reading(rows: Table, format: str) -> str:
    from tabulate import tabulate

    columns = [c for c in rows[0] if not c.endswith(("_low", "_high")) and c not in ONLY_IN_FILES]
    cells = {column: [figure(row, column) for row in rows] for column in columns}
    if "winner" in rows[0]:
        cells["vs_winner"] = [
            "winner" if row["winner"] else cell for row, cell in zip(rows, cells["vs_winner"], strict=True)
        ]
    if cells.get("trained_on") == cells.get("data"):
        cells.pop("trained_on", None)
    once = {c: cells.pop(c)[0] for c in SAID_ONCE if len(rows) > 1 and len(set(cells.get(c, ()))) == 1}
    cells = {column: values for column, values in cells.items() if any(values)}

    body = {_escape(column, format): [_escape(v, format) for v in values] for column, values in cells.items()}
    style = {"table": "simple", "markdown": "github", "latex": "latex_raw"}[format]
    table = tabulate(body, headers="keys", tablefmt=style, disable_numparse=True)
    caption = _escape("; ".join(f"{column}: {value}" for column, value in once.items() if value), format)
    return f"{table}\n{'% ' if format == 'latex' else chr(10)}{caption}" if caption else table


def _encodable(value: Any) -> Any:
    """A file's name may hold bytes that are not UTF-8."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _escape(text: str, format: str) -> str:
    # A model's text may hold a terminal's control codes, or break a row.
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)
    if format == "latex":
        return re.sub(r"^([\[*])", r"{\1}", "".join(LATEX.get(character, character) for character in text))
    special = r"[\\`*|<>&~]|\](?=[(\[])|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"
    return re.sub(special, r"\\\g<0>", text) if format == "markdown" else text


def _csv(lines: Iterable[Iterable[Any]]) -> str:
    def cell(value: Any) -> Any:
        value = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        # The apostrophe keeps a spreadsheet from running it as a formula.
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(cell, line) for line in lines)
    return text.getvalue()


def _parquet(rows: Table) -> bytes:
    import pyarrow as pa

    from halu.store.parquet import to_parquet

    return to_parquet(pa.Table.from_pylist(rows))


@contextmanager
def _parquet_writer(file: BinaryIO, schema: "pa.Schema") -> Iterator[Callable[[Table], None]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        yield lambda rows: writer.write_table(pa.Table.from_pylist(rows, schema))


@contextmanager
def _text_writer(put: Callable[[str], Any], columns: Sequence[str], format: str) -> Iterator[Callable[[Table], None]]:
    """A row takes one line. The heading waits for the first rows, so that an early error prints no table."""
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
            put(("[\n" if first else ",\n") + ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows))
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
