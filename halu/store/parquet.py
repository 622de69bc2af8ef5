"""Converting rows to Arrow and Parquet, and columns back to arrays, without a Python list of numbers in between."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from halu.store.files import Location

EVERY_ROW = pa.schema({"key": pa.string(), "error": pa.string(), "seconds": pa.float32()})
"""A row's key, why it could not be computed if so, and how long a worker spent on it."""


def full_schema(schema: pa.Schema) -> pa.Schema:
    """Return an artifact's own columns after those that every stored row has."""
    return pa.schema([*EVERY_ROW, *schema])


def to_table(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    """Return the rows as a table in `full_schema`. What a row lacks is null, and what the schema lacks is dropped."""
    schema = full_schema(schema)
    return pa.table([_column([row.get(f.name) for row in rows], f.type) for f in schema], schema=schema)


def read_parquet(file: Location, columns: Sequence[str] | None = None) -> pa.Table:
    """Read these columns of a file, and verify their checksums. Raises OSError or ArrowInvalid."""
    with file.open() as source:
        parquet = pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=True)
        return parquet.read(columns and list(columns)).replace_schema_metadata()


def to_parquet(table: pa.Table) -> bytes:
    """Return the table as a compressed Parquet file with checksums."""
    sink = pa.BufferOutputStream()
    # Splitting bytes lets zstd drop the half of each float32 that a bfloat16 value leaves empty.
    floats = [path for field in table.schema if (path := _float_path(field.name, field.type))]
    pq.write_table(
        table,
        sink,
        compression="zstd",
        use_dictionary=[field.name for field in table.schema if not pa.types.is_list(field.type)],
        use_byte_stream_split=floats,
        write_statistics=False,
        write_page_checksum=True,
    )
    return sink.getvalue().to_pybytes()


def to_arrays(column: pa.ChunkedArray) -> list[np.ndarray]:
    """Return each row of a column of vectors, or of lists of vectors, as a NumPy array."""
    arrays: list[np.ndarray] = []
    for chunk in (chunk for chunk in column.chunks if len(chunk)):
        values = chunk.flatten()
        if pa.types.is_list(values.type):
            numbers = values.flatten().to_numpy().reshape(len(values), len(values[0]) if len(values) else 0)
        else:
            numbers = values.to_numpy()
        arrays += np.split(numbers, np.cumsum(chunk.value_lengths().fill_null(0))[:-1])
    return arrays


def holds_floats(kind: pa.DataType) -> bool:
    """Return whether this type is a vector of float32, or a list of such vectors."""
    return pa.types.is_list(kind) and _float_path("", kind) is not None


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Return the values as an Arrow array. A matrix becomes a list of its rows."""
    if pa.types.is_list(kind) and holds_floats(kind.value_type):
        values = [None if matrix is None else list(matrix) for matrix in values]
    return pa.array(values, kind)


def _float_path(name: str, kind: pa.DataType) -> str | None:
    """Return Parquet's name for the float32 values inside a column, or None if it holds none."""
    if pa.types.is_list(kind):
        return _float_path(f"{name}.list.element", kind.value_type)
    return name if pa.types.is_float32(kind) else None
