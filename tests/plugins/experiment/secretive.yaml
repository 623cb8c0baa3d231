# @package _global_
tracking:
  tags:
    password: hunter2-hunter2-too
