defaults:
  - metal
  - _self_
