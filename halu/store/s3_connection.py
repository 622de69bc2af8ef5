"""This module reaches S3 with one set of settings: boto3 finds the credentials and the region, and pyarrow gets them.

pyarrow's own search knows fewer kinds of profile than boto3's, and it does not follow a redirect to a bucket's region.
"""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow.fs

from halu.errors import HaluError

# Both clients back off exponentially, so these attempts outlast an outage of a few minutes.
ATTEMPTS = 24
DEFAULT_REGION = "us-east-1"

CAUSES = {
    "NoSuchBucket": "the bucket does not exist",
    "AccessDenied": "these credentials have no permission",
    "ExpiredToken": "the credentials have expired",
    "InvalidToken": "the session token is not valid",
    "InvalidAccessKeyId": "the access key is not known",
    "SignatureDoesNotMatch": "the secret key is wrong",
}


class Connection:
    """A connection holds one process's clients. Its credentials stay in memory, and are renewed before they expire."""

    def __init__(self) -> None:
        import boto3

        # boto3 itself reads only AWS_DEFAULT_REGION, where the AWS command line prefers AWS_REGION.
        # Assuming a role needs some region, and a profile need not name one.
        region = os.environ.get("AWS_REGION") or boto3.Session().region_name or DEFAULT_REGION
        self._session = boto3.Session(region_name=region)
        self.credentials = self._session.get_credentials()
        self._lock = threading.RLock()
        self._clients: dict[tuple[int, str | None], Any] = {}
        self._regions: dict[str, str] = {}
        self._filesystems: dict[str, tuple[Any, pyarrow.fs.S3FileSystem]] = {}

    def client(self, attempts: int = ATTEMPTS, region: str | None = None) -> Any:
        """Return a boto3 client that tries each request this many times. With no credentials, it is anonymous."""
        from botocore import UNSIGNED
        from botocore.config import Config

        # A boto3 session is not safe to share between threads, though its clients are.
        with self._lock:
            if (attempts, region) not in self._clients:
                config = Config(
                    retries={"mode": "standard", "total_max_attempts": attempts},
                    connect_timeout=10,
                    max_pool_connections=32,
                    signature_version=None if self.credentials else UNSIGNED,
                )
                self._clients[attempts, region] = self._session.client("s3", region_name=region, config=config)
            return self._clients[attempts, region]

    def filesystem(self, bucket: str) -> pyarrow.fs.S3FileSystem:
        """Return pyarrow's file system for a bucket. It holds the present credentials, so never keep or pickle it."""
        with self._lock:
            region = self._region(bucket)
            keys = self.credentials and self.credentials.get_frozen_credentials()
            if region not in self._filesystems or self._filesystems[region][0] != keys:
                endpoint = self.client(region=region).meta.endpoint_url
                identity = keys and {
                    "access_key": keys.access_key,
                    "secret_key": keys.secret_key,
                    "session_token": keys.token,
                }
                filesystem = pyarrow.fs.S3FileSystem(
                    region=region,
                    endpoint_override=None if endpoint.endswith(".amazonaws.com") else endpoint,
                    retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=ATTEMPTS),
                    # Ray copies files on Arrow's I/O threads, which must not then wait for uploads on the same pool.
                    background_writes=False,
                    **(identity or {"anonymous": True}),
                )
                self._filesystems[region] = keys, filesystem
            return self._filesystems[region][1]

    def _region(self, bucket: str) -> str:
        """Return a bucket's region, which S3 states even when it refuses the request. Other servers may not."""
        if bucket not in self._regions:
            client = self.client()
            try:
                response = client.head_bucket(Bucket=bucket)
            except client.exceptions.ClientError as error:
                response = error.response
            region = response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or client.meta.region_name
            self._regions[bucket] = DEFAULT_REGION if region == "aws-global" else region
        return self._regions[bucket]


@functools.cache
def connection() -> Connection:
    """Return this process's connection."""
    return Connection()


@contextmanager
def connected(action: str, path: str) -> Iterator[Connection]:
    """Yield this process's connection, and turn a failure of boto3 into a HaluError that names the cause."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield connection()
    except ClientError as error:
        code = error.response["Error"].get("Code", "")
        if error.operation_name.startswith("AssumeRole"):
            cause = f"the profile's role cannot be assumed ({code}). Check its role_arn and its source credentials"
        elif code == "AccessDenied" and not connection().credentials:
            cause = "no AWS credentials were found. Run `aws configure`, or set AWS_PROFILE"
        else:
            cause = CAUSES.get(code, str(error))
        raise HaluError(f"halu cannot {action} s3://{path}: {cause}.") from error
    except BotoCoreError as error:
        raise HaluError(f"halu cannot {action} s3://{path}: {error}") from error
