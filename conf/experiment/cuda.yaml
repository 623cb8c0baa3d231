# @package _global_
# Eager against compiled, with and without CUDA graphs, at fp32 and bf16.
defaults:
  - override /device: cuda

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      engine: torch,torch_compile
      ++engine.options.cuda_graphs: false,true
      precision: fp32,bf16
      batch_size: 1,32
