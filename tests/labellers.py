"""What the tests of templates, choices and schemas share."""

import json

import numpy as np

from tests.makers import write


def rows_file(rows):
    return write("in.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def log_probabilities(folder, texts, add_special=False):
    """Of each whole text after its first token, from one plain forward pass of transformers."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    found = []
    for text in texts:
        ids = tokenizer(text, add_special_tokens=add_special).input_ids if isinstance(text, str) else text
        with torch.no_grad():
            steps = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        found.append(sum(steps[place, token].item() for place, token in enumerate(ids[1:])))
    return np.array(found)


def likeliest(folder, starts, choices, add_special=False):
    """The choice that best continues each text, and its share. No choice may begin with another."""
    texts = [start + choice for start in starts for choice in choices]
    found = log_probabilities(folder, texts, add_special).reshape(len(starts), -1)
    chances = np.exp(found - found.max(axis=1, keepdims=True))
    return [choices[place] for place in found.argmax(axis=1)], (1 / chances.sum(axis=1)).tolist()
