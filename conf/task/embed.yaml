defaults:
  - /schema/task@_here_
  - _self_

_target_: pipeline.tasks.embed.Embed
