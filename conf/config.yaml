# `pipeline --cfg job` prints every key with its value; docs/configuration.md explains them.
defaults:
  - schema/run@_here_
  - _self_
  - device: auto
  - engine: auto
  - model: minilm
  - task: auto
  - job: benchmark
  - tracking: mlflow
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

stages:
  load:
    _target_: pipeline.stages.load
  build:
    _target_: pipeline.stages.build
  execute:
    _target_: pipeline.stages.execute

# Each run makes its own folder, so Hydra's would only collide and store secrets.
hydra:
  output_subdir: null
  run:
    dir: ${output_dir}
  sweep:
    dir: ${output_dir}
    subdir: ""
  job:
    chdir: false
