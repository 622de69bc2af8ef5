"""An artifact: a plan, the Parquet shards that it lists, and last of all a manifest."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from halu.errors import HaluError
from halu.store.files import Location
from halu.store.parquet import to_parquet
from halu.store.records import encode_record, fingerprint, read_record

# pyarrow and pandas pass over names that start with an underscore, so they read the folder as one table.
PLAN, MANIFEST = "_plan.json", "_manifest.json"
READERS = 8

Note = dict[str, Any]
"""Of one shard: `digest`, the digest that it was made from (`basis`), `errors` by id, `seconds`, `bytes`."""


@dataclass
class Artifact:
    folder: Location
    spec: dict[str, Any] = field(default_factory=dict)
    """All that decides the content. Empty in an artifact that was opened by name."""

    def __reduce__(self) -> Any:
        # A plan lists every id, so it is read where it is needed rather than sent along.
        return Artifact, (self.folder, self.spec)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_planned(self) -> bool:
        return (self.folder / PLAN).is_file()

    def plan(self, shards: Callable[[], Sequence[Sequence[str]]]) -> None:
        """Fix which ids go in which shard, unless an earlier run has."""
        if not self.is_planned:
            (self.folder / PLAN).create(encode_record({"spec": self.spec, "shards": shards()}))

    @functools.cached_property
    def shards(self) -> list[list[str]]:
        plan = read_record(self.folder / PLAN)
        if plan is None:
            raise HaluError(f"{self.folder} is gone from the store: run the experiment again")
        return plan["shards"]

    def write(self, shard: int, table: pa.Table, basis: str | None = None, seconds: float = 0) -> bool:
        """The first writer of a shard wins. Returns whether the stored shard has this content."""
        digest = _digest(table)
        errors = dict(zip(table["id"].to_pylist(), table["error"].to_pylist(), strict=True))
        errors = {id: why for id, why in errors.items() if why}
        note = {"digest": digest, "basis": basis, "errors": errors, "seconds": round(seconds, 3)}
        content = to_parquet(table.replace_schema_metadata({"halu": json.dumps(note)}))
        return self._file(shard).create(content) or (self.note(shard) or {}).get("digest") == digest

    def note(self, shard: int) -> Note | None:
        """None if the shard is missing or cut short."""
        try:
            with self._file(shard).open() as file:
                return json.loads(pq.read_metadata(file).metadata[b"halu"]) | {"bytes": file.size()}
        except (FileNotFoundError, pa.ArrowInvalid):
            return None

    def notes(self) -> list[Note | None]:
        """Every shard's note: from the manifest where the file's size bears it out, else from the file."""
        sizes = self.folder.files()
        listed = (read_record(self.folder / MANIFEST) or {}).get("shards")

        def note(shard: int) -> Note | None:
            size = sizes.get(self._file(shard).name)
            if size is None:
                return None
            return listed[shard] if listed and listed[shard]["bytes"] == size else self.note(shard)

        with ThreadPoolExecutor(READERS) as pool:
            return list(pool.map(note, range(len(self.shards))))

    def missing(self, upstream: "Artifact | None" = None) -> list[int]:
        """The shards left to do. One that is cut short, or was made from another upstream shard, is deleted."""
        present, notes = self.folder.files(), self.notes()
        bases = [note and note["digest"] for note in upstream.notes()] if upstream else None
        todo = [i for i, note in enumerate(notes) if note is None or (bases and note["basis"] != bases[i])]
        if todo:
            (self.folder / MANIFEST).delete()
        for shard in todo:
            # Another run may have written it since it was listed.
            if self._file(shard).name in present:
                note = self.note(shard)
                if note is None or (upstream and note["basis"] != (upstream.note(shard) or {}).get("digest")):
                    self._file(shard).delete()
        return todo

    def finish(self) -> None:
        if not (self.folder / MANIFEST).is_file():
            notes = self.notes()
            if None in notes:
                raise HaluError(f"{self.folder} lacks shard {notes.index(None)}: run the experiment again")
            (self.folder / MANIFEST).write(encode_record({"spec": self.spec, "shards": notes}))

    @property
    def errors(self) -> dict[str, str]:
        """Why each bad example failed, by id."""
        return {id: why for note in self.notes() if note for id, why in note["errors"].items()}

    @property
    def seconds_per_row(self) -> float:
        """Of one worker's time."""
        return sum(note.get("seconds", 0) for note in self.notes() if note) / sum(map(len, self.shards))

    @property
    def digest(self) -> str:
        """Of the rows as they were written, which in bfloat16 the spec alone does not decide."""
        return fingerprint([note and note["digest"] for note in self.notes()])

    def read_shard(self, shard: int, columns: Sequence[str] | None = None) -> pa.Table:
        try:
            with self._file(shard).open() as file:
                parquet = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=True)
                return parquet.read(columns and ["id", *columns]).replace_schema_metadata()
        except (OSError, pa.ArrowInvalid) as error:
            raise HaluError(
                f"cannot read {self._file(shard)}: {error}. If it is damaged, delete it and run again"
            ) from error

    def read(self, columns: Sequence[str] | None = None, ids: Sequence[str] | None = None) -> pa.Table:
        """`id` and these columns, for these ids in this order. Only the shards that hold them are opened."""
        shards = range(len(self.shards)) if ids is None else sorted({self._shard_of[id] for id in ids})
        table = pa.concat_tables(self.scan(columns, shards or [0]))
        if ids is None:
            return table
        row_of = {id: row for row, id in enumerate(table["id"].to_pylist())}
        return table.take(pa.array([row_of[id] for id in ids], pa.int64()))

    def scan(self, columns: Sequence[str] | None, shards: Sequence[int] | None = None) -> Iterator[pa.Table]:
        """Shard after shard, a few of them read at once."""
        shards = range(len(self.shards)) if shards is None else shards
        with ThreadPoolExecutor(READERS) as pool:
            for at in range(0, len(shards), READERS):
                yield from pool.map(lambda shard: self.read_shard(shard, columns), shards[at : at + READERS])

    @functools.cached_property
    def _shard_of(self) -> dict[str, int]:
        return {id: shard for shard, ids in enumerate(self.shards) for id in ids}

    def _file(self, shard: int) -> Location:
        return self.folder / f"shard-{shard:05d}.parquet"


def in_chunks(ids: Sequence[str], size: int) -> list[Sequence[str]]:
    return [ids[at : at + size] for at in range(0, len(ids), size)]


def _digest(table: pa.Table) -> str:
    digest = hashlib.sha256()
    for batch in table.to_batches():
        digest.update(batch.serialize())
    return digest.hexdigest()[:16]
