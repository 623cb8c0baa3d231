defaults:
  - /schema/files@_here_
  - _self_
