defaults:
  - /schema/device@_here_
  - _self_

type: gpu
