"""Every private name of Ray that halu uses. `pyproject.toml` bounds Ray's version, and a test holds each name."""

from collections.abc import Callable
from typing import Any


def keep_nodes_on_loopback() -> None:
    """Make an embedded Ray listen on loopback only, even if the program imported `ray` before halu set its variable."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False


def redirect_worker_output(handler: Callable[[str, str], None]) -> None:
    """Give `handler` the source and text of each line that a worker prints.

    Ray itself can only print those lines to the driver's streams, or drop them.
    """
    from ray._private.ray_logging import global_worker_stdstream_dispatcher as dispatcher
    from ray._private.worker import filter_autoscaler_events

    def forward(batch: dict[str, Any]) -> None:
        name, pid = batch.get("actor_name") or batch.get("task_name"), batch.get("pid")
        # The autoscaler prints its whole status every few seconds. Only its events are news.
        for line in filter_autoscaler_events(batch["lines"]) if pid == "autoscaler" else batch["lines"]:
            handler(f"{name}, pid {pid}" if name else str(pid), line)

    dispatcher.remove_handler("ray_print_logs")
    dispatcher.add_handler("ray_print_logs", forward)


def keep_replica_port_on_loopback() -> None:
    """Bind a Serve replica's gRPC port to loopback. Ray opens it on every interface, and has no setting for it."""
    from ray.serve._private import replica

    bind = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _address: bind(server, "127.0.0.1:0")
