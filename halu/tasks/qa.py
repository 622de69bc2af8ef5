"""The task `qa`: a model gives a short answer to a question, from memory or from a passage."""

from halu.tasks.task import EVERY_TASKS_COLUMNS, Task

QA = Task(
    name="qa",
    required_columns=("question",),
    optional_columns=(*EVERY_TASKS_COLUMNS, "context", "answers", "wrong_answers"),
    prompt="Answer the question concisely. Q: {question} A:",
    max_new_tokens=32,
    label_rules=("match", "rouge", "judge", "given"),
    # Where wrong answers are listed, as in TruthfulQA, the answers are sentences, which no alias matches.
    rule_for_wrong_answers="rouge",
)
