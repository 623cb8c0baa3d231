defaults:
  - /schema/engine@_here_
  - _self_

_target_: pipeline.engines.endpoint.engine.EndpointEngine
