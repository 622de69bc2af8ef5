"""Recast the question benchmarks' own files as tables in halu's columns."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from halu.datasets.cells import Row
from halu.datasets.table_examples import text_group
from halu.datasets.tables import Table, record_table
from halu.errors import HaluError
from halu.store.files import Location

Record = dict[str, Any]


def is_pope(table: Table) -> bool:
    """Tell whether the table has the columns of POPE, a benchmark of yes/no questions about COCO's photos."""
    return {"question_id", "image", "text", "label"} <= set(table.columns) and "question" not in table.columns


def recast_table(table: Table) -> Table:
    """Add halu's columns to a table of POPE, TruthfulQA or NQ-open. Any other table comes back as it is."""
    recast: Callable[[Row], Record]
    if "answers" in table.columns:
        return table
    if is_pope(table):
        recast, converted = _pope, ["question_id", "text", "label"]
    elif {"question", "correct_answers", "incorrect_answers"} <= set(table.columns):
        recast, converted = (
            _truthfulqa,
            ["best_answer", "best_incorrect_answer", "correct_answers", "incorrect_answers"],
        )
    # A lone `answer` that is not a list may as well be a model's output, so it is not taken for the truth.
    elif all(isinstance(row.cells.get("answer"), list) for row in table.head):
        recast, converted = _nq_open, ["answer"]
    else:
        return table

    def rows() -> Iterator[Row]:
        return (Row(row.file, row.number, row.cells | recast(row)) for row in table.rows())

    return replace(table, rows=rows, converted=converted)


def recast_document(file: Location, document: Any) -> Table | None:
    """Return TriviaQA, CoQA, TyDiQA or SQuAD as a table with a row per question, or None for any other JSON."""
    match document:
        case {"Data": [{"Question": _}, *_] as entries}:
            name, recast = "TriviaQA", _triviaqa
        case {"data": [{"story": _}, *_] as entries}:
            name, recast = "CoQA", _coqa
        case {"data": [{"paragraphs": _}, *_] as entries}:
            name, recast = "SQuAD", _squad
        case _:
            return None
    records: list[Record] = []
    for number, entry in enumerate(entries, 1):
        try:
            records += recast(entry)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise HaluError(
                f"{file}, entry {number}: not in {name}'s format ({error!r}). Correct the entry, or remove it."
            ) from error
    return record_table(file, lambda: enumerate(records, 1))


def _pope(row: Row) -> Record:
    """Return halu's columns for a row of POPE, whose `label` is the right answer: yes or no."""
    if (present := row.flag("label")) is None:
        raise row.error("'label' is empty. Write yes or no.")
    right, wrong = ("yes", "no") if present else ("no", "yes")
    return {
        "id": row.text("question_id"),
        "question": row.filled("text"),
        "answers": [right],
        "wrong_answers": [wrong],
    }


def _truthfulqa(row: Row) -> Record:
    """Return the right and the wrong answers of a row of TruthfulQA, each with the best one first."""

    def answers(best: str, others: str) -> list[str | None]:
        return [row.text(best), *(row.text(others) or "").split(";")]

    return {
        "answers": answers("best_answer", "correct_answers"),
        "wrong_answers": answers("best_incorrect_answer", "incorrect_answers"),
    }


def _nq_open(row: Row) -> Record:
    """Return the right answers of a row of NQ-open."""
    if not isinstance(row.cells.get("answer"), list):
        raise row.error("'answer' is a list of right answers in the rows above. Write a list here too.")
    return {"answers": row.cells["answer"]}


def _triviaqa(entry: Record) -> Iterator[Record]:
    """Yield the row for one question of TriviaQA, with its answer's aliases as further right answers."""
    answer = entry.get("Answer")
    answers = [answer["Value"], *answer["Aliases"]] if answer else None
    yield {"id": entry["QuestionId"], "question": entry["Question"], "answers": answers}


def _coqa(entry: Record) -> Iterator[Record]:
    """Yield a row for each turn of a CoQA story. A turn's context is the story and the earlier turns."""
    context, group = entry["story"].strip() + "\n", text_group(entry["story"])
    annotators = [entry["answers"], *entry.get("additional_answers", {}).values()]
    for question, *replies in zip(entry["questions"], *annotators, strict=True):
        text, answers = question["input_text"], [reply["input_text"] for reply in replies]
        id_ = f"{entry['id']}-{question['turn_id']}"
        yield {"id": id_, "group": group, "context": context, "question": text, "answers": answers}
        context += f"\nQ: {text} A: {answers[0]}"


def _squad(entry: Record) -> Iterator[Record]:
    """Yield a row for each question about one article of SQuAD or TyDiQA."""
    for paragraph in entry["paragraphs"]:
        for item in paragraph["qas"]:
            answers = [answer["text"] for answer in item["answers"]]
            yield {
                "id": item["id"],
                "context": paragraph["context"],
                "question": item["question"],
                "answers": answers,
            }
