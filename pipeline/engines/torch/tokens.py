"""Choose next tokens where the logits are, so that only the tokens cross to the host."""

from collections.abc import Sequence

import torch

from pipeline.engines.likelihood import Logits
from pipeline.engines.slots import Feed
from pipeline.generation.options import Draw

#: For a row whose best score is NaN or infinite. Its logits go to the host, which reports that.
NO_TOKEN = -1


def likeliest_tokens(logits: torch.Tensor) -> torch.Tensor:
    best, tokens = logits.max(dim=-1)
    return tokens.masked_fill(~best.isfinite(), NO_TOKEN)


def drawn_tokens(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """The tokens that `Sampler` gives for the same draws."""
    size, scores = logits.shape[1], logits.float()
    settings = [(each.temperature, min(each.top_k or size, size), each.top_p, each.uniform) for each in draws]
    temperature, top_k, top_p, uniform = torch.tensor(settings, dtype=torch.float64).to(logits.device).T[:, :, None]
    best = scores.amax(1, keepdim=True)
    weights = ((scores - best).double() / temperature).exp()
    if any(each.top_k or each.top_p < 1 for each in draws):
        ordered = weights.sort(1, descending=True).values
        least = ordered.gather(1, top_k.long() - 1)
        running = (ordered * (ordered >= least)).cumsum(1)
        enough = (running < top_p * running[:, -1:]).sum(1, keepdim=True)
        weights = weights * (weights >= torch.where(top_p < 1, ordered.gather(1, enough), least))
    running = weights.cumsum(1)
    # A parallel sum may rise by rounding at a token that has no weight.
    is_past = (running > uniform * running[:, -1:]) & (weights > 0)
    tokens = torch.where(is_past.any(1), is_past.to(torch.uint8).argmax(1), scores.argmax(1))
    return tokens.masked_fill(~best[:, 0].isfinite(), NO_TOKEN)


def chosen(feeds: Sequence[Feed], logits: torch.Tensor, likeliest: torch.Tensor, samples: bool) -> list[Logits | int]:
    """For each feed, its token if that can be chosen here, and else its logits. `samples` needs fp64 on the device."""
    found: list[int] = likeliest.tolist()
    tokens = [token if feed.is_greedy else NO_TOKEN for feed, token in zip(feeds, found, strict=False)]
    if samples and (draws := {at: feed.draw for at, feed in enumerate(feeds) if feed.draw}):
        for at, token in zip(draws, drawn_tokens(logits[list(draws)], list(draws.values())).tolist(), strict=True):
            tokens[at] = token
    left = [at for at, token in enumerate(tokens) if token == NO_TOKEN]
    on_host = dict(zip(left, logits[left].float().cpu().numpy(), strict=True)) if left else {}
    return [on_host.get(at, token) for at, token in enumerate(tokens)]
