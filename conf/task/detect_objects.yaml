_target_: pipeline.tasks.detect_objects.DetectObjects
threshold: 0.5
