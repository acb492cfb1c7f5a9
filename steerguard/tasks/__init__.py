"""Tasks: questions with a wanted answer and its rivals, and the split that keeps some held out."""

from steerguard.tasks.loading import TaskLike, load_task
from steerguard.tasks.task import Item, Task

__all__ = ["Item", "Task", "TaskLike", "load_task"]
