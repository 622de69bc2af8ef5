"""Read the text of a data file, gzipped or not, and the JSON values in it, a block at a time."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

from halu.errors import HaluError
from halu.store.files import Location

MAX_FILE_BYTES = 2**36
MAX_HELD_BYTES = 2**30
"""The limit on what has to be in memory at once: one row, or one JSON document."""
BLOCK_CHARACTERS = 2**16
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_VALUE_START = re.compile(r"[^\s\ufeff]")


def suffix(file: Location) -> str:
    """Return the suffix that tells the file's format: `.csv` for `Log.CSV.gz`."""
    return PurePosixPath(file.name.lower().removesuffix(".gz")).suffix


def is_gzipped(file: Location) -> bool:
    """Tell whether the file's name ends in `.gz`."""
    return file.name.lower().endswith(".gz")


def check_exists(file: Location) -> None:
    """Raise HaluError unless `file` is a file."""
    if file.is_folder():
        raise HaluError(f"{file}: this is a folder, not a file. Give the path of a file in it.")
    if not file.is_file():
        raise HaluError(f"{file}: there is no such file. Check the path.")


def check_size(file: Location, size: int, limit: int) -> None:
    """Raise HaluError if `size` bytes of the file's content are more than `limit`."""
    if size > limit:
        raise HaluError(
            f"{file}: the content is past the limit of {limit:,} bytes. "
            "Split the file, or save it as JSON Lines with one example on each line."
        )


@contextmanager
def open_bytes(file: Location) -> Iterator[Any]:
    """Open the file as a binary stream, gunzipped if need be. A failure to read it raises HaluError."""
    try:
        check_exists(file)
        with file.open() as stored:
            check_size(file, stored.size(), MAX_FILE_BYTES)
            # On S3 each read is a request, so reads are made large.
            buffered = io.BufferedReader(stored, 2**23 if file.on_s3 else BLOCK_CHARACTERS)
            yield gzip.GzipFile(fileobj=buffered, mode="rb") if is_gzipped(file) else buffered
    except (OSError, EOFError, zlib.error) as error:
        raise HaluError(f"halu cannot read {file}: {error}. Check that the file is whole and readable.") from error


def read_blocks(file: Location) -> Iterator[str]:
    """Yield the file's UTF-8 text in blocks of whole lines, with every line ending turned into a newline."""
    with open_bytes(file) as stream:
        # Bad bytes are let through and found below, where their line can be counted.
        text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
        line, size = 1, 0
        while block := _next_block(file, text):
            try:
                size += len(block) if block.isascii() else len(block.encode())
            except UnicodeEncodeError as error:
                line += block.count("\n", 0, error.start)
                raise HaluError(f"{file}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
            check_size(file, size, MAX_FILE_BYTES)
            line += block.count("\n")
            yield block


def _next_block(file: Location, text: io.TextIOWrapper) -> str:
    """Read a block and the rest of its last line. The rest comes in parts, so that an endless line meets the limit."""
    parts = [text.read(BLOCK_CHARACTERS)]
    while parts[-1] and not parts[-1].endswith("\n"):
        check_size(file, len(parts) * BLOCK_CHARACTERS, MAX_HELD_BYTES)
        parts.append(text.readline(BLOCK_CHARACTERS))
    return "".join(parts)


def read_json(file: Location) -> Iterator[tuple[int, Any]]:
    """Yield each top-level JSON value of the file, with the line that it begins on.

    JSON Lines and whole documents are read alike, because the suffix is no guide: POPE's `.json` files are JSON Lines.
    """
    decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode
    blocks = read_blocks(file)
    line, previous_line = 1, 0
    for text in blocks:
        start = end = 0
        while found := _VALUE_START.search(text, end):
            line += text.count("\n", start, found.start())
            start = found.start()
            if line == previous_line:
                raise HaluError(f"{file}, line {line}: there are two JSON values on one line. Give each its own line.")
            try:
                value, end = decode(text, start)
            except json.JSONDecodeError as error:
                if not _VALUE_START.search(text, error.pos) and (longer := _continued(file, text[start:], blocks)):
                    text, start, end = longer, 0, 0
                    continue
                at = line + text.count("\n", start, error.pos)
                begun = "" if at == line else f", in the value that begins on line {line}"
                raise HaluError(f"{file}, line {at}: not valid JSON{begun}: {error.msg}. Correct that line.") from error
            except (ValueError, RecursionError) as error:
                raise HaluError(f"{file}, line {line}: not valid JSON: {error}. Correct that line.") from error
            previous_line = line
            yield line, value
        line += text.count("\n", start)


def _continued(file: Location, unfinished: str, blocks: Iterator[str]) -> str | None:
    """Join an unfinished JSON value to the text that follows it. Return None at the end of the file."""
    parts, size = [unfinished], len(unfinished)
    # A value that outgrows two blocks is taken for a whole document, so that it is not parsed again and again.
    is_document = size > 2 * BLOCK_CHARACTERS
    for block in blocks:
        parts.append(block)
        size += len(block)
        check_size(file, size, MAX_HELD_BYTES)
        if not is_document:
            break
    return "".join(parts) if len(parts) > 1 else None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object from its pairs. A repeated key is refused, where `json` would keep the last."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise ValueError(f"an object has the key {repeated!r} twice")
    # Nothing reads COCO's outlines, and they are most of its files' memory.
    fields.pop("segmentation", None)
    return fields
