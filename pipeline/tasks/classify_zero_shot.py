"""Not built yet."""

from pipeline.tasks.base import Task


class ClassifyZeroShot(Task):
    name = "classify_zero_shot"
