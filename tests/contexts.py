"""Setups and rows for testing detectors in one process."""

from dataclasses import replace

from halu.detectors.base import DetectorContext
from halu.models.config import ModelConfig, Prompting, resolve_revision
from halu.models.info import read_model_info
from halu.store.rows import HeldColumns, Rows
from halu.tasks import CAPTION, QA, VQA
from tests import tiny


def setup_for(folder, task=None, **changes):
    model = ModelConfig(folder, dtype="float32")
    model_info = read_model_info(model)
    task = task or (VQA if model_info.sees_images else QA)
    prompting = Prompting(task, "what is in the image" if task is CAPTION else "{question}", 10)
    setup = DetectorContext(replace(model, revision=resolve_revision(model)), prompting, model_info, (1, 2, 3, 4))
    return replace(setup, labelled_spans=task.span_kind, **changes)


def answered(setup, count):
    """Questions with made-up answers and noise prompts, all of mixed length."""
    words = len(tiny.SPECIAL)
    rows = [
        {
            "id": f"r{i}",
            "group": f"g{i}",
            "image": tiny.picture(i) if setup.model_info.sees_images else None,
            "question": tiny.sentence(i, 3 + i % 5),
            "context": None,
            "token_ids": [words + (7 * i + 3 * at) % len(tiny.WORDS) for at in range(1 + i % 4)],
            "noise": tiny.sentence(100 + i, 2 + i % 3),
            "hallucinated": i % 3 == 0,
        }
        for i in range(count)
    ]
    return Rows(HeldColumns(rows), [row["id"] for row in rows])
