_target_: pipeline.tasks.classify_tokens.ClassifyTokens
max_length: null
overlap: null
split_words: null
