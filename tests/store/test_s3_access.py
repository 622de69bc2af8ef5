"""These tests use a mock of S3 and STS on loopback, which is as strict as AWS about regions and expired keys."""

import os
import pickle
import re
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import pyarrow.fs
import pytest

from halu.errors import HaluError
from halu.store.files import locate
from halu.store.s3_connection import connection
from halu.store.store import Store
from tests.servers import mock_server

REGION = "eu-west-1"


class Aws:
    def __init__(self):
        self.valid_key, self.roles_assumed, self.minutes, self.regions = "USER", 0, 60, []
        self.objects = {"/far/store/a": b"first"}

    def __call__(self, method, url, headers, body):
        signed = re.search(r"Credential=(\w+)/\d+/([\w-]+)/", headers.get("Authorization", ""))
        key, region = signed.groups() if signed else (None, REGION)
        self.regions.append(region)
        if b"Action=AssumeRole" in body:
            return self.assume_role(body)
        located = {"x-amz-bucket-region": REGION}
        if region != REGION:
            return 301, located, b"<Error><Code>PermanentRedirect</Code></Error>"
        if key != self.valid_key:
            return 403, located, b"<Error><Code>AccessDenied</Code></Error>"
        path, query = urlsplit(url).path, parse_qs(urlsplit(url).query)
        if "list-type" in query:
            names = [name.removeprefix("/far/") for name in self.objects]
            found = [name for name in names if name.startswith(query.get("prefix", [""])[0])]
            entries = "".join(f"<Contents><Key>{name}</Key><Size>5</Size></Contents>" for name in found)
            return 200, {}, f"<ListBucketResult>{entries}</ListBucketResult>".encode()
        if method == "PUT":
            self.objects[path] = body
        if method == "DELETE":
            del self.objects[path]
        if method in ("PUT", "DELETE") or path == "/far":
            return 200, located, b""
        return (200, {}, self.objects[path]) if path in self.objects else (404, {}, b"")

    def assume_role(self, body):
        if b"forbidden" in body:
            return 403, {}, b"<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>"
        self.roles_assumed += 1
        self.valid_key = f"ROLE{self.roles_assumed}"
        ends = datetime.now(UTC) + timedelta(minutes=self.minutes)
        keys = f"<AccessKeyId>{self.valid_key}</AccessKeyId><SecretAccessKey>role-secret</SecretAccessKey>"
        keys += f"<SessionToken>role-token</SessionToken><Expiration>{ends.isoformat()}</Expiration>"
        result = f"<AssumeRoleResult><Credentials>{keys}</Credentials></AssumeRoleResult>"
        return 200, {}, f"<AssumeRoleResponse>{result}</AssumeRoleResponse>".encode()


@pytest.fixture
def aws(tmp_path, monkeypatch):
    profiles = "[default]\nregion=us-east-2\naws_access_key_id=USER\naws_secret_access_key=user-secret\n"
    for name in ("role", "forbidden"):
        profiles += f"[profile {name}]\nsource_profile=default\nrole_arn=arn:aws:iam::123456789012:role/{name}\n"
    (tmp_path / "config").write_text(profiles + "[profile nobody]\n")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with mock_server(aws := Aws()) as url:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
        connection.cache_clear()
        yield aws
    connection.cache_clear()


def test_a_bucket_outside_the_default_region_is_read_and_written(aws):
    root = Store.open("s3://far/store", write=True).root
    (root / "b").write(b"other")
    assert root.files() == {"a": 5, "b": 5} and (root / "b").read() == b"other"
    with pytest.raises(FileNotFoundError):
        (root / "c").read()


def test_aws_region_comes_before_the_default_region(aws, monkeypatch):
    monkeypatch.setenv("AWS_REGION", REGION)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    assert (Store.open("s3://far/store").root / "a").read() == b"first"
    assert set(aws.regions) == {REGION}


def test_a_role_is_assumed_once_and_no_pickle_holds_its_keys(aws, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "role")
    file = Store.open("s3://far/store", write=True).root / "a"
    assert file.read() == b"first" and aws.roles_assumed == 1
    sent = pickle.dumps((file, file.filesystem))
    assert not re.search(b"USER|ROLE|secret|token", sent)
    # A worker starts with no connection.
    connection.cache_clear()
    file, filesystem = pickle.loads(sent)
    assert file.read() == filesystem.open_input_stream(file.path).read() == b"first" and aws.roles_assumed == 2


def test_a_file_system_that_is_kept_outlives_its_credentials(aws, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_PROFILE", "role")
    aws.minutes = 1
    file = locate("s3://far/store/a")
    kept = file.filesystem
    assert kept.open_input_file(file.path).read() == b"first"
    aws.valid_key, aws.minutes = "none until the role is assumed again", 60
    pyarrow.fs.copy_files(file.path, str(tmp_path / "copy"), source_filesystem=kept)
    assert (tmp_path / "copy").read_bytes() == b"first"


def test_a_public_bucket_needs_no_credentials(aws, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "nobody")
    aws.valid_key = None
    assert locate("s3://far/store/a").read() == b"first"


@pytest.mark.parametrize(
    ("profile", "cause"),
    [("forbidden", "role cannot be assumed"), ("typo", "typo.* not be found"), ("nobody", "no AWS credentials")],
)
def test_a_profile_that_does_not_work_is_named_as_the_cause(aws, monkeypatch, profile, cause):
    monkeypatch.setenv("AWS_PROFILE", profile)
    with pytest.raises(HaluError, match=cause):
        Store.open("s3://far/store")


def test_a_write_outlasts_more_failures_than_the_clients_quota_of_retries(aws, monkeypatch):
    failures, answer = iter(range(60)), Aws.__call__

    def fail_at_first(self, method, *request):
        if method == "PUT" and next(failures, None) is not None:
            return 500, {}, b"<Error><Code>InternalError</Code></Error>"
        return answer(self, method, *request)

    monkeypatch.setattr(Aws, "__call__", fail_at_first)
    monkeypatch.setattr("time.sleep", lambda _: None)
    locate("s3://far/store/b").write(b"second")
    assert aws.objects["/far/store/b"] == b"second"
