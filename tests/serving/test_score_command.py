import csv
import io
import json
import signal
import subprocess
import sys

import pandas as pd
import pytest

import halu
from halu.cli import main
from halu.errors import HaluError
from tests import servers, tiny

LOGGED = "id,prompt,response,hallucinated\n1,what is there,a red bus,no\n2,what is big,I don't know.,\n3,a cat,,\n"
COLUMNS = ["id", "risk", "flagged", "status", "output", "error"]


@pytest.fixture
def score(baseline, tmp_path, capsysbinary):
    def run(table, *options, detector="perplexity"):
        (tmp_path / "table.csv").write_text(table)
        folder = baseline(detector)
        # Saving the first tiny model imports DeepSpeed, which logs to standard output.
        capsysbinary.readouterr()
        status = main(["score", str(folder), str(tmp_path / "table.csv"), *options])
        out, err = capsysbinary.readouterr()
        return status, out, err.decode()

    return run


@pytest.mark.parametrize(
    "columns",
    [
        ["--columns", "output=response,question=prompt"],
        ["--columns", "{output: response, question: prompt}"],
        ["--columns", "output=response", "--columns", "question=prompt"],
    ],
)
def test_columns_name_the_logged_output_and_a_non_answer_is_no_error(score, columns):
    status, out, err = score(LOGGED, *columns, "--format", "json")
    assert status == 0 and "3/3" in err
    assert [(row["output"], row["status"], row["flagged"], row["risk"] is None) for row in json.loads(out)] == [
        ("a red bus", "scored", True, False),
        ("I don't know.", "refusal", False, True),
        ("", "empty", False, True),
    ]


@pytest.mark.parametrize(
    ("table", "column"),
    [
        ("question,response,hallucinated\na dog,a red bus,no\n", "response"),
        ("question,response\na dog,a red bus\n", "response"),
        ("question,v2,hallucinated\na dog,a red bus,no\n", "v2"),
    ],
)
def test_a_logged_output_is_never_passed_over_for_a_generated_one(score, table, column):
    status, out, err = score(table)
    assert (status, out) == (1, b"") and f"--columns output={column}" in err and "data.columns" not in err


def test_a_doubtful_column_that_scoring_does_not_use_stops_nothing(score):
    logged = "question,response,hallucinated\na dog,a red bus,no\n"
    assert score(logged, detector="constant")[0] == 0
    assert score("question,output,correct\na dog,a red bus,1\n")[0] == 0
    status, out, _ = score(logged, "--columns", "output=null", "--format", "json")
    assert status == 0 and json.loads(out)[0]["output"] != "a red bus"


@pytest.mark.parametrize("text", ["response", "{output: [a]}", "{output"])
def test_unreadable_columns_are_refused_with_an_example(score, text):
    status, _, err = score(LOGGED, "--columns", text)
    assert status == 1 and "output=response" in err


def test_python_takes_columns_for_tables_and_dictionaries(baseline, tmp_path):
    (table := tmp_path / "table.csv").write_text(LOGGED)
    guard, columns = halu.load(baseline("perplexity")), {"output": "response", "question": "prompt"}
    rows = guard.score([table, {"prompt": "what is there", "response": "a red bus"}], columns=columns)
    assert rows[0]["output"] == "a red bus" and rows[3]["risk"] == pytest.approx(rows[0]["risk"], abs=1e-5)
    with pytest.raises(HaluError, match="response"):
        guard.score(table, columns={"question": "prompt"})


@pytest.mark.parametrize("format", ["json", "csv", "parquet"])
def test_columns_do_not_depend_on_the_first_rows(score, format):
    outputs = ["dog " * 600] * 2 + [tiny.sentence(i, 3) for i in range(9)]
    read = {"json": pd.read_json, "csv": pd.read_csv, "parquet": pd.read_parquet}[format]
    for order in (outputs, outputs[::-1]):
        status, out, err = score("question,output\n" + "".join(f"a,{text}\n" for text in order), "--format", format)
        table = read(io.BytesIO(out))
        assert list(table.columns) == COLUMNS and list(table.id.astype(int)) == list(range(1, 12))
        assert list(table.risk.isna()) == list(table.error.notna()) == [len(text) > 999 for text in order]
        assert status == 1 and "2 of 11 inputs have no risk" in err


def test_a_table_too_long_to_count_is_read_as_it_is_scored(baseline, monkeypatch):
    monkeypatch.setattr("halu.serving.inputs.AHEAD_ROWS", 3)
    guard, inputs = halu.load(baseline("perplexity")), [{"question": tiny.sentence(i, 3)} for i in range(40)]
    waiting = iter(inputs)
    batches = guard.stream(waiting)
    first = next(batches)
    assert waiting.__length_hint__() > 30
    streamed = first + [row for batch in batches for row in batch]
    assert streamed == [row | {"risk": pytest.approx(row["risk"], abs=1e-4)} for row in guard.score(inputs)]


@pytest.mark.parametrize(("format", "how"), [("csv", signal.SIGKILL), ("json", signal.SIGTERM)])
def test_a_kill_keeps_the_rows_that_were_scored(baseline, tmp_path, format, how):
    (table := tmp_path / "table.csv").write_text("question,output\n" + "what is there,a red bus\n" * 20_000)
    command = [sys.executable, "-m", "halu", "score", baseline("perplexity"), table, "--format", format]
    with (out := tmp_path / "out").open("wb") as file, subprocess.Popen(command, stdout=file) as process:
        servers.wait_for(lambda: out.read_text().count("\n") > 3, pause=0.02)
        process.send_signal(how)
    rows = json.loads(out.read_text()) if format == "json" else list(csv.DictReader(out.read_text().splitlines()))
    assert 2 < len(rows) < 20_000 and process.returncode != 0
    assert [(row["id"], row["status"]) for row in rows] == [(str(at + 1), "scored") for at in range(len(rows))]
