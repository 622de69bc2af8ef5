"""What S3 needs beyond `pyarrow.fs`: conditional writes, and a check of access that names the cause."""

import functools
import uuid
from typing import Any

import pyarrow.fs

from halu.errors import HaluError

# Both clients back off exponentially, so these attempts outlast an outage of a few minutes.
ATTEMPTS = 24

CAUSES = {
    "NoSuchBucket": "the bucket does not exist",
    "AccessDenied": "these credentials have no permission",
    "ExpiredToken": "the credentials have expired",
    "InvalidToken": "the session token is not valid",
    "InvalidAccessKeyId": "the access key is not known",
    "SignatureDoesNotMatch": "the secret key is wrong",
}


@functools.cache
def client(attempts: int = ATTEMPTS) -> Any:
    """Return this process's boto3 client, which tries each request this many times."""
    import boto3
    from botocore.config import Config

    retries = {"mode": "standard", "total_max_attempts": attempts}
    config = Config(retries=retries, connect_timeout=10, max_pool_connections=32)
    return boto3.Session().client("s3", config=config)


@functools.cache
def filesystem() -> pyarrow.fs.S3FileSystem:
    """Return the pyarrow file system for reads, with the region and endpoint that boto3 resolves for writes."""
    meta = client().meta
    return pyarrow.fs.S3FileSystem(
        region="us-east-1" if meta.region_name == "aws-global" else meta.region_name,
        endpoint_override=None if meta.endpoint_url.endswith(".amazonaws.com") else meta.endpoint_url,
        retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=ATTEMPTS),
    )


def put(path: str, content: bytes, replace: bool) -> bool:
    """Write an object, and return whether it was written. Unless `replace` is set, an existing object is kept."""
    bucket, _, key = path.partition("/")
    try:
        client().put_object(Bucket=bucket, Key=key, Body=content, **({} if replace else {"IfNoneMatch": "*"}))
    except client().exceptions.ClientError as error:
        code = error.response["Error"]["Code"]
        if code == "ConditionalRequestConflict":
            return put(path, content, replace)
        if code == "PreconditionFailed":
            return False
        raise HaluError(f"cannot write s3://{path}: {CAUSES.get(code, error)}") from error
    return True


def delete(path: str) -> None:
    """Delete an object, and every object under it as a prefix."""
    bucket, _, key = path.partition("/")
    for page in client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{key}/"):
        if keys := [{"Key": entry["Key"]} for entry in page.get("Contents", [])]:
            client().delete_objects(Bucket=bucket, Delete={"Objects": keys})
    client().delete_object(Bucket=bucket, Key=key)


def check_access(path: str, write: bool) -> None:
    """Try listing the prefix, and with `write` writing to it, so that missing rights are named before a model loads."""
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, prefix = f"{path}/".partition("/")
    action = "list"
    try:
        quick = client(attempts=2)
        quick.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)
        if write:
            action, key = "write to", f"{prefix}.access-{uuid.uuid4().hex}"
            quick.put_object(Bucket=bucket, Key=key, Body=b"")
            quick.delete_object(Bucket=bucket, Key=key)
    except ClientError as error:
        cause = CAUSES.get(error.response["Error"]["Code"], error)
        raise HaluError(f"cannot {action} s3://{path}: {cause}") from error
    except BotoCoreError as error:
        raise HaluError(f"cannot {action} s3://{path}: {error}") from error
