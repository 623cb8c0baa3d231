# @package _global_
defaults:
  - /schema/predict@job
  - _self_

objective: throughput_per_s
