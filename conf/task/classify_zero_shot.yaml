_target_: pipeline.tasks.classify_zero_shot.ClassifyZeroShot
labels: null
template: null
multi_label: null
top_k: null
max_length: null
