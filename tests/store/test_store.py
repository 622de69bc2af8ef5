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
from halu.store.artifact import RECIPE
from halu.store.files import locate
from halu.store.index import ExampleIndex
from halu.store.keys import input_key, output_key
from halu.store.parquet import to_arrays, to_parquet, to_table
from halu.store.records import fingerprint
from halu.store.rows import Rows, StoredColumns
from halu.store.s3_connection import connection
from halu.store.store import Store
from halu.store.writer import SegmentWriter
from tests.servers import wait_for

SCHEMA = pa.schema({"text": pa.string(), "query_1": VECTOR})
SEGMENTS = [["a", "b"], ["c"], ["d", "007"]]


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return Store.open(tmp_path / "a store" if request.param == "folder" else request.getfixturevalue("s3_uri"), True)


def rows_of(keys, text="x"):
    return [{"key": key, "text": text + key, "query_1": np.float32([ord(key[0]), 1e30])} for key in keys]


def filled(store):
    artifact = store.artifact("things", 1, SCHEMA, setting=1)
    artifact.create()
    for keys in SEGMENTS:
        artifact.append(rows_of(keys))
    return artifact


def texts(artifact, *keys):
    return artifact.find(pa.array(keys, pa.string())).values("text").to_pylist()


def index_of(artifact, ids):
    return ExampleIndex(pa.table({"id": ids, "group": ids}), {"things": artifact.find(pa.array(ids))})


def test_rows_are_found_by_key_and_a_missing_key_has_no_row(store):
    assert texts(store.artifact("things", 1, SCHEMA, setting=1), "a") == [None]
    artifact = filled(store)
    assert texts(artifact, "007", "new", "a", None, "007", "c") == ["x007", None, "xa", None, "x007", "xc"]
    artifact.append([{"key": "bad", "error": "too long"}])
    assert artifact.find(pa.array(["bad", "a", "bad"])).errors == {0: "too long", 2: "too long"}


def test_of_many_writers_the_same_one_always_wins(store):
    artifact = store.artifact("things", 1, SCHEMA)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda writer: artifact.append(rows_of(["a"], str(writer))), range(8)))
    [first] = texts(artifact, "a")
    artifact.append(rows_of(["b", "a"], "later"))
    assert texts(artifact, "a", "b") == [first, "laterb"] and len(artifact.folder.files()) == 9


def test_a_saved_index_keeps_its_rows_when_another_would_win(store):
    artifact = filled(store)
    name = index_of(artifact, ["d", "gone", "a"]).save(store)
    (artifact.folder / "0-from-a-slow-clock.parquet").write(to_parquet(to_table(rows_of(["a"], "other"), SCHEMA)))
    assert texts(artifact, "a") == ["othera"]
    kept = ExampleIndex.load(store, name, {"things": artifact.name})
    assert [row["text"] for row in kept.read("things", ["text"])] == ["xd", None, "xa"]
    assert kept.save(store) == name


def test_a_truncated_segment_counts_as_missing(store):
    artifact = filled(store)
    index, file = index_of(artifact, ["a", "d"]), artifact.folder / artifact.segments()[2]
    file.write(file.read()[:-20])
    assert texts(artifact, "a", "c", "d") == ["xa", "xc", None]
    with pytest.raises(HaluError, match="If the file is damaged"):
        index.read("things", ["text"])


def test_what_is_made_from_an_output_is_keyed_by_that_very_output():
    key = input_key("Who?", None, None, None)
    assert output_key(key, [[1, 2], "Ada"]) == output_key(key, [[1, 2], "Ada"]) != output_key(key, [[3], "Ada"])
    inputs = [
        ("Who?", None, None, ""),
        ("Who?", "", None, None),
        (None, "Who?", None, None),
        (None, None, "Who?", None),
    ]
    assert len({key, *(input_key(*parts) for parts in inputs)}) == 5


