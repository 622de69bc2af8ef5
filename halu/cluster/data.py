"""A Ray Data stage: a pool of actors works through an artifact's missing shards."""

import logging
import socket
from collections.abc import Callable, Sequence
from typing import Any

from halu.cluster.resources import Cluster, Pool, unshared
from halu.cluster.runtime import connect, worker_errors
from halu.errors import HaluError
from halu.progress import bar, say
from halu.store.artifact import Artifact
from halu.store.store import Store

Worker = Callable[[int], None]
"""Writes one shard. It is sent to each actor, so it loads its model on first use."""


def run_stage(
    cluster: Cluster,
    title: str,
    outputs: Sequence[tuple[Artifact, Artifact | None]],
    worker: Worker,
    pool: Callable[[int], Pool],
) -> None:
    """Complete artifacts that share one plan. Each is given with the one that it is made from, and after it."""
    first = outputs[0][0]
    todo = sorted({shard for artifact, upstream in outputs for shard in artifact.missing(upstream)})
    if todo:
        if len(todo) == len(first.shards) and (changed := cluster.store.changed_settings(first)):
            say(f"{title}: the store has this with another {', '.join(changed)}")
        _map_shards(cluster.store, title, first, todo, worker, pool(len(todo)))
    for artifact, _ in outputs:
        artifact.finish()


class _Actor:
    def __init__(self, store: Store, worker: Worker) -> None:
        self.store, self.worker = store, worker

    def __call__(self, item: dict[str, Any]) -> dict[str, Any]:
        # A node that joined after the run's own check.
        if not self.store.root.on_s3 and not self.store.artifacts.is_folder():
            raise HaluError(unshared(self.store, socket.gethostname()))
        self.worker(int(item["shard"]))
        return item


def connect_data() -> Any:
    """The `ray.data` module, connected and set up for these stages."""
    connect()
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    # Waiting for a node is not a failure, however long the cloud takes.
    context.wait_for_min_actors_s = context.execution_no_progress_timeout_s = -1
    # These stages pass shard numbers only, so no resource need be set aside for other operators.
    context.op_resource_reservation_enabled = False
    return ray.data


def _map_shards(store: Store, title: str, artifact: Artifact, todo: list[int], worker: Worker, pool: Pool) -> None:
    data = connect_data()
    shards = data.from_items([{"shard": shard} for shard in todo], override_num_blocks=len(todo))
    done = shards.map(
        _Actor,
        fn_constructor_args=(store, worker),
        # A pool of fixed size starts with whichever actors are up. An elastic one drops actors between shards.
        compute=data.ActorPoolStrategy(size=pool.workers, max_tasks_in_flight_per_actor=1),
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
    )
    sizes = [len(ids) for ids in artifact.shards]
    with (
        bar(title, sum(sizes), sum(sizes) - sum(sizes[shard] for shard in todo)) as progress,
        worker_errors(),
    ):
        for block in done.iter_batches(batch_size=None, prefetch_batches=0):
            progress.update(sum(sizes[shard] for shard in block["shard"]))
