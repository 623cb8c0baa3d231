_target_: outside.ReferenceEngine
fault: null
