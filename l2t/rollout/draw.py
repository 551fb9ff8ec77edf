"""Exact draws from a batch of logits, by inverting each row's distribution at a given uniform number."""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 128  # tokens; a draw picks a block and then a token in it, which spares a running sum over the vocabulary
CANDIDATES = 64  # the most likely tokens among which a nucleus is looked for first


def draw(
    logits: Tensor, temperatures: list[float], top_ps: list[float], uniforms: list[float]
) -> tuple[Tensor, Tensor]:
    """One token for each row of `logits` [B, V], and its log-probability after temperature and top-p.

    At temperature 0 it is the most likely token, with its log-probability under the unchanged logits.
    """
    device = logits.device
    weights = logits.to(torch.float32, copy=True)
    weights -= weights.amax(-1, keepdim=True)
    if any(temperature not in (0, 1) for temperature in temperatures):
        weights /= torch.tensor([temperature or 1.0 for temperature in temperatures], device=device)[:, None]
    weights.exp_()
    top_ps = [top_p if temperature else 1.0 for temperature, top_p in zip(temperatures, top_ps, strict=True)]
    if min(top_ps) < 1:
        weights.masked_fill_(weights < _nucleus_floor(weights, torch.tensor(top_ps, device=device)[:, None]), 0)

    spare = -weights.shape[1] % BLOCK
    blocks = (pad(weights, (0, spare)) if spare else weights).view(len(weights), -1, BLOCK)
    masses = blocks.sum(-1)
    rows = torch.arange(len(weights), device=device)
    block, rest = _invert(masses, torch.tensor(uniforms, dtype=torch.float64, device=device)[:, None])
    tokens = block * BLOCK + _invert(blocks[rows, block], rest)[0]
    if 0 in temperatures:
        greedy = torch.tensor([temperature == 0 for temperature in temperatures], device=device)
        tokens = torch.where(greedy, logits.argmax(-1), tokens)
    return tokens, (blocks.flatten(1)[rows, tokens] / masses.sum(-1)).log()


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The entry of each row in which a number from [0, 1) falls, and where in that entry, again from [0, 1)."""
    edges = pad(weights.double().cumsum(-1), (1, 0))
    target = uniforms.clamp(max=1 - 1e-15) * edges[:, -1:]
    # The clamp only matters for a row of NaN, which the caller notices by its log-probability.
    entry = (torch.searchsorted(edges, target, right=True) - 1).clamp(0, weights.shape[1] - 1)
    low, high = edges.gather(1, entry), edges.gather(1, entry + 1)
    return entry[:, 0], (target - low) / (high - low)


def _nucleus_floor(weights: Tensor, top_p: Tensor, candidates: int = CANDIDATES) -> Tensor:
    """The weight [B, 1] of the least likely token that top-p keeps. Tokens that tie with it are kept too."""
    best = weights.topk(min(candidates, weights.shape[1])).values
    short = best.cumsum(-1) < top_p * weights.sum(-1, keepdim=True)
    floor = best.gather(1, short[:, :-1].sum(-1, keepdim=True)) * (top_p < 1)
    wider = short[:, -1] & (top_p[:, 0] < 1)
    if candidates < weights.shape[1] and wider.any():
        floor[wider] = _nucleus_floor(weights[wider], top_p[wider], candidates * 16)
    return floor
