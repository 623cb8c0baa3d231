"""Not built yet."""

from pipeline.tasks.base import Task


class Rerank(Task):
    name = "rerank"
