import csv
import gzip
import json
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halu.datasets import text
from halu.datasets.sources import DataConfig, iter_examples, read_examples
from halu.errors import HaluError
from halu.store.files import locate
from halu.tasks import QA

FORMATS = ["t.jsonl", "t.jsonl.gz", "t.csv", "t.tsv.gz", "t.parquet"]


def records(count):
    return [{"id": f"q{n}", "question": "Où?", "context": f"{n}\n" + "x" * 2000} for n in range(count)]


def save(file, rows):
    if file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
        return file
    with (gzip.open if file.suffix == ".gz" else open)(file, "wt", encoding="utf-8", newline="") as out:
        if "jsonl" in file.name:
            out.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            csv.writer(out, delimiter="\t" if "tsv" in file.name else ",").writerows([rows[0], *map(dict.values, rows)])
    return file


def read(file, **settings):
    return read_examples(DataConfig(str(file), **settings), QA, locate("unused"))


@pytest.mark.parametrize("name", FORMATS)
def test_rows_are_not_held_in_memory(tmp_path, name):
    rows = records(3000)
    examples = iter_examples(DataConfig(str(save(tmp_path / name, rows))), QA, locate("unused"))
    tracemalloc.start()
    try:
        assert all(e.context == row["context"] for e, row in zip(examples, rows, strict=True))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000, "the passages alone take 6 MB"


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv"])
def test_a_limit_ends_the_reading_before_a_bad_row(tmp_path, name):
    file = save(tmp_path / name, records(3))
    file.write_bytes(file.read_bytes() + b'"unfinished')
    assert len(read(file, limit=3)) == 3
    with pytest.raises(HaluError, match=r"line 4|row 5"):
        read(file)


def test_a_duplicate_id_is_found_however_far_apart(tmp_path):
    with pytest.raises(HaluError, match="row 501: duplicate id 'q0', first used in row 1"):
        read(save(tmp_path / "t.parquet", records(500) + records(1)))


@pytest.mark.parametrize("block", [1, 7, 50, 1000])
@pytest.mark.parametrize("indent", [None, 1])
def test_values_and_line_numbers_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch, block, indent):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", block)
    values = [{"a": list(range(n)), "é": None} for n in range(9)]
    content, expected = "", []
    for value in values:
        expected.append((content.count("\n") + 1, value))
        content += json.dumps(value, indent=indent, ensure_ascii=False) + "\n\n"
    file, last = tmp_path / "t.json", content.count("\n") + 1
    file.write_text(content, "utf-8", newline="\r\n")
    assert list(text.read_json(locate(file))) == expected
    for ending, cause in ((b'{"a": ]', "not valid JSON"), (b"{} {}", "there are two"), (b"\xe9", "the text is not")):
        file.write_bytes(content.encode() + ending)
        with pytest.raises(HaluError, match=f"line {last}: {cause}"):
            list(text.read_json(locate(file)))


def test_gzipped_parquet(tmp_path):
    plain = save(tmp_path / "t.parquet", records(3))
    (tmp_path / "t.parquet.gz").write_bytes(gzip.compress(plain.read_bytes()))
    assert read(tmp_path / "t.parquet.gz") == read(plain)


def test_an_error_in_a_parquet_file_ends_the_process_in_good_order(tmp_path):
    file = save(tmp_path / "t.parquet", records(3) * 2)
    code = f"from halu.datasets.sources import *; read_examples(DataConfig({str(file)!r}), QA, locate('.'))"
    for _ in range(3):
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert done.returncode == 1 and "duplicate id" in done.stderr
