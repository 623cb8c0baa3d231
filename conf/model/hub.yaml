defaults:
  - /schema/hub@_here_
  - _self_
