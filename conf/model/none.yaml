# For engine=endpoint, where the server has the model. It is the default there.
_target_: pipeline.sources.none.NoSource
