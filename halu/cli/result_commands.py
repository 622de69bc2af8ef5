"""The commands that show what a run found: `results`, `table` and `report`."""

import sys
from typing import Any

from halu.cli.options import add_command
from halu.cli.output import check_printable, print_notice, print_results, print_tables
from halu.errors import HaluError


def add_commands(commands: Any) -> None:
    """Add `results`, `table` and `report` to argparse's subparsers."""
    results = add_command(commands, "results", _results, "print each detector's test figures")
    results.add_argument("name")
    which = results.add_mutually_exclusive_group()
    which.add_argument("--trials", action="store_true", help="every trial, on the validation rows")
    which.add_argument("--grid", action="store_true", help="HALP's layer-by-tap grid, which chooses nothing")
    which.add_argument("--paper", action="store_true", help="the same figures, laid out as the papers' tables")
    results.add_argument("--latest", action="store_true", help="show the latest attempt, even if it is unfinished")

    table = add_command(commands, "table", _table, "print a run's examples with their outputs, labels and split")
    table.add_argument("name")
    table.add_argument(
        "--taps", nargs="+", default=[], metavar="COLUMN", help="stored columns to add, such as query_15"
    )

    report = add_command(commands, "report", _report, "write a run's report as one HTML page", table=False)
    report.add_argument("name")
    report.add_argument("--out", metavar="FILE", help="NAME.html by default")
    report.add_argument("--figures", metavar="DIR", help="also write each figure there, as SVG and PDF")


def _results(options: Any) -> None:
    """Print a run's results, and say if they are unfinished or if there is a later attempt."""
    from halu.report.formats import READING_FORMATS
    from halu.report.paper import paper_tables
    from halu.report.results import result_rows
    from halu.store.runs import read_run
    from halu.store.store import Store

    store = Store.open(options.store)
    run, latest = (read_run(store, options.name, latest) for latest in (options.latest, True))
    rows = result_rows(store, run, options.trials, options.grid)
    if run.state != "complete":
        print_notice(f"{options.name} is not finished ({run.state}): these are its results so far.")
    elif latest.state != "complete":
        print_notice(f"These are the last finished results. --latest shows a later attempt ({latest.state}).")
    if not options.paper:
        print_results(run, rows, options.format, options.trials)
        return
    if options.format not in READING_FORMATS:
        raise HaluError("--paper needs the format table, markdown or latex. For the numbers in a file, use --grid.")
    print_tables(paper_tables(run), options.format)


def _table(options: Any) -> None:
    """Print a row for each of a run's examples."""
    from halu.report.example_table import example_table
    from halu.report.formats import render_arrow
    from halu.store.runs import read_run
    from halu.store.store import Store

    check_printable(options.format)
    store = Store.open(options.store)
    table = example_table(store, read_run(store, options.name), options.taps)
    sys.stdout.buffer.write(render_arrow(table, options.format))


def _report(options: Any) -> None:
    """Write a run's HTML report, and its figures if asked, and print where the report is."""
    from halu.report.figures import save_figures
    from halu.report.page import render_page
    from halu.store.files import locate
    from halu.store.runs import read_run
    from halu.store.store import Store

    store = Store.open(options.store)
    run, out = read_run(store, options.name), locate(options.out or f"{options.name}.html")
    out.write(render_page(store, run).encode())
    if options.figures:
        save_figures(store, run, locate(options.figures))
    print(out)
