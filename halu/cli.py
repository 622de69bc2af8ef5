"""The command line. Each command imports what it needs, so that `--help` and `halu chair` start at once."""

import argparse
import contextlib
import functools
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from halu import __version__
from halu.errors import HaluError

if TYPE_CHECKING:
    from halu.store.run_record import RunRecord

FORMATS = ("table", "csv", "json", "markdown", "latex", "parquet")


def main(arguments: Sequence[str] | None = None) -> int:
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
        _say("\nhalu: interrupted." + " The same command goes on from what is finished." * resumes)
        return 130
    except BrokenPipeError:
        _drop_output()
    except OSError as error:
        _say(f"halu: {_os_failure(error)}")
        _drop_unwritable_output()
        return 1
    return 0


def _os_failure(error: OSError) -> str:
    place = f"cannot use {error.filename}" if error.filename else "reading or writing failed"
    cause = (error.strerror or str(error)).rstrip(".")
    return f"{place}: {cause}. Check the path, its permissions and the free space, then run the command again."


def _drop_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _drop_unwritable_output() -> None:
    """Python flushes standard output as it exits, and would report a full disk a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        _drop_output()


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser("halu", description="Catch a model's hallucinations from its hidden states.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Callable[[Any], None], help: str, store: bool = True, table: bool = True) -> Any:
        added = commands.add_parser(name, help=help, description=help)
        added.set_defaults(command=function, name_of_command=name)
        if store:
            added.add_argument("--store", metavar="URI", help="a folder or s3:// URI ($HALU_STORE, else ./halu-store)")
        if table:
            added.add_argument("--format", choices=FORMATS, default="table")
        return added

    for name, help in (
        ("run", "collect, sweep, test and report"),
        ("collect", "generate, tap and label, then stop"),
    ):
        flow = command(name, _run, help)
        flow.add_argument(
            "words",
            nargs="*",
            metavar="[EXPERIMENT] KEY=VALUE",
            help="a preset or a YAML file ($HALU_EXPERIMENT, else demo), and changes to it",
        )
        flow.add_argument("--dry-run", action="store_true", help="show the stages and what they need; load no weights")
        flow.add_argument("--verbose", action="store_true", help="also print Ray's and the workers' logs")

    results = command("results", _results, "print a run's finalists")
    results.add_argument("name")
    which = results.add_mutually_exclusive_group()
    which.add_argument("--trials", action="store_true", help="every trial, on the validation rows")
    which.add_argument("--grid", action="store_true", help="HALP's layer-by-tap grid, which chooses nothing")
    which.add_argument("--paper", action="store_true", help="the same figures, laid out as the papers' tables")
    results.add_argument("--latest", action="store_true", help="an unfinished attempt, though an earlier one finished")

    table = command("table", _table, "print a run's examples with their outputs, labels and split")
    table.add_argument("name")
    table.add_argument(
        "--taps", nargs="+", default=[], metavar="COLUMN", help="stored columns to add, such as query_15"
    )

    report = command("report", _report, "write a run's report as one HTML page", table=False)
    report.add_argument("name")
    report.add_argument("--out", metavar="FILE", help="NAME.html by default")
    report.add_argument("--figures", metavar="DIR", help="also write each figure there, as SVG and PDF")

    export = command("export", _export, "write a detector to deploy; the winner by default")
    export.add_argument("name")
    export.add_argument("--out", metavar="DIR", required=True)
    export.add_argument("--when", choices=("before", "after"))
    for narrowing in ("--detector", "--model", "--data"):
        export.add_argument(narrowing)
    export.add_argument("--promise", help="sets the threshold: false-alarms=10%%, catch=90%% or passed=5%%")
    export.add_argument("--confidence", type=float, default=0.9, help="that the promise holds (0.9)")

    score = command("score", _score, "give the risk of images, folders or a table", store=False)
    serve = command("serve", _serve, "serve a detector over HTTP", store=False, table=False)
    for deployed in (score, serve):
        deployed.add_argument("detector", help="what `halu export` wrote")
        deployed.add_argument("--model", help="where the detector's model lies now, if it has moved")
        deployed.add_argument("--code", metavar="FILE.py:CLASS", help="the class of a detector of your own")
        deployed.add_argument("--trust-remote-code", action="store_true", help="let the model run its own code")
    score.add_argument("inputs", nargs="+", metavar="INPUT")
    score.add_argument(
        "--columns",
        action="append",
        default=[],
        metavar="NAME=COLUMN,...",
        help="the table's own names for halu's columns, such as output=response,question=prompt",
    )
    serve.add_argument("--host", default="127.0.0.1", help="any but loopback needs $HALU_TOKEN")
    serve.add_argument("--port", type=int, default=8000)
    serve.add_argument("--max-queue", type=int, default=128, help="requests past this are refused (128)")

    chair = command("chair", _chair, "score captions with CHAIR", store=False)
    chair.add_argument("captions", help="a table with `caption` and `objects`, or COCO results")
    chair.add_argument("--annotations", help="COCO's instances file or its folder, for COCO results")
    chair.add_argument("--vocabulary", help="a synonyms.txt, in place of COCO's categories")

    command("ls", _ls, "list a store's runs and artifacts")
    command("gc", _gc, "list what no run uses").add_argument("--delete", action="store_true", help="and delete it")
    return parser, commands.choices


def _print(rows: list[dict[str, Any]], format: str) -> None:
    from halu.report.formats import render

    _check_printable(format)
    sys.stdout.buffer.write(render(rows, format))
    sys.stdout.flush()


def _check_printable(format: str) -> None:
    if format == "parquet" and sys.stdout.isatty():
        raise HaluError("Parquet is not text: send it to a file with > FILE")


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _run(options: Any) -> None:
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

        _print(stages(experiment, store), options.format)
    elif options.name_of_command == "collect":
        _print(
            summary_rows(run_experiment(experiment, store, collect_only=True, verbose=options.verbose)), options.format
        )
    else:
        _print(result_rows(store, run_experiment(experiment, store, verbose=options.verbose)), options.format)


def _results(options: Any) -> None:
    from halu.report.paper import paper_tables
    from halu.report.results import result_rows
    from halu.store.runs import read_run
    from halu.store.store import Store

    store = Store.open(options.store)
    run, latest = (read_run(store, options.name, latest) for latest in (options.latest, True))
    rows = result_rows(store, run, options.trials, options.grid)
    if run.state != "complete" and not rows:
        raise HaluError(_no_results(run))
    if run.state != "complete":
        _say(f"{options.name} is not finished ({run.state}): these are its results so far.")
    elif latest.state != "complete":
        _say(f"These are the last finished results. --latest shows a later attempt ({latest.state}).")
    if not options.paper:
        _print(rows, options.format)
        return
    if options.format not in ("table", "markdown", "latex"):
        raise HaluError("--paper is for reading: its formats are table, markdown and latex. --grid has the numbers")
    for title, rows in paper_tables(run).items():
        print(f"{'% ' * (options.format == 'latex')}{title}\n", flush=True)
        _print(rows, options.format)
        print(flush=True)


def _no_results(run: "RunRecord") -> str:
    name = f'Run "{run.name}"'
    if run.state == "collected":
        return f"{name} was only collected, so it has no results. Run `halu run` with the same experiment to get them."
    return (
        f"{name} has no such results yet: it is still {run.state}, or it failed or was stopped at that stage. "
        "Unless it is still running, run the same `halu run` again, which keeps finished work and shows any error."
    )


def _table(options: Any) -> None:
    from halu.report.example_table import example_table
    from halu.store.parquet import to_parquet
    from halu.store.runs import read_run
    from halu.store.store import Store

    _check_printable(options.format)
    store = Store.open(options.store)
    table = example_table(store, read_run(store, options.name), options.taps)
    if options.format == "parquet":
        sys.stdout.buffer.write(to_parquet(table))
    else:
        _print(table.to_pylist(), options.format)


def _report(options: Any) -> None:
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


def _export(options: Any) -> None:
    from halu.api import export

    names = ("name", "out", "store", "detector", "when", "model", "data", "promise", "confidence")
    _print([export(**{name: getattr(options, name) for name in names})], options.format)


def _loader(options: Any) -> Callable[[], Any]:
    from halu.api import load
    from halu.store.files import locate

    settings = {name: getattr(options, name) for name in ("model", "code", "trust_remote_code")}
    return functools.partial(load, locate(options.detector).uri, **settings)


def _score(options: Any) -> None:
    from tqdm import tqdm

    from halu.report.formats import streaming

    columns = {name: column for text in options.columns for name, column in _parse_columns(text).items()}
    _check_printable(options.format)
    guard = _loader(options)()
    if "model-labelled" in guard.saved.labels:
        _say(f"This detector's labels: {guard.saved.labels}")
    clear_bar: Any = tqdm.external_write_mode if sys.stdout.isatty() else contextlib.nullcontext
    total, failed, first_failure = 0, 0, ""
    try:
        with (
            _unwinding_on_sigterm(),
            streaming(sys.stdout.buffer, guard.schema, options.format) as write,
            contextlib.closing(guard.stream(options.inputs, columns)) as batches,
        ):
            for rows in batches:
                with clear_bar():
                    write(rows)
                failures = [f"{row['id']}: {row['error']}" for row in rows if "error" in row]
                total, failed = total + len(rows), failed + len(failures)
                first_failure = first_failure or next(iter(failures), "")
    except HaluError as error:
        # The readers name the setting as an experiment has it.
        raise HaluError(
            re.sub(r"\bdata\.columns(\.(?=\w))?", lambda m: "--columns" + " " * bool(m[1]), str(error))
        ) from None
    if failed:
        raise HaluError(f"{failed} of {total} inputs have no risk. The first, {first_failure}")


def _parse_columns(text: str) -> dict[str, str | None]:
    """Read `output=response,question=prompt` or `{output: response}`. The column `null` is none."""
    import yaml

    pairs: Any = None
    if text.lstrip().startswith("{"):
        with contextlib.suppress(yaml.YAMLError, RecursionError):
            # This loader builds only text, so a column called `no` or `1` keeps its name.
            pairs = yaml.load(text, yaml.BaseLoader)
    elif re.match(r"\s*\w+\s*=", text):
        pairs = dict(pair.split("=", 1) for pair in re.split(r",(?=\s*\w+\s*=)", text))
    if not isinstance(pairs, dict) or not all(isinstance(column, str) for column in pairs.values()):
        raise HaluError(
            f"--columns cannot be {text!r}. Give halu's name, then the table's: "
            "--columns output=response,question=prompt"
        )
    return {name.strip(): None if column.strip() == "null" else column.strip() for name, column in pairs.items()}


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Let `kill` and `timeout` end the block as an exception does, so that what it was writing is closed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


def _serve(options: Any) -> None:
    from halu.serving.server import serve

    serve(_loader(options), options.host, options.port, options.max_queue)


def _chair(options: Any) -> None:
    from halu.datasets.captions import read_captions
    from halu.labels.chair import score_caption, summarise
    from halu.labels.vocabulary import Vocabulary, read_synonyms
    from halu.store.files import locate

    vocabulary = Vocabulary.of(read_synonyms(options.vocabulary))
    examples = read_captions(locate(options.captions), options.annotations and locate(options.annotations))
    captions, scores = [example.output or "" for example in examples], []
    for example, caption in zip(examples, captions, strict=True):
        try:
            scores.append(score_caption(caption, example.objects or (), vocabulary, example.captions))
        except HaluError as error:
            raise HaluError(f"{options.captions}, caption {example.id}: {error}") from None
    summary = {"captions": len(scores)} | summarise(scores, captions)
    if options.format in ("table", "markdown", "latex"):
        _print([summary], options.format)
        return
    _say(", ".join(f"{name} {value:.6g}" for name, value in summary.items()))
    rows = [
        {
            "id": example.id,
            "mentions": [mention.category for mention in score.mentions],
            "hallucinated": [mention.category for mention in score.hallucinated],
            "chair_i": score.chair_i,
            "spans": [(mention.start, mention.end) for mention in score.mentions],
        }
        for example, score in zip(examples, scores, strict=True)
    ]
    _print(rows, options.format)


def _ls(options: Any) -> None:
    from halu.store.store import Store
    from halu.store.upkeep import inventory

    _print([entry.row for entry in inventory(Store.open(options.store))], options.format)


def _gc(options: Any) -> None:
    from halu.store import upkeep
    from halu.store.store import Store

    store = Store.open(options.store, write=options.delete)
    entries = upkeep.unused(store)
    _print(rows := [entry.row for entry in entries], options.format)
    for entry in entries if options.delete else ():
        entry.delete()
    size = f"{len(rows)} entries, {sum(row['megabytes'] for row in rows):.1f} MB"
    _say(f"Deleted {size}." if options.delete else f"No run uses {size}. --delete removes them.")
