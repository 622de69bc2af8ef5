"""The command line. Each command imports what it needs, so that `--help` and `halu chair` start at once."""

import argparse
import os
import sys
from collections.abc import Sequence

from halu import __version__
from halu.cli import chair_command, deploy_commands, result_commands, run_commands, store_commands
from halu.cli.options import FORMATS
from halu.cli.output import print_notice
from halu.errors import HaluError

__all__ = ["FORMATS", "main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` or `sys.argv` gives, and return its exit status.

    A problem that the user can mend is printed as one message, without a traceback.
    """
    parser, commands = _parser()
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments and arguments[0] in commands:
        # Settings may come before, between and after the options.
        options = commands[arguments[0]].parse_intermixed_args(arguments[1:])
    else:
        options = parser.parse_args(arguments)
    try:
        options.command(options)
        sys.stdout.flush()
    except HaluError as error:
        print(f"halu: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resumes = options.name_of_command in ("run", "collect")
        print_notice("\nhalu: interrupted." + " The same command goes on from what is finished." * resumes)
        return 130
    except BrokenPipeError:
        _drop_output()
    except OSError as error:
        print_notice(f"halu: {_explain_os_error(error)}")
        _drop_unwritable_output()
        return 1
    return 0


def _explain_os_error(error: OSError) -> str:
    """Return a message for a failure of the file system, with what to check."""
    place = f"cannot use {error.filename}" if error.filename else "reading or writing failed"
    cause = (error.strerror or str(error)).rstrip(".")
    return f"{place}: {cause}. Check the path, its permissions and the free space, then run the command again."


def _drop_output() -> None:
    """Send standard output to the null device, so that Python's last flush cannot fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _drop_unwritable_output() -> None:
    """Discard standard output if it cannot be written, or Python would report a full disk again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        _drop_output()


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the top-level parser, and each command's own parser by its name."""
    parser = argparse.ArgumentParser("halu", description="Catch a model's hallucinations from its hidden states.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run_commands, result_commands, deploy_commands, chair_command, store_commands):
        module.add_commands(commands)
    return parser, commands.choices
