# @package _global_
# Which engine and precision? Needs the openvino extra.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      engine: torch,onnxruntime,openvino
      precision: fp32,int8
