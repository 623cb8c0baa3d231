defaults:
  - /schema/buffer@_here_
  - _self_
