"""Deciding how many workers to ask the cluster for, and refusing a request that it can never meet."""

import functools
import math
import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml

from halu.cluster import runtime
from halu.cluster.runtime import connect, is_attached
from halu.errors import HaluError
from halu.store.store import Store

# A CPU worker holds its weights, their working memory, and torch itself.
WORKER_OVERHEAD_BYTES = 2 << 30
USABLE_MEMORY_SHARE = 0.8
# Ray counts Apple's and Intel's GPUs as `GPU` too, and names their type in a resource of the node.
NOT_CUDA = re.compile(r"accelerator_type:(M\d(-\w+)?|Intel-GPU.*)")


@dataclass(frozen=True)
class Resources:
    """The experiment's `resources`: how a run is carried out. None of it changes a recipe.

    A setting of None takes what the cluster has.
    """

    gpus_per_worker: int | None = None
    max_workers: int | None = None
    batch_size: int | None = None
    train_workers: int | None = None
    zero: Literal["auto", 2, 3] = "auto"
    offload: bool = False
    gpu_memory_gb: float | None = None
    prefix_cache_gb: float = 8.0

    def __post_init__(self) -> None:
        for name in ("max_workers", "batch_size", "train_workers"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise HaluError(f"resources.{name} must be at least 1.")
        if (self.gpus_per_worker or 0) < 0:
            raise HaluError("resources.gpus_per_worker cannot be negative.")


@dataclass(frozen=True)
class Pool:
    """A number of identical workers, and what each one reserves."""

    workers: int
    cpus: int = 1
    gpus: int = 0


@dataclass(frozen=True)
class NodeKind:
    """A group of identical nodes: how many there can be, and what each one has. Only CUDA devices count as GPUs."""

    count: int
    cpus: int
    gpus: int
    memory: float


class Cluster:
    """The machines that a run can use. Ray is started only when something asks about its nodes."""

    def __init__(self, resources: Resources, store: Store) -> None:
        self.resources, self.store = resources, store

    @functools.cached_property
    def gpus_per_worker(self) -> int:
        """How many GPUs a worker that loads the model gets: as set, or one if there can be any."""
        if self.resources.gpus_per_worker is not None:
            return self.resources.gpus_per_worker
        if is_attached() and not runtime.embedded:
            return int(any(kind.gpus for kind in self.nodes))
        if not shutil.which("nvidia-smi"):
            return 0
        import torch

        return int(torch.cuda.is_available())

    @property
    def dtype(self) -> Literal["bfloat16", "float32"]:
        """The type that a model is loaded in unless the experiment names one."""
        return "bfloat16" if self.gpus_per_worker else "float32"

    @functools.cached_property
    def gpu_bytes(self) -> float:
        """The memory of one GPU. Unless the experiment states it, a GPU is asked, which may start a node."""
        if self.resources.gpu_memory_gb:
            return self.resources.gpu_memory_gb * 2**30

        def ask() -> int:
            import torch

            return torch.cuda.get_device_properties(0).total_memory

        self.model_pool(0, 1, gpus=1)
        return connect().get(connect().remote(num_gpus=1)(ask).remote())

    @functools.cached_property
    def nodes(self) -> list[NodeKind]:
        """The nodes that the autoscaler may start, or without an autoscaler those that are up."""
        ray = connect()
        self._check_store_is_shared()
        groups = _autoscaled_groups() if not runtime.embedded else []
        groups = groups or [(1, node["Resources"]) for node in ray.nodes() if node["Alive"]]
        return [
            NodeKind(
                count,
                int(has.get("CPU", 0)),
                0 if any(map(NOT_CUDA.fullmatch, has)) else int(has.get("GPU", 0)),
                has.get("memory", 0) or math.inf,
            )
            for count, has in groups
        ]

    def model_pool(self, weight_bytes: int, tasks: int, gpus: int | None = None, capped: bool = True) -> Pool:
        """Return a pool for workers that each load a model: one per GPU, or on CPUs as many as memory allows.

        Args:
            weight_bytes: The size of the model's weights.
            tasks: The most workers that could be kept busy.
            gpus: The GPUs of each worker, in place of `gpus_per_worker`.
            capped: Whether `resources.max_workers` applies.
        """
        most = min(tasks, self.resources.max_workers or tasks) if capped else tasks
        if gpus := self.gpus_per_worker if gpus is None else gpus:
            fitting = [kind for kind in self.nodes if kind.gpus >= gpus]
            if not fitting:
                largest = max(kind.gpus for kind in self.nodes)
                raise HaluError(
                    f"Each worker needs {gpus} GPUs, and the largest node that this cluster can have has {largest}. "
                    "Lower resources.gpus_per_worker, or add larger nodes."
                )
            return Pool(min(most, sum(kind.count * (kind.gpus // gpus) for kind in fitting)), 1, gpus)
        need = 1.5 * weight_bytes + WORKER_OVERHEAD_BYTES
        kinds = self._cpu_nodes()
        each = [max(1, min(kind.cpus, int(USABLE_MEMORY_SHARE * min(kind.memory, 1e15) / need))) for kind in kinds]
        nodes = sum(kind.count for kind in kinds)
        cpus = min(kind.cpus // min(n, math.ceil(most / nodes)) for kind, n in zip(kinds, each, strict=True))
        return Pool(min(most, sum(kind.count * n for kind, n in zip(kinds, each, strict=True))), cpus)

    def light_pool(self, tasks: int) -> Pool:
        """Return a pool of one-core workers for work that loads no model."""
        # A GPU node is too dear to start for it.
        kinds = [kind for kind in self._cpu_nodes() if not kind.gpus] or self._cpu_nodes()
        cores = sum(kind.count * kind.cpus for kind in kinds)
        return Pool(max(1, min(tasks, cores, self.resources.max_workers or tasks)))

    def _cpu_nodes(self) -> list[NodeKind]:
        """Return the kinds of node that offer CPUs to tasks."""
        kinds = [kind for kind in self.nodes if kind.cpus and kind.count]
        if not kinds:
            raise HaluError("Each worker needs 1 CPU, and no node that this cluster can have offers any.")
        return kinds

    def _check_store_is_shared(self) -> None:
        """Refuse a store in a folder that some node of the cluster cannot see."""
        ray = connect()
        nodes = [node for node in ray.nodes() if node["Alive"]]
        if self.store.root.on_s3 or len(nodes) == 1:
            return
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        probe = self.store.root / f".probe-{uuid.uuid4().hex}"
        probe.write(b"")
        sees = ray.remote(num_cpus=0)(lambda: probe.is_file())
        try:
            for node in nodes:
                there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                if not ray.get(sees.options(scheduling_strategy=there).remote()):
                    raise HaluError(unshared_store_message(self.store, node["NodeManagerAddress"]))
        finally:
            probe.delete()


def _autoscaled_groups() -> list[tuple[int, dict[str, float]]]:
    """Return each node group's largest size and its resources, from the file that `ray up` leaves on the head."""
    file = Path.home() / "ray_bootstrap_config.yaml"
    config = (yaml.safe_load(file.read_text()) if file.is_file() else None) or {}
    return [
        (
            group.get("max_workers", config.get("max_workers", 0)) + (name == config["head_node_type"]),
            group["resources"],
        )
        for name, group in config.get("available_node_types", {}).items()
    ]


def unshared_store_message(store: Store, node: str) -> str:
    """Return the error message for a node that cannot see the store's folder."""
    return f"Node {node} does not see the store {store.root}. Use an s3:// store, or a folder that all nodes mount."
