defaults:
  - /schema/cache@_here_
  - _self_
