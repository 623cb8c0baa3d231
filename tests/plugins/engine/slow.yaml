_target_: outside.Slow
