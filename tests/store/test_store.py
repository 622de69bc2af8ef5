"""The same tests on a folder and on a real S3 server."""

import json
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from halu.errors import HaluError
from halu.features.columns import VECTOR
from halu.store import s3
from halu.store.artifact import MANIFEST, PLAN, Artifact
from halu.store.files import locate
from halu.store.parquet import to_arrays, to_parquet, to_table
from halu.store.records import fingerprint
from halu.store.rows import Rows, StoredColumns
from halu.store.store import Store

SCHEMA = pa.schema({"text": pa.string(), "query_1": VECTOR})
SHARDS = [["a", "b"], ["c"], ["d", "007"]]


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return Store.open(tmp_path / "a store" if request.param == "folder" else request.getfixturevalue("s3_uri"), True)


def shard(ids, text="x"):
    return to_table([{"id": id, "text": text + id, "query_1": np.float32([ord(id[0]), 1e30])} for id in ids], SCHEMA)


def filled(store, kind="things", upstream=None):
    artifact = store.artifact(kind, {"setting": 1})
    artifact.plan(lambda: SHARDS)
    for at in artifact.missing(upstream):
        artifact.write(at, shard(SHARDS[at]), upstream and upstream.note(at)["digest"])
    artifact.finish()
    return artifact


def test_a_rerun_does_only_the_missing_shards_and_the_manifest_comes_last(store):
    artifact = store.artifact("things", {"setting": 1})
    artifact.plan(lambda: SHARDS)
    artifact.write(1, shard(["c"]))
    with pytest.raises(HaluError, match="lacks shard 0"):
        artifact.finish()
    again = store.artifact("things", {"setting": 1})
    again.plan(lambda: [["another", "plan"]])
    assert (again.shards, again.missing()) == (SHARDS, [0, 2])
    assert MANIFEST not in again.folder.files()
    assert filled(store).missing() == [] and MANIFEST in again.folder.files()


def test_the_first_of_many_writers_wins(store):
    artifact = store.artifact("things", {})
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda writer: artifact.write(0, shard(["a"], str(writer))), range(8)))
    assert sum(won) == 1 and artifact.read_shard(0)["text"].to_pylist() == [f"{won.index(True)}a"]
    assert list(artifact.folder.files()) == ["shard-00000.parquet"]


def test_a_truncated_shard_is_redone_with_what_was_made_from_it(store):
    upstream = filled(store)
    downstream = filled(store, "derived", upstream)
    file = upstream.folder / "shard-00002.parquet"
    file.write(file.read()[:-20])
    assert upstream.missing() == [2]
    upstream.write(2, shard(SHARDS[2], "another text"))
    upstream.finish()
    assert downstream.missing(upstream) == [2] and downstream.note(2) is None


def test_a_shard_that_is_redone_the_same_keeps_what_was_made_from_it(store):
    downstream = filled(store, "derived", filled(store))
    (filled(store).folder / "shard-00000.parquet").delete()
    assert downstream.missing(filled(store)) == []


def test_rows_join_by_id(store):
    rows = Rows(StoredColumns(dict.fromkeys(SCHEMA.names, filled(store))), ["007", "a", "c"])
    assert rows["text"] == ["x007", "xa", "xc"]
    np.testing.assert_array_equal(rows.matrix("query_1"), np.float32([[48, 1e30], [97, 1e30], [99, 1e30]]))
    assert filled(store).read(["text"], ["d", "b"])["text"].to_pylist() == ["xd", "xb"]


def test_a_newer_format_is_refused(store):
    artifact = filled(store)
    (artifact.folder / PLAN).write(json.dumps({"format": 99}).encode())
    with pytest.raises(HaluError, match=r"format 99.*upgrade halu"):
        Artifact(artifact.folder).missing()


def test_redone_work_names_the_setting_that_changed(store):
    filled(store)
    assert store.changed_settings(store.artifact("things", {"setting": 2})) == ["setting"]


def test_deleting_a_folder_spares_its_namesakes(store):
    for name in ("one/a", "one/deep/b", "one-more/c"):
        (store.root / name).write(b"x")
    (store.root / "one").delete()
    assert store.root.files(recursive=True) == {"one-more/c": 1}


def test_listings_go_past_one_page(s3_uri):
    folder = locate(s3_uri)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda at: (folder / f"{at}").write(b""), range(1010)))
    assert len(folder.files()) == 1010


def test_access_is_checked_by_name(seaweed, monkeypatch):
    with pytest.raises(HaluError, match="the bucket does not exist"):
        Store.open("s3://no-such-bucket/x")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    s3.client.cache_clear()
    with pytest.raises(HaluError, match="the secret key is wrong"):
        Store.open("s3://halu/x")
    s3.client.cache_clear()


@pytest.mark.parametrize(("code", "cause"), [("ExpiredToken", "have expired"), ("AccessDenied", "no permission")])
def test_refusals_that_only_aws_gives_are_named(seaweed, code, cause):
    from botocore.stub import Stubber

    with Stubber(s3.client(attempts=2)) as aws, pytest.raises(HaluError, match=f"cannot write to .*{cause}"):
        aws.add_response("list_objects_v2", {})
        aws.add_client_error("put_object", code)
        Store.open("s3://halu/x", write=True)


def test_other_tools_read_an_artifact_as_numbers(tmp_path):
    folder = filled(Store.open(tmp_path)).folder
    assert pd.read_parquet(folder.path)["query_1"][2][0] == 99
    assert duckdb.sql(f"select max(query_1[1]) from '{folder}/*.parquet'").fetchall() == [(100,)]


FLOATS = st.floats(width=32, allow_nan=False)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.text(), arrays(np.float32, st.tuples(st.integers(0, 4), st.just(3)), elements=FLOATS)),
        min_size=1,
    )
)
def test_text_and_per_token_states_come_back_exactly(cells):
    rows = [{"id": text, "tokens": states} for text, states in cells]
    table = pa.parquet.read_table(pa.BufferReader(to_parquet(to_table(rows, pa.schema({"tokens": pa.list_(VECTOR)})))))
    assert table["id"].to_pylist() == [text for text, _ in cells]
    assert [a.tolist() for a in to_arrays(table["tokens"])] == [states.tolist() for _, states in cells]


@settings(max_examples=50, derandomize=True)
@given(st.dictionaries(st.text(), st.integers() | st.text(), min_size=1))
def test_a_fingerprint_ignores_key_order_and_no_value(spec):
    assert fingerprint(spec) == fingerprint(dict(reversed(spec.items())))
    assert all(fingerprint(spec | {key: [value]}) != fingerprint(spec) for key, value in spec.items())
