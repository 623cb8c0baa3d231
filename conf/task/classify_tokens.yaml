_target_: pipeline.tasks.classify_tokens.ClassifyTokens
