_target_: outside.Exclusive
