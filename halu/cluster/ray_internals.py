"""Every private name of Ray that halu uses. `pyproject.toml` bounds Ray's version, and a test holds each name."""

from collections.abc import Callable
from typing import Any


def keep_nodes_on_loopback() -> None:
    """Make an embedded Ray listen on loopback only, even if the program imported `ray` before halu set its variable."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False


def redirect_worker_output(handler: Callable[[dict[str, Any]], None]) -> None:
    """Give the workers' printed lines to `handler`. Ray can only print them to the driver's streams, or drop them."""
    from ray._private.ray_logging import global_worker_stdstream_dispatcher

    global_worker_stdstream_dispatcher.add_handler("ray_print_logs", handler)


def keep_replica_port_on_loopback() -> None:
    """Bind a Serve replica's gRPC port to loopback. Ray opens it on every interface, and has no setting for it."""
    from ray.serve._private import replica

    bind = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _address: bind(server, "127.0.0.1:0")
