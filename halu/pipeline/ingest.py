"""Copying examples into the store, so that no later stage or node needs the user's files."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from halu.datasets.duplicates import merge_copies, picture_signature
from halu.datasets.example import Example
from halu.datasets.images import decode_image, read_image
from halu.errors import BadExample
from halu.progress import say
from halu.store.artifact import Artifact, in_chunks
from halu.store.parquet import to_table
from halu.store.records import fingerprint
from halu.store.store import Store

TEXTS = pa.list_(pa.string())
INPUTS = pa.schema({"image": pa.large_binary(), "question": pa.string(), "context": pa.string(), "output": pa.string()})
TRUTH = pa.schema(
    {
        "group": pa.string(),
        "objects": TEXTS,
        "captions": TEXTS,
        "answers": TEXTS,
        "wrong_answers": TEXTS,
        "hallucinated": pa.bool_(),
    }
)
IMAGE_SHARD_ROWS, TEXT_SHARD_ROWS = 32, 2048
FILE_THREADS = 16


def with_copies_grouped(examples: list[Example]) -> list[Example]:
    """Return the examples with copies of one picture in one group, and say how many copies there were."""
    images = list({example.image for example in examples if example.image})
    with ThreadPoolExecutor(4) as pool:
        signatures = dict(zip(images, pool.map(_signature, images), strict=True))
    readable = [(e.group, signature) for e in examples if (signature := signatures.get(e.image or ""))]
    renamed = merge_copies(*zip(*readable, strict=True)) if readable else {}
    if renamed:
        say(f"Found {len(renamed):,} duplicate pictures. Each stays with its original, on one side of the split.")
    return [dataclasses.replace(e, group=renamed.get(e.group, e.group)) for e in examples]


def _signature(uri: str) -> bytes | None:
    try:
        return picture_signature(decode_image(read_image(uri)))
    except BadExample:
        return None


def input_artifacts(store: Store, examples: Sequence[Example]) -> tuple[Artifact, Artifact]:
    """What the model is shown, and what is true. They are apart so that a mended label generates nothing again."""
    images = list({example.image for example in examples if example.image})
    with ThreadPoolExecutor(FILE_THREADS) as pool:
        digests = dict(zip(images, pool.map(_image_digest, images), strict=True))
    by_id = sorted(examples, key=lambda example: example.id)
    shown = [(e.id, digests.get(e.image or ""), e.question, e.context, e.output) for e in by_id]
    true = [(e.id, *(getattr(e, name) for name in TRUTH.names)) for e in by_id]
    return (
        store.artifact("inputs", {"content": fingerprint(shown)}),
        store.artifact("truth", {"content": fingerprint(true)}),
    )


def ingest(examples: Sequence[Example], inputs: Artifact, truth: Artifact) -> None:
    """Every image is decoded once here, so that a broken one is known before a model loads."""
    sharers: dict[str, list[str]] = {}
    for example in examples:
        sharers.setdefault(example.image or example.group, []).append(example.id)
    ids = [id for run in sharers.values() for id in run]
    by_id = {example.id: example for example in examples}
    rows = IMAGE_SHARD_ROWS if any(example.image for example in examples) else TEXT_SHARD_ROWS
    _fill(inputs, in_chunks(ids, rows), INPUTS, lambda id: input_row(by_id[id]))
    _fill(truth, in_chunks(ids, TEXT_SHARD_ROWS), TRUTH, lambda id: dataclasses.asdict(by_id[id]))


def input_row(example: Example) -> dict[str, Any]:
    row = {name: getattr(example, name) for name in ("id", "question", "context", "output")}
    if example.image is None:
        return row
    try:
        content = read_image(example.image)
        decode_image(content)
    except BadExample as error:
        return row | {"error": f"{example.image.rpartition('/')[2]}: {error}"}
    return row | {"image": content}


def _image_digest(uri: str) -> str:
    try:
        return hashlib.sha256(read_image(uri)).hexdigest()
    except BadExample:
        return "unreadable"


def _fill(artifact: Artifact, plan: list[Sequence[str]], schema: pa.Schema, row: Callable[[str], Any]) -> None:
    artifact.plan(lambda: plan)

    def write(shard: int) -> None:
        artifact.write(shard, to_table([row(id) for id in artifact.shards[shard]], schema))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, artifact.missing()))
    artifact.finish()
