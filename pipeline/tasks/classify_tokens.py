"""Not built yet."""

from pipeline.tasks.base import Task


class ClassifyTokens(Task):
    name = "classify_tokens"
