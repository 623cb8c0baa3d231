# @package _global_
# Where does a larger batch stop paying?
objective: throughput_per_s

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      batch_size: 1,2,4,8,16,32,64
