"""Spreading a stage's work over Ray: a pool of actors on Ray Data, or plain tasks where no model is loaded."""

import itertools
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from halu.cluster.logs import capture_logger
from halu.cluster.resources import Cluster, Pool, unshared_store_message
from halu.cluster.runtime import connect, worker_errors
from halu.errors import HaluError
from halu.progress import bar
from halu.store.store import Store

Report = Callable[[int], Any]
"""Is told how many more rows have finished."""
Work = Callable[[int, int, Report], None]
"""Computes and stores the rows from a start up to a stop."""

FILES_PER_TASK = 32
# Up to this many files, threads of the driver are done before Ray's workers have started.
MOST_FILES_IN_DRIVER = 512
RETRIES = 3


def connect_data() -> Any:
    """Return the `ray.data` module, connected and set up for halu's stages."""
    connect()
    import ray.data

    capture_logger("ray.data")
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    # Waiting for a node is not a failure, however long the cloud takes.
    context.wait_for_min_actors_s = context.execution_no_progress_timeout_s = -1
    # The stages pass only ranges of rows along, so no resource need be set aside for other operators.
    context.op_resource_reservation_enabled = False
    return ray.data


def run_tasks(store: Store, work: Work, tasks: Sequence[tuple[int, int]], pool: Pool | None, report: Report) -> None:
    """Run `work` on each range of rows, on a pool of actors that each get one copy of it. With no pool, run it here."""
    if pool is None:
        for start, stop in tasks:
            work(start, stop, report)
        return
    data = connect_data()
    ranges = data.from_items([{"start": start, "stop": stop} for start, stop in tasks], override_num_blocks=len(tasks))
    with _reports_from_workers(report) as remote_report, worker_errors():
        done = ranges.map(
            _Actor,
            fn_constructor_args=(store, work, remote_report),
            # A pool of fixed size starts with whichever actors are up. An elastic one drops actors between tasks.
            compute=data.ActorPoolStrategy(size=pool.workers, max_tasks_in_flight_per_actor=1),
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
        )
        for _ in done.iter_batches(batch_size=None, prefetch_batches=0):
            pass


def run_functions(jobs: Sequence[tuple[Callable[[], Any], Pool]]) -> Iterator[Any]:
    """Run each function as a Ray task with one worker's resources, and yield the results as they come."""
    if not jobs:
        return
    ray = connect()
    # Ray ends a worker after a GPU task only if `ray.remote` itself is given the GPUs, not `options`. A worker that
    # lived on would keep its CUDA context, and run its next task on that GPU whichever one it had reserved.
    pending = [
        ray.remote(max_retries=RETRIES, num_cpus=pool.cpus, num_gpus=pool.gpus)(lambda job: job()).remote(function)
        for function, pool in jobs
    ]
    with worker_errors():
        while pending:
            [done], pending = ray.wait(pending)
            yield ray.get(done)


def map_files(
    cluster: Cluster,
    title: str,
    function: Callable[[Sequence[str]], list[Any]],
    uris: Sequence[str],
    in_driver: bool = False,
) -> list[Any]:
    """Apply `function` to the files in batches, on Ray's workers, and return its results in the files' order.

    Files on S3 are read by any node. Others are read on the driver's node, which may be the only one that has them.
    """
    batches = [uris[at : at + FILES_PER_TASK] for at in range(0, len(uris), FILES_PER_TASK)]
    parallel = os.cpu_count() or 1
    if in_driver or len(uris) <= MOST_FILES_IN_DRIVER:
        with ThreadPoolExecutor(parallel) as threads:
            return list(itertools.chain.from_iterable(threads.map(function, batches)))
    workers, ray = cluster.light_pool(len(batches)).workers, connect()
    if all(uri.startswith("s3://") for uri in uris):
        options, parallel = {"num_cpus": 1}, workers
    else:
        # A cluster's head offers no CPUs, so the number of tasks in flight is the only limit.
        options = {"num_cpus": 0, "scheduling_strategy": _on_this_node()}
    task, results = ray.remote(max_retries=RETRIES, **options)(lambda batch: function(batch)), []
    with bar(title, len(uris), unit="file") as progress, worker_errors(), ThreadPoolExecutor(parallel) as threads:
        for found in threads.map(lambda batch: ray.get(task.remote(batch)), batches):
            results += found
            progress.update(len(found))
    return results


class _Actor:
    """A Ray Data actor that runs `work` on each range of rows that it is given."""

    def __init__(self, store: Store, work: Work, report: Report) -> None:
        self.store, self.work, self.report = store, work, report

    def __call__(self, task: dict[str, Any]) -> dict[str, Any]:
        # This node may have joined after the run's own check.
        if not self.store.root.on_s3 and not self.store.artifacts.is_folder():
            raise HaluError(unshared_store_message(self.store, socket.gethostname()))
        self.work(int(task["start"]), int(task["stop"]), self.report)
        return task


@contextmanager
def _reports_from_workers(report: Report) -> Iterator[Report]:
    """Yield a function that workers can call. Its counts reach `report`, here in the driver, within a second."""
    ray, ended = connect(), threading.Event()

    # The class is defined here so that it travels by value, and its process imports none of halu.
    @ray.remote(num_cpus=0, scheduling_strategy=_on_this_node())
    class RowCounter:
        count = 0

        def add(self, rows: int) -> None:
            self.count += rows

        def take(self) -> int:
            count, self.count = self.count, 0
            return count

    def poll() -> None:
        with suppress(ray.exceptions.RayError):
            while not ended.wait(0.5):
                report(ray.get(counter.take.remote()))

    counter = RowCounter.remote()  # type: ignore[attr-defined]
    (thread := threading.Thread(target=poll, daemon=True)).start()
    try:
        yield lambda rows: counter.add.remote(rows)
    finally:
        ended.set()
        ray.kill(counter)
        thread.join()


def _on_this_node() -> Any:
    """Return a scheduling strategy that keeps a task or an actor on the driver's node."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(connect().get_runtime_context().get_node_id(), soft=False)
