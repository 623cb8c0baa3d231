_target_: pipeline.tasks.rerank.Rerank
max_length: null
