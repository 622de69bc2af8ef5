"""Fingerprints, and the JSON records that carry the store's format version."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from typing import Any

from halu.errors import HaluError
from halu.store.files import Location

FORMAT = 2

Record = dict[str, Any]


def fingerprint(content: Any) -> str:
    """Return a short hash of a JSON value. The order of its keys does not matter."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def without_defaults(settings: Any) -> Record:
    """Return the fields of a dataclass that are not at their defaults, so that a new setting renames no artifact."""
    return {
        field.name: value
        for field in dataclasses.fields(settings)
        if (value := getattr(settings, field.name)) != field.default
    }


def encode_record(record: Record) -> bytes:
    """Return the record as JSON, marked with the current format."""
    return json.dumps({"format": FORMAT, **record}, indent=1).encode()


def read_record(file: Location, from_format_1: Callable[[Record], Record] | None = None) -> Record | None:
    """Read a JSON record, or return None if there is no such file. `from_format_1` converts one of that format."""
    try:
        record = json.loads(file.read())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise HaluError(f"{file} is damaged: {error}. Delete it, and run the experiment again.") from error
    version = record.pop("format")
    if version > FORMAT:
        raise HaluError(f"{file} has format {version}, and this halu reads up to {FORMAT}: upgrade halu to open it.")
    return from_format_1(record) if from_format_1 and version == 1 else record
