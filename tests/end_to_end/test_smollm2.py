import json

import pytest

from pipeline.sources.hub import HubSource
from tests.language import from_transformers
from tests.makers import predict, write


@pytest.mark.slow
@pytest.mark.thorough
def test_a_real_chat_model_gives_transformers_text_through_a_converter():
    prompts = ["What is the capital of France?", "Translate 'good morning' into Japanese: 日本語 🙂"]
    rows = write("in.jsonl", "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    columns, record = predict("smollm2", rows, "engine=ggml", "task.max_new_tokens=10", "threads=1")
    assert columns["prediction"] == from_transformers(HubSource(repo=record.model.name).load().path, prompts, 10)
    assert "Paris" in columns["prediction"][0]
    assert 10 < record.metrics.perplexity < 30
