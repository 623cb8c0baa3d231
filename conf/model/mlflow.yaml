defaults:
  - /schema/mlflow@_here_
  - _self_
