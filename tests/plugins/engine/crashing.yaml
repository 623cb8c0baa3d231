_target_: faulty.Crashing
once: null
