# @package _global_
# The usual ways to serve a model, as a list of cases in place of a grid.
objective: throughput_per_s

sweep:
  cases:
    - {engine: torch, precision: fp32, batch_size: 1}
    - {engine: torch, precision: fp32, batch_size: 16}
    - {engine: onnxruntime, precision: fp32, batch_size: 1}
    - {engine: onnxruntime, precision: int8, batch_size: 1}
    - {engine: onnxruntime, precision: int8, batch_size: 16}
