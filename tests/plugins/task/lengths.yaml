_target_: outside.Lengths
