import base64
import csv
import io
import json
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halu.report.formats import render, render_arrow, streaming

TRICKY = "=1+1 & 50% <b>|_x_ \\input{a}\x1b[2J"
ROWS = [
    {"id": TRICKY, "auroc": 0.71234, "auroc_low": 0.6, "auroc_high": 0.8, "difference": -0.5},
    {"id": "007", "auroc": None, "auroc_low": None, "auroc_high": None, "difference": 0.25},
]


def text(format):
    return render(ROWS, format).decode()


def test_json_and_parquet_are_exact():
    assert json.loads(text("json")) == ROWS
    assert pd.read_parquet(io.BytesIO(render(ROWS, "parquet")))["id"].tolist() == [TRICKY, "007"]


def test_csv_keeps_formulas_as_text_and_numbers_as_numbers():
    first = next(csv.DictReader(io.StringIO(text("csv"))))
    assert (first["id"], first["difference"], first["auroc"]) == (f"'{TRICKY}", "-0.5", "0.71234")


def test_text_stays_text_in_tables_for_reading():
    assert r"=1+1 \& 50\% \textless{}b\textgreater{}\textbar{}\_x\_ \textbackslash{}input\{a\}" in text("latex")
    assert r"=1+1 \& 50% \<b\>\|\_x\_ \\input{a}" in text("markdown")
    assert "\x1b" not in text("table") and "0.712 [0.600, 0.800]" in text("table") and "007" in text("table")


def test_taps_and_pictures_are_whole_in_files_and_brief_for_reading():
    tap = pa.array([[0.5] * 4096, None], pa.list_(pa.float32()))
    table = pa.table({"tap": tap, "tokens": [[[1.0, 2.0]] * 5, []], "image": [b"\xff\xd8\x00", None]})
    first = json.loads(render_arrow(table, "json"))[0]
    in_csv = next(csv.DictReader(io.StringIO(render_arrow(table, "csv").decode())))
    assert first["tap"] == json.loads(in_csv["tap"]) == [0.5] * 4096
    assert base64.b64decode(first["image"]) == base64.b64decode(in_csv["image"]) == b"\xff\xd8\x00"
    for format in ("table", "markdown", "latex"):
        shown = render_arrow(table, format).decode()
        assert "0.5, 0.5, 0.5, …" in shown and "(4096 numbers)" in shown and len(shown) < 500
        assert "(5 × 2 numbers)" in shown and "3 bytes" in shown


@pytest.mark.parametrize("recommended", ["b", None])
def test_the_recommendation_is_said_once(recommended):
    rows = [
        {"detector": name, "winner": name != "c", "recommended": name == recommended, "vs_winner": -0.1}
        for name in "abc"
    ]
    shown = render(rows, "table").decode()
    [line] = [line for line in shown.splitlines() if "recommended" in line]
    assert line.startswith("b " if recommended else "No detector has beaten chance") and "False" not in shown


SCHEMA = pa.schema({"id": pa.string(), "risk": pa.float64(), "error": pa.string()})
STREAMED = [{"id": TRICKY, "risk": 0.5, "error": None}, {"id": "b", "risk": None, "error": "It is\nbroken."}]


def interrupted(format, tmp_path):
    """Stream two batches to a file and then fail. Returns what the file held after the first, and at the end."""
    path = tmp_path / format
    with path.open("wb") as file, suppress(KeyboardInterrupt), streaming(file, SCHEMA, format) as write:
        write([{"id": TRICKY, "risk": 0.5}])
        early = path.read_bytes()
        write([{"error": "It is\nbroken.", "id": "b"}])
        raise KeyboardInterrupt
    return early, path.read_bytes()


def test_streamed_files_are_flushed_and_stay_whole_when_interrupted(tmp_path):
    early, whole = interrupted("json", tmp_path)
    assert json.loads(early + b"]") == STREAMED[:1] and json.loads(whole) == STREAMED
    assert interrupted("csv", tmp_path) == (render(STREAMED[:1], "csv"), render(STREAMED, "csv"))
    assert pq.read_table(pa.BufferReader(interrupted("parquet", tmp_path)[1])).to_pylist() == STREAMED


@pytest.mark.parametrize(("format", "head", "foot"), [("table", 2, 0), ("markdown", 2, 0), ("latex", 4, 2)])
def test_a_streamed_table_for_reading_has_one_heading_and_a_line_for_each_row(tmp_path, format, head, foot):
    early, whole = (content.decode().splitlines() for content in interrupted(format, tmp_path))
    assert len(early) == head + 1 and len(whole) == head + 2 + foot and sum("risk" in line for line in whole) == 1
    assert "0.500" in early[-1] and "\x1b" not in early[-1] and "It is broken." in whole[head + 1]
