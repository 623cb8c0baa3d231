# @package _global_
defaults:
  - override /engine: reference

stages:
  count:
    _target_: outside.count_inputs
    scale: 7
    before: execute
