"""The stage that runs the model: generations, and the tap groups that go with them."""

import functools
import gc
import math
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from halu.cluster.data import Worker, run_stage
from halu.cluster.resources import Cluster, Pool
from halu.features import columns
from halu.models.config import ModelConfig, Prompting
from halu.models.info import ModelInfo
from halu.store.artifact import Artifact, in_chunks
from halu.store.parquet import to_table
from halu.store.store import Store

if TYPE_CHECKING:
    from halu.inference.engine import Engine, Request

# Sustained rates, which only size the shards. A decoded token costs about two prefilled ones.
CORE_FLOPS, GPU_FLOPS = 7e10, 1e14
SHARD_SECONDS = 120
MIN_SHARD_ROWS, MAX_SHARD_ROWS = 8, 2048
WRITERS = 8


@dataclass
class GenerationSpec:
    """One model, asked one way, on one set of inputs. It is sent to workers, and each loads the model once."""

    model: ModelConfig
    model_info: ModelInfo
    prompting: Prompting
    inputs: Artifact
    generations: Artifact
    batch_size: int | None = None

    @staticmethod
    def of(
        store: Store,
        model: ModelConfig,
        model_info: ModelInfo,
        prompting: Prompting,
        inputs: Artifact,
        batch_size: int | None,
    ) -> "GenerationSpec":
        spec = {**model.identity, **asdict(prompting), "data": inputs.name}
        # The name has no part of a folder's path, so a moved model still finds its generations.
        generations = store.artifact(f"generations-{model_info.model_type}", spec)
        return GenerationSpec(model, model_info, prompting, inputs, generations, batch_size)

    def derived(self, store: Store, kind: str, **settings: Any) -> Artifact:
        """An artifact that is made from the generations, shard for shard."""
        return store.artifact(kind, {"generations": self.generations.name, **settings})

    def taps(self, store: Store, group: str) -> Artifact:
        return self.derived(store, f"taps-{group}", group=group)

    def pool(self, cluster: Cluster, tasks: int) -> Pool:
        return cluster.model_pool(self.model_info.weight_bytes(self.model.dtype), tasks)

    @functools.cached_property
    def engine(self) -> "Engine":
        # The collector would search torch and transformers for garbage, again and again, as they load.
        gc.disable()
        try:
            from halu.inference.engine import Engine
            from halu.models.model import load_model

            return Engine(load_model(self.model), self.prompting, self.batch_size)
        finally:
            gc.enable()

    def requests(self, ids: Sequence[str], generated: bool) -> tuple[list["Request"], list[dict[str, Any]]]:
        """The good examples, with their stored token ids if `generated`; and a row for each bad one."""
        from halu.inference.engine import Request

        rows = self.inputs.read(ids=ids).to_pylist()
        if generated:
            outputs = self.generations.read(["error", "token_ids"], ids).to_pylist()
            rows = [row | output for row, output in zip(rows, outputs, strict=True)]
        failed = [{"id": row["id"], "error": row["error"]} for row in rows if row["error"]]
        return [Request(**{k: v for k, v in row.items() if k != "error"}) for row in rows if not row["error"]], failed

    def basis(self, shard: int) -> str:
        return (self.generations.note(shard) or {})["digest"]


@dataclass
class GenerateShard:
    spec: GenerationSpec
    taps: dict[str, Artifact]
    then: Worker | None = None
    """Quick work on the shard, once it is stored."""

    def __call__(self, shard: int) -> None:
        spec, rows = self.spec, None
        ids = spec.generations.shards[shard]
        groups = [group for group, artifact in self.taps.items() if artifact.note(shard) is None]
        if spec.generations.note(shard) is None:
            engine = spec.engine
            requests, rows = spec.requests(ids, generated=False)
            start = time.monotonic()
            rows += engine.answer(requests, groups)
            table = to_table(rows, columns.GENERATIONS)
            if not spec.generations.write(shard, table, seconds=time.monotonic() - start):
                # Another run's text won, and these states are not its states.
                rows = None
        if rows is None and groups:
            requests, rows = spec.requests(ids, generated=True)
            rows += spec.engine.read(requests, groups)
        basis = spec.basis(shard)

        def write(group: str) -> None:
            self.taps[group].write(shard, to_table(rows or [], columns.schema(group, spec.model_info)), basis)

        with ThreadPoolExecutor(WRITERS) as pool:
            list(pool.map(write, groups))
        if self.then:
            self.then(shard)


def plan_shards(cluster: Cluster, spec: GenerationSpec, derived: Iterable[Artifact]) -> None:
    spec.generations.plan(lambda: _shards(cluster, spec))
    for artifact in derived:
        artifact.plan(lambda: spec.generations.shards)


def generate(cluster: Cluster, spec: GenerationSpec, taps: dict[str, Artifact], then: Worker | None = None) -> None:
    generations, worker = spec.generations, GenerateShard(spec, taps, then)
    outputs = [(generations, None), *((artifact, generations) for artifact in taps.values())]
    run_stage(cluster, "generate", outputs, worker, functools.partial(spec.pool, cluster))


def _shards(cluster: Cluster, spec: GenerationSpec) -> list[Sequence[str]]:
    ids = [id for shard in spec.inputs.shards for id in shard]
    model_info, pool = spec.model_info, spec.pool(cluster, len(ids))
    flops = model_info.vision_flops + model_info.flops(model_info.prompt_tokens + 2 * spec.prompting.max_new_tokens)
    rows = SHARD_SECONDS * (GPU_FLOPS if pool.gpus else CORE_FLOPS * pool.cpus) / flops
    # The same number of equal shards for every worker, so that none is left to finish alone.
    count = pool.workers * math.ceil(len(ids) / min(rows, MAX_SHARD_ROWS) / pool.workers)
    return in_chunks(ids, max(MIN_SHARD_ROWS, math.ceil(len(ids) / count)))
