# @package _global_
# Does the install work? Seconds, and no download.
defaults:
  - override /model: tiny

job:
  duration_s: 0.3
  repeats: 3
