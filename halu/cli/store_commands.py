"""The commands that look after a store: `ls` and `gc`."""

from typing import Any

from halu.cli.options import add_command
from halu.cli.output import print_notice, print_rows


def add_commands(commands: Any) -> None:
    """Add `ls` and `gc` to argparse's subparsers."""
    add_command(commands, "ls", _ls, "list a store's runs and artifacts")
    add_command(commands, "gc", _gc, "list what no run uses").add_argument(
        "--delete", action="store_true", help="delete what is listed"
    )


def _ls(options: Any) -> None:
    """Print a row for each run and artifact in the store."""
    from halu.store.store import Store
    from halu.store.upkeep import inventory

    print_rows([entry.row for entry in inventory(Store.open(options.store))], options.format)


def _gc(options: Any) -> None:
    """Print what no run uses, and delete it if `--delete` is given."""
    from halu.store import upkeep
    from halu.store.store import Store

    store = Store.open(options.store, write=options.delete)
    entries = upkeep.unused(store)
    print_rows(rows := [entry.row for entry in entries], options.format)
    for entry in entries if options.delete else ():
        entry.delete()
    size = f"{len(rows)} entries, {sum(row['megabytes'] for row in rows):.1f} MB"
    print_notice(f"Deleted {size}." if options.delete else f"No run uses {size}. --delete removes them.")
