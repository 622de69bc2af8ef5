"""`halu serve`: the HTTP interface on Ray Serve, with requests gathered into batches."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

from halu.cluster.ray_internals import keep_replica_port_on_loopback
from halu.cluster.resources import Cluster, Resources
from halu.cluster.runtime import connect, worker_errors
from halu.errors import HaluError
from halu.progress import say
from halu.serving.guard import Guard
from halu.store.files import locate
from halu.store.store import Store

TOKEN_VARIABLE = "HALU_TOKEN"
BATCH_SIZE, BATCH_WAIT_SECONDS = 16, 0.01


def serve(load: Callable[[], Guard], host: str, port: int, max_queue: int) -> None:
    """Serve a detector over HTTP until the process is interrupted or terminated.

    `load` makes the guard. It is called once here, so that a bad detector fails early, and once in the Ray Serve
    replica.
    """
    try:
        from halu.serving.http import LOOPBACK_NAMES, build_api
    except ImportError as error:
        raise HaluError(
            f"Serving needs {error.name}. Install halu with its extra: `pip install '.[serve]'`."
        ) from error
    token = os.environ.get(TOKEN_VARIABLE) or None
    if host not in LOOPBACK_NAMES and token is None:
        raise HaluError(f"To listen on {host}, set {TOKEN_VARIABLE} to a secret that clients must send.")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise HaluError(f"halu cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from error
    guard = load()
    about = {"detector": guard.detector.name, "when": guard.setup.when, "threshold": guard.saved.threshold}
    pool = Cluster(Resources(), Store(locate("."))).model_pool(
        guard.setup.model_info.weight_bytes(guard.setup.model.dtype), 1
    )
    connect()
    from ray import serve as ray_serve

    class Replica:
        def __init__(self) -> None:
            keep_replica_port_on_loopback()
            self.guard = load()
            self.guard.engine(self.guard.scoring_depth)

        @ray_serve.batch(max_batch_size=BATCH_SIZE, batch_wait_timeout_s=BATCH_WAIT_SECONDS)
        async def answer(self, actions: list[str], entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
            return await asyncio.to_thread(answer_all, self.guard, actions, entries)

        def __serve_build_asgi_app__(self) -> Any:
            return build_api(self.answer, about, token, max_queue)

    # Ray Serve's own queue would hold a surplus request in silence, where ours refuses it.
    deployment = ray_serve.deployment(
        ray_serve.ingress()(Replica),
        max_ongoing_requests=100 * max_queue,
        ray_actor_options={"num_cpus": pool.cpus, "num_gpus": pool.gpus},
    )
    quiet = {"log_level": "ERROR", "enable_access_log": False}
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    try:
        with worker_errors():
            ray_serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
            ray_serve.run(deployment.bind(), name="halu", logging_config=quiet)
        say(f"Serving {about['detector']} on http://{host}:{port}; its interface is at /docs")
        with contextlib.suppress(KeyboardInterrupt):
            stopped.wait()
    finally:
        ray_serve.delete("halu")


def answer_all(guard: Guard, actions: list[str], entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Answer a batch of requests, each an action and an input, with one call of the guard for each kind of action."""
    results: dict[int, dict[str, Any]] = {}
    for action in set(actions):
        places = [at for at, own in enumerate(actions) if own == action]
        inputs = [entries[at] for at in places]
        try:
            rows = guard.score(inputs) if action == "score" else guard.generate(inputs, action)  # type: ignore[arg-type]
        except HaluError as error:
            rows = [{"error": str(error)}] * len(places)
        results.update(zip(places, rows, strict=True))
    return [results[at] for at in range(len(actions))]
