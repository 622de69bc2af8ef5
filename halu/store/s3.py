"""This module holds what the store does on S3: reads, conditional writes, deletion, and a check of access."""

import time
import uuid
from typing import Any

import pyarrow as pa
import pyarrow.fs

from halu.store.s3_connection import connected

LONGEST_OUTAGE_SECONDS, RETRY_SECONDS = 300, 2


def filesystem(path: str) -> pyarrow.fs.S3FileSystem:
    """Return pyarrow's file system for this path's bucket, for use at once. To keep one, use `RenewingHandler`."""
    with connected("reach", path) as connection:
        return connection.filesystem(path.partition("/")[0])


def put(path: str, content: bytes, replace: bool) -> bool:
    """Write an object, and return whether it was written. Unless `replace` is set, an existing object is kept."""
    from botocore import exceptions

    bucket, _, key = path.partition("/")
    deadline = time.monotonic() + LONGEST_OUTAGE_SECONDS
    with connected("write", path) as connection:
        client = connection.client()
        # A client's threads share one quota of retries, which parallel writes use up within seconds of an outage.
        while True:
            try:
                client.put_object(Bucket=bucket, Key=key, Body=content, **({} if replace else {"IfNoneMatch": "*"}))
                return True
            except exceptions.ClientError as error:
                code, status = error.response["Error"]["Code"], error.response["ResponseMetadata"]["HTTPStatusCode"]
                if code == "PreconditionFailed":
                    return False
                if (status < 500 and code != "ConditionalRequestConflict") or time.monotonic() > deadline:
                    raise
            except (exceptions.ConnectionError, exceptions.HTTPClientError):
                if time.monotonic() > deadline:
                    raise
            time.sleep(RETRY_SECONDS)


def delete(path: str) -> None:
    """Delete an object, and every object under it as a prefix."""
    bucket, _, key = path.partition("/")
    with connected("delete", path) as connection:
        client = connection.client()
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{key}/"):
            if keys := [{"Key": entry["Key"]} for entry in page.get("Contents", [])]:
                client.delete_objects(Bucket=bucket, Delete={"Objects": keys})
        client.delete_object(Bucket=bucket, Key=key)


def check_access(path: str, write: bool) -> None:
    """Try listing the prefix, and with `write` writing to it, so that missing rights are named before a model loads."""
    bucket, _, prefix = f"{path}/".partition("/")
    with connected("list", path) as connection:
        quick = connection.client(attempts=2)
        quick.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)
    if write:
        with connected("write to", path):
            key = f"{prefix}.access-{uuid.uuid4().hex}"
            quick.put_object(Bucket=bucket, Key=key, Body=b"")
            quick.delete_object(Bucket=bucket, Key=key)


class RenewingHandler(pyarrow.fs.FileSystemHandler):
    """This handler of a `pyarrow.fs.PyFileSystem` passes each call to `filesystem`, and so holds no credentials.

    Ray keeps a run's file system for hours, sends it to workers, and pickles it into the store.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RenewingHandler)

    def get_type_name(self) -> str:
        return "s3"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[pyarrow.fs.FileInfo]:
        return [filesystem(path).get_file_info(path) for path in paths]

    def get_file_info_selector(self, selector: pyarrow.fs.FileSelector) -> list[pyarrow.fs.FileInfo]:
        return filesystem(selector.base_dir).get_file_info(selector)

    def create_dir(self, path: str, recursive: bool) -> None:
        filesystem(path).create_dir(path, recursive=recursive)

    def delete_dir(self, path: str) -> None:
        filesystem(path).delete_dir(path)

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        filesystem(path).delete_dir_contents(path, missing_dir_ok=missing_dir_ok)

    def delete_root_dir_contents(self) -> None:
        raise NotImplementedError("The root of S3 holds every bucket, and cannot be emptied.")

    def delete_file(self, path: str) -> None:
        filesystem(path).delete_file(path)

    def move(self, src: str, dest: str) -> None:
        filesystem(dest).move(src, dest)

    def copy_file(self, src: str, dest: str) -> None:
        filesystem(dest).copy_file(src, dest)

    def open_input_stream(self, path: str) -> pa.NativeFile:
        return filesystem(path).open_input_stream(path, compression=None)

    def open_input_file(self, path: str) -> pa.NativeFile:
        return filesystem(path).open_input_file(path)

    def open_output_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        return filesystem(path).open_output_stream(path, compression=None, metadata=metadata)

    def open_append_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        return filesystem(path).open_append_stream(path, compression=None, metadata=metadata)
