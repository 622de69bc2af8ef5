"""Reaching Ray: the cluster that this job runs on, or an embedded one that listens on loopback only."""

import atexit
import logging
import os
import re
import secrets
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from halu.cluster import ray_internals
from halu.cluster.logs import capture_logger, captured_stdout, log_worker_output
from halu.errors import HaluError

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # `ray.train.report` waits until the last report has been collected, which by default happens every 2 seconds.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}
# Without this, Ray shows all of a node's GPUs to a worker that reserved none. Each worker reads it for itself.
WORKER_SETTINGS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
# A job's own settings, which the nodes of a cluster do not have. Credentials are not among them.
FORWARDED = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION", "HF_HUB_OFFLINE")

embedded = False
"""Whether this process has started a Ray of its own."""


def is_attached() -> bool:
    """Return whether there is a running Ray to attach to. `ray job submit` sets RAY_ADDRESS too."""
    started = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return started or os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def connect() -> Any:
    """Attach to Ray or start it, and return the `ray` module.

    Import Ray only through this function, since Ray reads its settings when it is imported.
    """
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    global embedded
    if not is_attached():
        embedded = True
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    import ray

    if ray.is_initialized():
        return ray
    warnings.filterwarnings("ignore", module=r"ray\.")
    if embedded:
        ray_internals.keep_nodes_on_loopback()
        for_workers = {"env_vars": WORKER_SETTINGS | {"HOME": str(Path.home())}}
        with _home_that_knows_no_cloud():
            _init_quietly(ray, address="local", include_dashboard=False, runtime_env=for_workers)
        return ray
    inherited = os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "")
    settings = WORKER_SETTINGS | {name: os.environ[name] for name in FORWARDED if name in os.environ}
    settings = {name: value for name, value in settings.items() if name not in inherited}
    try:
        # Ray itself would retry a closed port for many minutes, and say nothing.
        if direct := re.fullmatch(r"([\w.-]+):(\d+)", os.environ["RAY_ADDRESS"]):
            socket.create_connection((direct[1], int(direct[2])), timeout=30).close()
        _init_quietly(ray, runtime_env={"env_vars": settings})
    except OSError as error:
        raise HaluError(f"Cannot reach Ray at {os.environ['RAY_ADDRESS']}: {error}. Check RAY_ADDRESS.") from error
    return ray


def _init_quietly(ray: Any, **options: Any) -> None:
    """Call `ray.init`, and send Ray's and its workers' logs to `WORKER_LOG`."""
    # Until the redirection is in place, Ray prints a worker's lines to standard output, which is for data.
    with _core_silenced(), captured_stdout():
        ray.init(logging_level=logging.ERROR, **options)
        capture_logger("ray")
        ray_internals.redirect_worker_output(log_worker_output)


@contextmanager
def worker_errors() -> Iterator[None]:
    """Return a context in which a HaluError from a worker is raised as itself, without Ray's wrappers."""
    try:
        yield
    except Exception as error:
        causes: list[BaseException] = [error]
        while (cause := getattr(causes[-1], "cause", None) or causes[-1].__cause__) and cause not in causes:
            causes.append(cause)
        for cause in reversed(causes):
            if isinstance(cause, HaluError):
                raise HaluError(str(cause)) from None
        raise


@contextmanager
def _core_silenced() -> Iterator[None]:
    """Start Ray with its C++ logging off, which otherwise prints a harmless error for every actor pool.

    Ray announces that setting on the process's own streams, so those are closed off for the moment too.
    """
    if "RAY_BACKEND_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["RAY_BACKEND_LOG_LEVEL"] = "fatal"
    streams = {number: os.dup(number) for number in (1, 2)}
    try:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            for number in streams:
                os.dup2(nowhere.fileno(), number)
        yield
    finally:
        del os.environ["RAY_BACKEND_LOG_LEVEL"]
        for number, stream in streams.items():
            os.dup2(stream, number)
            os.close(stream)


@contextmanager
def _home_that_knows_no_cloud() -> Iterator[None]:
    """Start Ray with a temporary HOME that holds an empty `ray_bootstrap_config.yaml`.

    Without that file, Ray's dashboard process asks the cloud metadata addresses what it is running on.
    """
    home, real = tempfile.TemporaryDirectory(prefix="halu-ray-"), str(Path.home())
    atexit.register(home.cleanup)
    (Path(home.name) / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = home.name
    try:
        yield
    finally:
        os.environ["HOME"] = real
