"""This package holds the tasks. Each is one object, and no other code branches on a task's name."""

from halu.errors import HaluError, suggestion
from halu.tasks.caption import CAPTION
from halu.tasks.qa import QA
from halu.tasks.task import Task
from halu.tasks.vqa import VQA

__all__ = ["CAPTION", "QA", "TASKS", "VQA", "Task", "default_task", "find_task"]

TASKS = {task.name: task for task in (CAPTION, QA, VQA)}


def find_task(name: str) -> Task:
    """Return the task that an experiment or a stored detector names."""
    if name not in TASKS:
        raise HaluError(f"There is no task {name!r}. {suggestion(name, TASKS)}")
    return TASKS[name]


def default_task(sees_images: bool) -> Task:
    """Return the task of an experiment that names none, given whether its model takes images."""
    return CAPTION if sees_images else QA
