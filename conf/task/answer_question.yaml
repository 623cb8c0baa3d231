_target_: pipeline.tasks.answer_question.AnswerQuestion
max_length: null
overlap: null
max_answer_tokens: null
no_answer: null
