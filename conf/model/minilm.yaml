defaults:
  - hub
  - _self_

repo: sentence-transformers/all-MiniLM-L6-v2
