"""Hashing a data set's pictures, and copying the new ones into the store. Workers read them, in batches."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from halu.cluster.data import map_files
from halu.cluster.resources import Cluster
from halu.datasets.duplicates import picture_signature
from halu.datasets.images import decode_image, read_image
from halu.errors import BadExample
from halu.store.artifact import Artifact
from halu.store.keys import content_key
from halu.store.store import Store

# A later stage reads a whole segment to get one picture.
MAX_SEGMENT_BYTES = 16 << 20


def pictures_artifact(store: Store) -> Artifact:
    """Return the artifact that holds every picture's file once, under the hash of its bytes."""
    return store.artifact("pictures", 1, pa.schema({"image": pa.large_binary(), "signature": pa.binary()}))


def hash_pictures(cluster: Cluster, uris: Sequence[str], dry_run: bool) -> tuple[pa.Array, dict[int, str]]:
    """Return each picture's key, and by position the reason why a file could not be read. Its key is then null."""
    found = map_files(cluster, "hash pictures", _hash, uris, in_driver=dry_run)
    return pa.array([key for key, _ in found], pa.string()), {at: why for at, (_, why) in enumerate(found) if why}


def store_pictures(cluster: Cluster, uris: Sequence[str], keys: pa.Array) -> None:
    """Copy the pictures that the store lacks. Each is decoded once, so a broken one is known before a model loads."""
    artifact = pictures_artifact(cluster.store)
    missing_M = np.flatnonzero(np.asarray(keys.is_valid()) & ~artifact.find(keys).stored_N)
    if todo := {keys[at].as_py(): uris[at] for at in missing_M.tolist()}:
        artifact.create()
        map_files(cluster, "store pictures", functools.partial(_store, artifact), list(todo.values()))


def _hash(uris: Sequence[str]) -> list[tuple[str | None, str | None]]:
    """Return for each file its key, or the reason why it cannot be read."""
    found: list[tuple[str | None, str | None]] = []
    for uri in uris:
        try:
            found.append((content_key(read_image(uri)), None))
        except BadExample as error:
            found.append((None, str(error)))
    return found


def _store(artifact: Artifact, uris: Sequence[str]) -> list[None]:
    """Append these pictures to the artifact, in segments of bounded size."""
    rows: list[dict[str, Any]] = []
    for at, uri in enumerate(uris, 1):
        # A file that has gone since it was hashed gets no row, and its example is reported as bad.
        with suppress(BadExample):
            rows.append(_picture_row(read_image(uri)))
        if rows and (at == len(uris) or sum(len(row.get("image", b"")) for row in rows) >= MAX_SEGMENT_BYTES):
            artifact.append(rows)
            rows = []
    return [None] * len(uris)


def _picture_row(content: bytes) -> dict[str, Any]:
    """Return a picture's row, or a row with the reason why it cannot be decoded."""
    try:
        return {"key": content_key(content), "image": content, "signature": picture_signature(decode_image(content))}
    except BadExample as error:
        return {"key": content_key(content), "error": str(error)}
