_target_: faulty.Stalling
flags: ???
