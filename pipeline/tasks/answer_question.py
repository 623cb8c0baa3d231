"""Not built yet."""

from pipeline.tasks.base import Task


class AnswerQuestion(Task):
    name = "answer_question"
