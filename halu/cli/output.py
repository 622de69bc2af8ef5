"""What the commands print: tables on standard output, and notices on standard error."""

import sys
from typing import Any

from halu.errors import HaluError


def print_rows(rows: list[dict[str, Any]], format: str) -> None:
    """Write the rows to standard output in one of `FORMATS`."""
    from halu.report.formats import render

    check_printable(format)
    sys.stdout.buffer.write(render(rows, format))
    sys.stdout.flush()


def check_printable(format: str) -> None:
    """Refuse to write Parquet to a terminal."""
    if format == "parquet" and sys.stdout.isatty():
        raise HaluError("Parquet is not text, so it cannot be shown here. Send it to a file with > FILE.")


def print_notice(message: str) -> None:
    """Print a message on standard error, so that standard output holds only the table."""
    print(message, file=sys.stderr)
