"""Detector contexts and rows for testing detectors in one process."""

import functools
from dataclasses import replace

from halu.detectors.base import DetectorContext
from halu.models.config import ModelConfig, Prompting, resolve_revision
from halu.models.info import read_model_info
from halu.store.rows import HeldColumns, Rows
from halu.tasks import CAPTION, QA, VQA
from tests import tiny


@functools.cache
def _described(folder):
    model = ModelConfig(folder, dtype="float32")
    return replace(model, revision=resolve_revision(model)), read_model_info(model)


def setup_for(folder, task=None, **changes):
    """Return a `DetectorContext` for a tiny model, whose folder is read only once in a test session."""
    model, model_info = _described(folder)
    task = task or (VQA if model_info.sees_images else QA)
    prompting = Prompting(task, "what is in the image" if task is CAPTION else "{question}", 10)
    setup = DetectorContext(model, prompting, model_info, (1, 2, 3, 4))
    return replace(setup, labelled_spans=task.span_kind, **changes)


def answered(setup, count):
    """Return labelled questions with made-up answers and noise prompts, all of mixed length."""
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
    return held(rows)


def held(rows):
    """Return these dictionaries as `Rows`."""
    return Rows(HeldColumns(rows), [row["id"] for row in rows])
