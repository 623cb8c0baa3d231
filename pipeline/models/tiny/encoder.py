"""The built-in model: a one-layer text encoder with seeded weights. Its embeddings mean nothing."""

import torch
from torch import nn


class TinyEncoder(nn.Module):
    def __init__(self, vocabulary: int = 256, width: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.feed_forward = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.norm = nn.LayerNorm(width)
        self.scale = width**-0.5

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = self.tokens(input_ids)
        query, key, value = self.query_key_value(hidden).chunk(3, dim=-1)
        scores = (query @ key.transpose(1, 2) * self.scale).masked_fill(attention_mask[:, None, :] == 0, -1e4)
        hidden = hidden + scores.softmax(dim=-1) @ value
        return {"last_hidden_state": self.norm(hidden + self.feed_forward(hidden))}
