"""The commands that carry out an experiment: `run` and `collect`."""

import re
from typing import Any

from halu.cli.options import add_command
from halu.cli.output import print_results, print_rows


def add_commands(commands: Any) -> None:
    """Add `run` and `collect` to argparse's subparsers."""
    for name, help in (
        ("run", "collect, sweep, test and report"),
        ("collect", "generate outputs, store their states and label them, then stop"),
    ):
        flow = add_command(commands, name, _run, help)
        flow.add_argument(
            "words",
            nargs="*",
            metavar="[EXPERIMENT] KEY=VALUE",
            help="a preset or a YAML file ($HALU_EXPERIMENT, else demo), and changes to it",
        )
        flow.add_argument("--dry-run", action="store_true", help="show the stages and what they need; load no weights")
        flow.add_argument("--verbose", action="store_true", help="also print Ray's and the workers' logs")


def _run(options: Any) -> None:
    """Carry out `halu run` or `halu collect`. The first word names the experiment, unless it is a `KEY=VALUE`."""
    from halu.config.experiment import load_experiment
    from halu.pipeline.run import run_experiment
    from halu.report.results import result_rows, summary_rows
    from halu.store.store import Store

    words = options.words
    named = words and not re.match(r"[\w.]+=", words[0])
    experiment = load_experiment(words[0] if named else None, words[1:] if named else words)
    store = Store.open(options.store, write=True)
    if options.dry_run:
        from halu.pipeline.dry_run import stages

        print_rows(stages(experiment, store), options.format)
    elif options.name_of_command == "collect":
        print_rows(
            summary_rows(run_experiment(experiment, store, collect_only=True, verbose=options.verbose)), options.format
        )
    else:
        run = run_experiment(experiment, store, verbose=options.verbose)
        print_results(run, result_rows(store, run), options.format)
