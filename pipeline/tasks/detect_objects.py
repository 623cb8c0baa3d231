"""Not built yet."""

from pipeline.tasks.base import Task


class DetectObjects(Task):
    name = "detect_objects"
