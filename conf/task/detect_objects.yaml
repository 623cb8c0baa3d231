_target_: pipeline.tasks.detect_objects.DetectObjects
