import csv
import gzip
import io
import json
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halu.datasets import text
from halu.datasets.cells import MAX_CELL_CHARACTERS, Row
from halu.datasets.tables import read_rows
from halu.errors import HaluError
from halu.store.files import locate

CLEAN = 'id,question,wrong_answers,hallucinated\n007,"Où, donc?",a;b,1\n8,Why?,[],0\n'
LINES = (
    '{"id": "007", "question": "Où, donc?", "wrong_answers": ["a", "b"], "hallucinated": true}\n'
    '{"id": 8, "question": "Why?", "wrong_answers": [], "hallucinated": 0}\n'
)
RECORDS = [json.loads(line) for line in LINES.splitlines()]
EXPECTED = [("007", "Où, donc?", ("a", "b"), True), ("8", "Why?", (), False)]


def read(file, content=None):
    if content is not None:
        file.write_bytes(content.encode() if isinstance(content, str) else content)
    rows = read_rows(locate(file), ["question"], ["id", "wrong_answers", "hallucinated"])
    return [(r.text("id"), r.text("question"), r.texts("wrong_answers"), r.flag("hallucinated")) for r in rows]


def cell(value):
    return Row(locate("t.csv"), 3, {"c": value})


SAVED = {
    "clean.csv": CLEAN,
    "windows.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title.csv": "Questions, March\nid,2024\n\n" + CLEAN,
    "gaps.csv": CLEAN.replace("\n", "\n,,,\n\n"),
    "joined.csv": CLEAN + "\ufeff" + CLEAN.splitlines()[0],
    "header.csv": CLEAN.replace("id,question,wrong_answers", " ID , Question,Wrong Answers"),
    "excel.csv": 'sep=;\nid;question;wrong_answers;hallucinated;\n007;Où, donc?;"a;b";TRUE;\n8;Why?;[];no;',
    "tabs.tsv": 'id\tquestion\twrong_answers\thallucinated\n007\tOù, donc?\t["a", "b"]\tyes\n8\tWhy?\t[]\t0',
    "pandas.csv": "," + CLEAN.replace("\n", "\n0,", 2).replace("a;b,1", "\"['a', 'b']\",1.0"),
    "zipped.csv.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl": LINES,
    "lines.json": "\ufeff" + LINES.replace("\n", "\r\r").replace('"id"', '"ID"'),
    "array.json": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    assert read(tmp_path / name, SAVED[name]) == EXPECTED


def test_parquet(tmp_path):
    records = [record | {"id": str(record["id"]), "hallucinated": int(record["hallucinated"])} for record in RECORDS]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet") == EXPECTED


REFUSED = [
    ("t.csv", None, "no such file"),
    ("t.csv", "", "no rows"),
    ("t.csv", "id,question\n", "no rows"),
    ("t.csv", "id;qestion\n1;Why?", "no column 'question'; rename 'qestion'"),
    ("t.csv", "prompt,kind\nWhy?,question\nHow?,question", "no column 'question'; it has 'prompt', 'kind'"),
    ("t.csv", "question,halucinated\nWhy?,1", "'halucinated' meant as 'hallucinated'"),
    ("t.csv", "question,Question\na,b", "row 1: two columns are named 'question'"),
    ("t.csv", "id,question\n\n1,Why, then?", "row 3: 3 cells under a header of 2"),
    ("t.csv", "id,question,hallucinated\n1,0", "row 2: 2 cells under a header of 3"),
    ("t.csv", 'id,question\n1,"Why?\n2,How?', "row 2: .*check the quotes"),
    ("t.csv", "question,hallucinated\nWhy?,maybe", "row 2: 'hallucinated' is 'maybe'"),
    ("t.csv", "question\nOù?".encode("cp1252"), "line 2: the text is not UTF-8"),
    ("t.csv", "question\n" + "a" * (MAX_CELL_CHARACTERS + 1), "row 2: .*limit"),
    ("t.csv.gz", gzip.compress(CLEAN.encode())[:-9], "cannot read"),
    ("t.jsonl", LINES + '{"question": ', "line 3: not valid JSON"),
    ("t.jsonl", LINES + "[1]", "row 3: expected a JSON object"),
    ("t.jsonl", '{"question": "a", "question": "b"}', "line 1: .*'question' twice"),
    ("t.jsonl", '{"question": {"0": "a"}}', "row 1: .*expected text"),
    ("t.jsonl", '{"question": "\\ud83d"}', "row 1: .*surrogate"),
    ("t.jsonl", json.dumps({"question": "a" * (MAX_CELL_CHARACTERS + 1)}), "row 1: .*limit"),
    ("t.json", "[" * 100_000, "not valid JSON"),
    ("t.parquet", CLEAN, "not valid Parquet"),
    ("t.xlsx", "PK", "save it as .csv"),
]


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED, ids=[cause for *_, cause in REFUSED])
def test_a_refusal_names_the_file_and_the_cause(tmp_path, name, content, cause):
    with pytest.raises(HaluError, match=cause) as refusal:
        read(tmp_path / name, content)
    assert str(tmp_path / name) in str(refusal.value)


def test_the_size_limit_counts_what_a_gzip_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 1000)
    with pytest.raises(HaluError, match="limit of 1,000 bytes"):
        read(tmp_path / "t.csv.gz", gzip.compress(b"question\n" * 1000))


@pytest.mark.parametrize(
    ("value", "items"),
    [
        ("", None),
        (float("nan"), None),
        ("1,000", ("1,000",)),
        ("Washington, D.C.;", ("Washington, D.C.",)),
        ("[1969, 1.10]", ("1969", "1.10")),
        (1969.0, ("1969",)),
        (["a;b", "a;b", ""], ("a;b",)),
    ],
)
def test_lists(value, items):
    assert cell(value).texts("c") == items


@pytest.mark.parametrize("value", ["Paris, Lyon", "a|b", "1,2", "a\nb", "['a' 'b']", "[a, b]", '[["a"]]'])
def test_a_doubtful_list_is_refused(value):
    with pytest.raises(HaluError, match=r"t\.csv, row 3: 'c' is"):
        cell(value).texts("c")


def test_names_ignore_case_and_spacing():
    assert cell(" Dog, Hot  DOG;dog").names("c") == ("dog", "hot dog")


@pytest.mark.parametrize("seed", range(30))
def test_what_a_csv_writer_wrote_comes_back(tmp_path, seed):
    chance = random.Random(seed)

    def phrase():
        return "x" + "".join(chance.choices(" ,;\t|\"'\n[]\\é波0", k=chance.randrange(12))) + "y"

    rows = [(f"{n:03}", phrase(), (phrase() + "1", phrase()), chance.random() < 0.5) for n in range(25)]
    content = io.StringIO()
    writer = csv.writer(
        content, delimiter=chance.choice(",;\t"), quoting=chance.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    )
    writer.writerows([["Log"]] * chance.randrange(3) + [["id", "question", "wrong_answers", "hallucinated"]])
    writer.writerows((id_, question, json.dumps(items), flag) for id_, question, items, flag in rows)
    assert read(tmp_path / "t.csv", content.getvalue()) == rows


def test_importing_the_readers_loads_nothing_heavy():
    code = "import sys, halu.datasets.sources, halu.datasets.captions; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "ray", "pydantic", "pandas", "PIL"} & set(loaded.split())
