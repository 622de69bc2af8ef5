"""Work is stored by example, so a changed data set costs only its new rows."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import halu
from halu.cli import main
from halu.errors import HaluError
from halu.labels.vocabulary import Vocabulary
from halu.models.config import ModelConfig, resolve_revision
from halu.store.files import Location

FORMAT_1 = Path(__file__).parents[1] / "stored/format-1/store"
TAPS = ["query_2", "output_mean_2", "logprobs"]


def computed(store, kind):
    """The rows that have ever been computed for this kind of artifact, as any other tool would read them."""
    return sum(len(pd.read_parquet(file)) for file in store.glob(f"artifacts/{kind}*/*-*-*.parquet"))


def rows_of_format_1():
    table = halu.table("tiny", FORMAT_1, ["question", "answers"])
    return [{"id": row.id, "question": row.question, "answers": list(row.answers)} for row in table.itertuples()]


@pytest.fixture
def collect(checkpoint, tmp_path, capsys):
    def collect(rows, *settings, command="collect"):
        (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
        experiment = {"model": checkpoint("llama"), "data": "questions.jsonl", "max_new_tokens": 6}
        experiment |= {"taps": {"layers": [2]}, "detectors": ["linear"], "resources": {"max_workers": 1}}
        (tmp_path / "tiny.yaml").write_text(json.dumps(experiment))
        status = main([command, str(tmp_path / "tiny.yaml"), "--store", str(tmp_path / "store"), *settings])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed

    return collect


@pytest.fixture
def rows(questions):
    return [json.loads(line) for line in questions.read_text().splitlines()]


def test_only_new_rows_are_computed_and_gc_frees_the_rows_that_no_run_uses(collect, rows, tmp_path):
    store = tmp_path / "store"

    def counts():
        return [computed(store, kind) for kind in ("generations", "taps-states_2", "labels")]

    assert "pid" not in collect(rows, "data.limit=40").err and counts() == [40] * 3
    [log] = store.glob("runs/tiny/logs/*.log")
    assert "outputs are hallucinated" in log.read_text() and "Dataset" in log.read_text()
    first = halu.table("tiny", store, TAPS)

    changed = [*rows[:39], rows[39] | {"question": "what is a corrected question"}, *rows[40:44]]
    assert "39 of 44 rows stored" in collect(changed, "--dry-run").out
    assert "Dataset" in collect(changed, "--verbose").err and counts() == [45] * 3
    pd.testing.assert_frame_equal(halu.table("tiny", store, TAPS)[:39], first[:39])

    # Another experiment has them reordered, under other ids, and one of them twice.
    renamed = [row | {"id": f"other-{at}"} for at, row in enumerate([*reversed(changed), changed[0]])]
    collect(renamed, "name=other")
    assert counts() == [45] * 3
    assert list(halu.table("other", store).output[:44]) == list(halu.table("tiny", store).output[::-1])

    relabelled = [changed[0] | {"answers": ["a corrected answer"]}, *changed[1:5]]
    collect(relabelled, "name=relabelled")
    assert counts() == [45, 45, 46] and halu.table("relabelled", store).hallucinated[0]

    for name in ("tiny", "other"):
        shutil.rmtree(store / "runs" / name)
    kept = halu.table("relabelled", store, TAPS)
    assert main(["gc", "--store", str(store), "--delete"]) == 0
    assert counts() == [40, 40, 41] and len(list(store.glob("indexes/*"))) == 1
    pd.testing.assert_frame_equal(halu.table("relabelled", store, TAPS), kept)


def test_a_run_of_format_1_grows_without_regenerating_though_its_copy_is_killed(
    collect, rows, checkpoint, tmp_path, monkeypatch
):
    store, rows = shutil.copytree(FORMAT_1, tmp_path / "store"), [*rows_of_format_1(), *rows[100:108]]
    # The fixture's model has these weights, but its files name another release of transformers.
    [plan] = store.glob("artifacts/generations-*/_plan.json")
    record = json.loads(plan.read_text())
    record["spec"]["revision"] = resolve_revision(ModelConfig(checkpoint("llama")))
    plan.write_text(json.dumps(record))
    old_files = {file: file.read_bytes() for file in store.glob("artifacts/*/*")}
    old, figures = halu.table("tiny", store, TAPS), halu.results("tiny", store)

    write, segments = Location.write, []

    def write_until_killed(file, content):
        segments.extend([file] * file.name.startswith("0" * 16))
        if len(segments) == 4:
            raise KeyboardInterrupt
        write(file, content)

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="interrupted"):
        patch.setattr(Location, "write", write_until_killed)
        collect(rows, command="run")
    assert 'is now called "tiny.1"' in collect(rows, command="run").err

    for kind in ("generations", "taps-states_2", "taps-logits"):
        files = list(store.glob(f"artifacts/{kind}*/*-*-*.parquet"))
        copied = sum(len(pd.read_parquet(file)) for file in files if file.name.startswith("0" * 16))
        assert (copied, computed(store, kind)) == (80, 88)
    pd.testing.assert_frame_equal(
        halu.table("tiny", store, TAPS)[:80].drop(columns="hallucinated"), old.drop(columns="hallucinated")
    )
    pd.testing.assert_frame_equal(halu.results("tiny.1", store), figures)
    assert all(file.read_bytes() == content for file, content in old_files.items())


def test_float32_outputs_and_taps_are_those_that_format_1_stored(checkpoint):
    from halu.inference.engine import Engine
    from halu.inference.interfaces import Request
    from halu.models.config import Prompting
    from halu.models.loading import load_model
    from halu.tasks import QA

    engine = Engine(load_model(ModelConfig(checkpoint("llama"), dtype="float32")), Prompting(QA, QA.prompt, 6))
    new = engine.generate(
        [Request(row["id"], question=row["question"]) for row in rows_of_format_1()], ["states_2", "logits"]
    )
    old = halu.table("tiny", FORMAT_1, TAPS).set_index("id")
    for row in new:
        assert row["text"] == old.output[row["id"]]
        for tap in TAPS:
            np.testing.assert_allclose(row[tap], old[tap][row["id"]], atol=1e-4)


def test_the_table_joins_text_label_split_and_taps(caption_run, capsys):
    _, store, results = caption_run
    table = halu.table("captions", store, taps=["query_2", "vision"])
    assert list(table.columns) == ["id", "group", "split", "output", "hallucinated", "query_2", "vision"]
    assert list(table.id) == [f"p{i}" for i in range(160)] and np.stack(table.query_2).shape == (160, 32)
    sides = table.dropna().groupby("split").hallucinated
    assert (sides.count()["test"], sides.sum()["test"]) == (results.n_test[0], results.n_test_hallucinated[0])
    assert (sides.count()["train"], sides.count()["validation"]) == (results.n_train[0], results.n_validation[0])
    assert all(map(Vocabulary.coco().mentions, table[table.hallucinated.eq(True)].output))
    assert main(["table", "captions", "--store", str(store), "--taps", "query_2", "--format", "json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed[7]["output"] == table.output[7] and printed[7]["query_2"] == table.query_2[7].tolist()
    with pytest.raises(HaluError, match=r"no column 'query_3'\. Did you mean query_"):
        halu.table("captions", store, taps=["query_3"])
