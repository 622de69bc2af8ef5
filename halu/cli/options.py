"""The options that several commands share."""

import argparse
from collections.abc import Callable
from typing import Any

FORMATS = ("table", "csv", "json", "markdown", "latex", "parquet")


def add_command(
    commands: Any, name: str, function: Callable[[Any], None], help: str, store: bool = True, table: bool = True
) -> argparse.ArgumentParser:
    """Add a command to argparse's subparsers, and return its parser.

    `function` carries the command out, given the parsed options. `store` adds `--store`, and `table` adds `--format`.
    """
    parser = commands.add_parser(name, help=help, description=help)
    parser.set_defaults(command=function, name_of_command=name)
    if store:
        parser.add_argument("--store", metavar="URI", help="a folder or s3:// URI ($HALU_STORE, else ./halu-store)")
    if table:
        parser.add_argument("--format", choices=FORMATS, default="table", help="how to print the rows (table)")
    return parser
