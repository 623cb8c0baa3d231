defaults:
  - hub
  - _self_

repo: distilbert/distilbert-base-uncased-finetuned-sst-2-english
