# @package _global_
# SmolLM2 on each engine, at each precision that it has.
defaults:
  - override /model: smollm2

objective: tokens_per_s

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      engine: torch,onnxruntime_genai,ggml
      precision: fp32,int8,int4