def test_a_recipe_is_named_by_its_version_and_not_by_settings_that_are_unset(tmp_path):
    store = Store.open(tmp_path)
    name = store.artifact("things", 1, SCHEMA, setting=1).name
    assert store.artifact("things", 1, SCHEMA, setting=1, adapter=None).name == name
    assert store.artifact("things", 2, SCHEMA, setting=1).name != name


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from("abcdefgh"), min_size=1), max_size=5), st.lists(st.sampled_from("abcdefghz")))
def test_a_key_finds_its_first_row_whatever_the_segments(tmp_path_factory, segments, keys):
    artifact, first = Store.open(tmp_path_factory.mktemp("store")).artifact("things", 1, SCHEMA), {}
    for number, own in enumerate(segments):
        artifact.append(rows_of(own, str(number)))
        first = {key: f"{number}{key}" for key in own} | first
    assert texts(artifact, *keys) == [first.get(key) for key in keys]


def test_finished_rows_are_stored_while_the_worker_goes_on_and_after_an_error(store):
    artifact, reported = store.artifact("things", 1, SCHEMA), []
    with pytest.raises(ZeroDivisionError), SegmentWriter({"things": artifact}, "task", reported.append) as writer:
        writer.flush_seconds = 0.1
        writer.add({"things": rows_of("a")[0]})
        wait_for(lambda: artifact.keys_tagged("task") == {"a"})
        writer.add({"things": rows_of("b")[0]})
        _ = 1 / 0
    assert artifact.keys_tagged("task") == {"a", "b"} and not artifact.keys_tagged("other") and reported == [1, 1]


def test_a_file_is_created_once_without_hard_links(store, monkeypatch):
    monkeypatch.delattr("os.link")
    file = store.root / "finalist.json"
    assert [file.create(b"first"), file.create(b"second"), file.read()] == [True, False, b"first"]
    assert list(store.root.files()) == ["finalist.json"]


def test_rows_join_by_id(store):
    rows = Rows(StoredColumns(index_of(filled(store), ["a", "b", "c", "d", "007"])), ["007", "a", "c"])
    assert rows["text"] == ["x007", "xa", "xc"] and rows["group"] == ["007", "a", "c"]
    np.testing.assert_array_equal(rows.matrix("query_1"), np.float32([[48, 1e30], [97, 1e30], [99, 1e30]]))
    assert rows.reduce("text", lambda row, text: (row, text)) == [(0, "x007"), (1, "xa"), (2, "xc")]


def test_a_newer_format_is_refused(store):
    (filled(store).folder / RECIPE).write(json.dumps({"format": 99}).encode())
    with pytest.raises(HaluError, match=r"format 99.*upgrade halu"):
        store.changed_settings(store.artifact("things", 1, SCHEMA, setting=2))


def test_redone_work_names_the_setting_that_changed(store):
    filled(store)
    assert store.changed_settings(store.artifact("things", 1, SCHEMA, setting=2)) == ["setting"]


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
    connection.cache_clear()
    with pytest.raises(HaluError, match="the secret key is wrong"):
        Store.open("s3://halu/x")
    connection.cache_clear()


@pytest.mark.parametrize(("code", "cause"), [("ExpiredToken", "have expired"), ("AccessDenied", "no permission")])
def test_refusals_that_only_aws_gives_are_named(seaweed, code, cause):
    from botocore.stub import Stubber

    with Stubber(connection().client(attempts=2)) as aws, pytest.raises(HaluError, match=f"cannot write to .*{cause}"):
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
    rows = [{"key": text, "tokens": states} for text, states in cells]
    table = pa.parquet.read_table(pa.BufferReader(to_parquet(to_table(rows, pa.schema({"tokens": pa.list_(VECTOR)})))))
    assert table["key"].to_pylist() == [text for text, _ in cells]
    assert [a.tolist() for a in to_arrays(table["tokens"])] == [states.tolist() for _, states in cells]


@settings(max_examples=50, derandomize=True)
@given(st.dictionaries(st.text(), st.integers() | st.text(), min_size=1))
def test_a_fingerprint_ignores_key_order_and_no_value(spec):
    assert fingerprint(spec) == fingerprint(dict(reversed(spec.items())))
    assert all(fingerprint(spec | {key: [value]}) != fingerprint(spec) for key, value in spec.items())
