"""The task `vqa`: a model gives a short answer to a question about a picture."""

from halu.tasks.qa import QA
from halu.tasks.task import Task

VQA = Task(
    name="vqa",
    required_columns=("image", "question"),
    optional_columns=QA.optional_columns,
    prompt="{question}\nAnswer with a single word or phrase.",
    max_new_tokens=16,
    label_rules=QA.label_rules,
    family_prompts={"paligemma": "answer en {question}", "blip": None},
)
