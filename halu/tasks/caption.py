"""The task `caption`: a model describes a picture, and may name objects that are not in it."""

from halu.tasks.task import EVERY_TASKS_COLUMNS, EVERY_TASKS_DETECTORS, Task

CAPTION = Task(
    name="caption",
    required_columns=("image",),
    optional_columns=(*EVERY_TASKS_COLUMNS, "objects"),
    prompt="Describe this image in detail.",
    max_new_tokens=96,
    label_rules=("chair", "given"),
    default_detectors=(*EVERY_TASKS_DETECTORS, "object_count", "objects", "opening", "glsim"),
    span_kind="object",
    family_prompts={"paligemma": "caption en", "blip": ""},
)
