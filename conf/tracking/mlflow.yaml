defaults:
  - /schema/tracking@_here_
  - _self_
