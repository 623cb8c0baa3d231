defaults:
  - python
  - _self_

factory: pipeline.models.tiny.encoder.TinyEncoder
