import torch


class Price(torch.nn.Module):
    """A made-up rule: so much for each square metre, and so much for each room."""

    def forward(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"price": 3000 * features[:, 0] + 5000 * features[:, 1]}
