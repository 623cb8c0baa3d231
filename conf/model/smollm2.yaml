defaults:
  - hub
  - _self_

repo: HuggingFaceTB/SmolLM2-135M-Instruct
