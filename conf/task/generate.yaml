defaults:
  - /schema/generate@_here_
  - _self_

_target_: pipeline.tasks.generate.Generate
