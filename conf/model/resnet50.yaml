defaults:
  - hub
  - _self_

repo: microsoft/resnet-50
