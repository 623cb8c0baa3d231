"""Not built yet."""

from pipeline.tasks.base import Task


class EmbedImage(Task):
    name = "embed_image"
