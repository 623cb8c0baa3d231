_target_: pipeline.tasks.answer_question.AnswerQuestion
