"""The commands that deploy a detector: `export`, `score` and `serve`."""

import contextlib
import functools
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from halu.cli.options import add_command
from halu.cli.output import check_printable, print_notice, print_rows
from halu.errors import HaluError


def add_commands(commands: Any) -> None:
    """Add `export`, `score` and `serve` to argparse's subparsers."""
    export = add_command(commands, "export", _export, "write a detector to deploy; the recommended one by default")
    export.add_argument("name")
    export.add_argument("--out", metavar="DIR", required=True)
    export.add_argument("--when", choices=("before", "after"), help="take one that scores before or after generation")
    export.add_argument("--detector", help="take this detector, even if it has not beaten chance")
    export.add_argument("--model", help="which model's detector to take, if the run has several")
    export.add_argument("--data", help="which data set's detector to take, if the run has several")
    export.add_argument("--promise", help="sets the threshold: false-alarms=10%%, catch=90%% or passed=5%%")
    export.add_argument("--confidence", type=float, default=0.9, help="the chance that the promise holds (0.9)")

    score = add_command(commands, "score", _score, "give the risk of images, folders or a table", store=False)
    serve = add_command(commands, "serve", _serve, "serve a detector over HTTP", store=False, table=False)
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
    serve.add_argument("--host", default="127.0.0.1", help="any address but loopback needs $HALU_TOKEN")
    serve.add_argument("--port", type=int, default=8000)
    serve.add_argument("--max-queue", type=int, default=128, help="requests past this are refused (128)")


def _export(options: Any) -> None:
    """Export a detector, and print a row that describes it."""
    from halu.api import export

    names = ("name", "out", "store", "detector", "when", "model", "data", "promise", "confidence")
    print_rows([export(**{name: getattr(options, name) for name in names})], options.format)


def _guard_loader(options: Any) -> Callable[[], Any]:
    """Return a function that loads the detector named in `options`. It can be pickled for a Ray Serve replica."""
    from halu.api import load
    from halu.store.files import locate

    settings = {name: getattr(options, name) for name in ("model", "code", "trust_remote_code")}
    return functools.partial(load, locate(options.detector).uri, **settings)


def _score(options: Any) -> None:
    """Print each input's risk as it is scored. If any input is bad, raise HaluError after the last row."""
    from tqdm import tqdm

    from halu.report.formats import streaming

    columns = {name: column for text in options.columns for name, column in _parse_columns(text).items()}
    check_printable(options.format)
    guard = _guard_loader(options)()
    if "model-labelled" in guard.saved.labels:
        print_notice(f"This detector's labels: {guard.saved.labels}")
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
    """Read `--columns`, as `output=response,question=prompt` or `{output: response}`. `null` becomes None."""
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
    """Serve a detector over HTTP until interrupted."""
    from halu.serving.server import serve

    serve(_guard_loader(options), options.host, options.port, options.max_queue)
