defaults:
  - /schema/python@_here_
  - _self_
