defaults:
  - /schema/benchmark@_here_
  - _self_
