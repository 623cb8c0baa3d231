_target_: pipeline.tasks.rerank.Rerank
