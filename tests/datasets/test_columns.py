import json

import pytest

from halu.datasets.sources import DataConfig, read_examples
from halu.datasets.tables import HEAD_ROWS
from halu.errors import HaluError
from halu.store.files import locate
from halu.tasks import CAPTION, QA


@pytest.fixture
def read(tmp_path):
    def read(content, task=QA, **columns):
        file = tmp_path / ("t.csv" if isinstance(content, str) else "t.jsonl")
        file.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
        return read_examples(DataConfig(str(file), columns=columns), task, locate(tmp_path))

    return read


def test_columns_are_mapped_whatever_their_case_and_spacing(read, capsys):
    log = "My log\nPrompt,Model Reply,Bad?,output,Time\nWho?,Tom,yes,old,3\n"
    [example] = read(log, question="prompt", output="MODEL-reply", Hallucinated="bad?", group="Prompt")
    assert (example.question, example.output, example.hallucinated, example.group) == ("Who?", "Tom", True, "Who?")
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith("t.csv: halu ignores the columns 'output', 'Time'.")


def test_a_column_that_is_mapped_loses_its_own_meaning(read, capsys):
    [example] = read("question,output\nWho?,Tom", answers="output")
    assert (example.answers, example.output, capsys.readouterr().err) == (("Tom",), None, "")


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"outptu": "response"}, "'outptu', which is not a column of the task 'qa'. Did you mean output"),
        ({"Bot": "output"}, "write data.columns.output=Bot"),
        ({"objects": "response"}, "not a column of the task 'qa'"),
        ({"output": "respons"}, "no such column. Did you mean response"),
        ({"output": " "}, "is empty"),
        ({"question": None, "hallucinated": None}, "needs a question"),
        ({"output": "response", "hallucinated": "correct"}, "reversed. Set data.columns.not_hallucinated=correct"),
        ({"hallucinated": "correct", "not_hallucinated": "correct"}, "Keep one"),
    ],
)
def test_a_wrong_setting_is_named(read, columns, cause):
    with pytest.raises(HaluError, match=cause):
        read("question,Response,correct\nWho?,Tom,1", **columns)


@pytest.mark.parametrize("name", ["response", "What it said"])
def test_labels_without_an_output_are_refused(read, name):
    log = f"question,topic,{name},hallucinated\nWho?,art,Tom did,no"
    for columns in ({}, {"output": None}):
        with pytest.raises(HaluError, match=f"no column 'output'.* set data.columns.output='?{name}"):
            read(log, **columns)
    assert read(log, output=name)[0].output == "Tom did"
    assert read(log, output=None, hallucinated=None)[0].hallucinated is None


@pytest.mark.parametrize("before", [1, HEAD_ROWS + 1])
@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ({"hallucinated": True}, "has a label and no 'output'"),
        ({"hallucinated": False, "output": None}, "has a label and no 'output'"),
        ({"response": "Ann"}, "has 'response' where others have 'output'"),
        ({"output": "Ann", "is_hallucinated": 1}, "has 'is_hallucinated' where others have 'hallucinated'"),
    ],
)
def test_one_row_that_differs_is_refused(read, before, last, cause):
    rows = [{"question": "Who?", "output": "Tom", "hallucinated": False}] * before
    with pytest.raises(HaluError, match=f"row {before + 1}: this row {cause}"):
        read([*rows, {"question": "Why?"} | last])


def test_columns_that_begin_late_in_a_file_count_too(read):
    rows = [*[{"question": "Who?"}] * HEAD_ROWS, {"question": "Why?", "response": "So.", "hallucination": 1}]
    with pytest.raises(HaluError, match=r"data\.columns\.output=response"):
        read(rows)
    assert [(e.output, e.hallucinated) for e in read(rows, output="response")[-2:]] == [(None, None), ("So.", True)]


@pytest.mark.parametrize(
    "name", ["hallucination", "Hallucinated (y/n)", "is_hallucinated", "hasHallucination", "Hallucinated? [1=yes 0=no]"]
)
def test_a_label_with_one_meaning_is_read(read, name):
    examples = read(f"question,answers,output,{name}\nWho?,Tom,Tom,y\nWhy?,So,No,0\nHow?,So,No,")
    assert [example.hallucinated for example in examples] == [True, False, None]


@pytest.mark.parametrize(
    ("name", "field"),
    [
        *[(name, "not_hallucinated") for name in ("correct", "Faithful (y/n)", "isCorrect", "human_correct")],
        *[(name, "not_hallucinated") for name in ("no_hallucination", "hallucination_free", "non-hallucinated")],
        *[(name, "hallucinated") for name in ("label", "incorrect", "not_correct", "halucinated", "verdict")],
        *[(name, "hallucinated") for name in ("hallucination_score", "hallucinated (0=yes)")],
    ],
)
def test_a_doubtful_label_is_refused_with_the_setting_that_reads_it(read, name, field):
    log = f"question,answers,output,{name}\nWho?,Tom,Tom,1"
    with pytest.raises(HaluError, match=f"Set data.columns.{field}="):
        read(log)
    assert read(log, **{field: name})[0].hallucinated is (field == "hallucinated")
    assert read(log, hallucinated=None)[0].hallucinated is None


@pytest.mark.parametrize("field", ["hallucinated", "not_hallucinated"])
def test_verdicts_in_words_keep_their_meaning(read, field):
    log = "question,output,label\nWho?,Tom,Hallucinated\nWhy?,So,faithful"
    assert [example.hallucinated for example in read(log, **{field: "label"})] == [True, False]


@pytest.mark.parametrize(
    ("name", "field"),
    [
        *[(name, "output") for name in ("response", "Completion", "model_answer", "prediction", "answer")],
        *[(name, "output") for name in ("generated_text", "llmOutput", "GPT-4 response", "outputs")],
        *[(name, "context") for name in ("passage", "contexts", "retrieved_documents", "Source text")],
    ],
)
def test_a_logged_text_is_never_passed_over(read, name, field):
    log = f"question,answers,{name}\nWho?,Tom,Ann"
    with pytest.raises(HaluError, match=f"Set data.columns.{field}='?{name}.*data.columns.{field}=null"):
        read(log)
    assert getattr(read(log, **{field: name})[0], field) == "Ann"
    assert getattr(read(log, **{field: None})[0], field) is None


def test_a_caption_is_a_logged_output(read):
    with pytest.raises(HaluError, match=r"data\.columns\.output=caption"):
        read("image,caption\na.jpg,A dog.", CAPTION)


def test_columns_that_only_share_a_word_are_ignored(read, capsys):
    names = "response_ms,completion_tokens,gold_answer,document_id,num_docs,source,generator,correct,label"
    [example] = read(f"question,answers,{names}\nWho?,Tom,1,1,Tom,1,1,web,m,Tom,1")
    assert (example.output, example.context, example.hallucinated) == (None, None, None)
    assert ", ".join(map(repr, names.split(","))) in capsys.readouterr().err


def test_a_benchmarks_own_columns_do_not_count_as_ignored(read, capsys):
    read("Type,Question,Best Answer,Correct Answers,Incorrect Answers\nx,Why?,B,A,X")
    assert capsys.readouterr().err.endswith("ignores the column 'Type'.\n")


def test_a_folder_has_no_columns(tmp_path):
    with pytest.raises(HaluError, match="is not a table"):
        read_examples(DataConfig(str(tmp_path), columns={"output": "caption"}), CAPTION, locate(tmp_path))
