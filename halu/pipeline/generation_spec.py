"""One model, asked one way: the recipe of its outputs, and of everything that is computed from them."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from halu.cluster.resources import Cluster, Pool
from halu.features import columns
from halu.inference.interfaces import Request
from halu.models.config import ModelConfig, Prompting
from halu.models.info import ModelInfo
from halu.store.artifact import Artifact
from halu.store.index import ExampleIndex
from halu.store.store import Store

if TYPE_CHECKING:
    from halu.inference.engine import Engine

GENERATION_VERSION = 1
"""Raise it whenever a change to chat rendering or decoding can change an output."""
OUTPUT_KEY = pa.field("output_key", pa.string())
# These sustained rates only size tasks and first batches. A decoded token costs about two prefilled ones.
CORE_FLOPS, GPU_FLOPS = 7e10, 1e14
CHARACTERS_PER_TOKEN = 4


@dataclass
class GenerationSpec:
    """A model with its prompting. It is sent to the workers, and each loads the model once."""

    store: Store
    model: ModelConfig
    model_info: ModelInfo
    prompting: Prompting
    batch_size: int | None = None

    @property
    def generations(self) -> Artifact:
        """The artifact of its outputs. Its name holds no path, so a model that has moved still finds them."""
        kind, schema = f"generations-{self.model_info.model_type}", columns.GENERATIONS.append(OUTPUT_KEY)
        return self.store.artifact(kind, GENERATION_VERSION, schema, **self.model.identity, **self.prompting.to_json())

    def derived(self, kind: str, version: Any, schema: pa.Schema, **settings: Any) -> Artifact:
        """Return an artifact whose rows are computed from these outputs."""
        return self.store.artifact(kind, version, schema, generations=self.generations.name, **settings)

    def taps(self, group: str) -> Artifact:
        """Return the artifact of one tap group, such as `states_15`."""
        schema = columns.schema(group, self.model_info)
        return self.derived(f"taps-{group}", columns.version_of(group), schema, group=group)

    def pool(self, cluster: Cluster, tasks: int) -> Pool:
        """Return as many workers as the cluster can give this model, and no more than there are tasks."""
        return cluster.model_pool(self.model_info.weight_bytes(self.model.dtype), tasks)

    def estimated_seconds(self, pool: Pool, characters: float = 0) -> float:
        """Estimate one worker's time for an example with this much text of its own."""
        tokens = self.model_info.prompt_tokens + characters / CHARACTERS_PER_TOKEN
        flops = self.model_info.vision_flops + self.model_info.flops(tokens)
        return flops / _flops_per_second(pool) + self.decoding_seconds(pool)

    def decoding_seconds(self, pool: Pool) -> float:
        """Estimate the part of `estimated_seconds` that follows the prefill."""
        return self.model_info.flops(2 * self.prompting.max_new_tokens) / _flops_per_second(pool)

    @functools.cached_property
    def engine(self) -> "Engine":
        from halu.inference.engine import Engine
        from halu.models.loading import load_model

        return Engine(load_model(self.model), self.prompting, self.batch_size)


def _flops_per_second(pool: Pool) -> float:
    return GPU_FLOPS if pool.gpus else CORE_FLOPS * pool.cpus


def stored_requests(todo: ExampleIndex, with_outputs: bool) -> list[Request]:
    """Read the examples back from the store, each with its `key` as its id. `with_outputs` adds its output's tokens."""
    inputs, pictures = todo.read("inputs", ["question", "context", "output"]), todo.read("pictures", ["image"])
    outputs = todo.read("generations", ["token_ids"]) if with_outputs else [{}] * len(todo)
    parts = zip(todo.examples["key"].to_pylist(), inputs, pictures, outputs, strict=True)
    return [Request(key, **text, **picture, **output) for key, text, picture, output in parts]
