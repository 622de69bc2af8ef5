"""What the commands print: tables on standard output, and notices on standard error."""

import sys
from typing import TYPE_CHECKING, Any

from halu.errors import HaluError

if TYPE_CHECKING:
    from halu.store.run_record import RunRecord


def print_rows(rows: list[dict[str, Any]], format: str) -> None:
    """Write the rows to standard output in one of `FORMATS`."""
    from halu.report.formats import render

    check_printable(format)
    sys.stdout.buffer.write(render(rows, format))
    sys.stdout.flush()


def print_tables(tables: dict[str, list[dict[str, Any]]], format: str) -> None:
    """Write each table under its title to standard output, in one of `READING_FORMATS`."""
    from halu.report.formats import render_titled

    sys.stdout.buffer.write(render_titled(tables, format))
    sys.stdout.flush()


def print_results(run: "RunRecord", rows: list[dict[str, Any]], format: str, trials: bool = False) -> None:
    """Write a run's results or trials: as one table in a format for files, and as titled tables for reading."""
    from halu.report.formats import READING_FORMATS
    from halu.report.reading_tables import result_tables, trial_tables

    if format in READING_FORMATS:
        print_tables(trial_tables(rows) if trials else result_tables(run, rows), format)
    else:
        print_rows(rows, format)


def check_printable(format: str) -> None:
    """Refuse to write Parquet to a terminal."""
    if format == "parquet" and sys.stdout.isatty():
        raise HaluError("Parquet is not text, so it cannot be shown here. Send it to a file with > FILE.")


def print_notice(message: str) -> None:
    """Print a message on standard error, so that standard output holds only the table."""
    print(message, file=sys.stderr)
