"""Attention over a prefix tree, plugged into any model through Transformers' `AttentionInterface`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

NAME = "l2t_tree"
BLOCK = 128  # FlexAttention's block size, and the fewest queries that a CPU takes at once


class Unsupported(Exception):
    """The model does something that the tree cannot."""


def visible(query: Tensor, key: Tensor, subtree_end: Tensor, positions: Tensor, window: int | None) -> Tensor:
    """Whether the key is the query or one of its ancestors, and inside the sliding window if there is one."""
    seen = (key <= query) & (query < subtree_end[key])
    return seen if window is None else seen & (positions[query] - positions[key] < window)


class Segmented:
    """For CPUs: consecutive queries attend to their own segment and its ancestors, so cost is linear in the pack."""

    def __init__(self, subtree_end: Tensor, positions: Tensor, window: int | None, dtype: torch.dtype) -> None:
        self.masks: list[Tensor] = []
        keys, ancestors, start = [], positions[:0], 0
        while start < len(positions):
            # Segments grow with depth, which bounds the copies of a long sequence's keys.
            end = min(start + max(BLOCK, len(ancestors) // 4), len(positions))
            queries = torch.arange(start, end, device=positions.device)
            keys.append(torch.cat([ancestors, queries]))
            seen = visible(queries[:, None], keys[-1], subtree_end, positions, window)
            self.masks.append(torch.where(seen, 0.0, -torch.inf).to(dtype))
            ancestors, start = keys[-1][subtree_end[keys[-1]] > end], end
        self.keys = torch.cat(keys)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # The weights are computed again in the backward pass: kept, they would grow with the square of the depth.
        scale = scale or query.shape[-1] ** -0.5
        return checkpoint(self._attend, query, key, value, scale, use_reentrant=False, preserve_rng_state=False)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Matrix products, which in bfloat16 take a quarter of the time of torch's fused CPU kernel."""
        heights, widths = zip(*(mask.shape for mask in self.masks), strict=True)
        heads, shared_heads = query.shape[1], key.shape[1]
        keys, values = (states[0].transpose(0, 1).index_select(0, self.keys).split(widths) for states in (key, value))
        outputs = []
        for q, k, v, mask in zip(query[0].split(heights, 1), keys, values, self.masks, strict=True):
            rows = q.reshape(shared_heads, -1, q.shape[-1])  # the query heads of each key head, end to end
            scores = torch.baddbmm(mask.repeat(heads // shared_heads, 1), rows, k.permute(1, 2, 0), alpha=scale)
            outputs.append((scores.softmax(-1) @ v.transpose(0, 1)).view(heads, len(mask), -1).transpose(0, 1))
        return torch.cat(outputs)[None]


class Flex:
    """For GPUs: FlexAttention, which skips the blocks in which no key is visible. The pack fills whole blocks."""

    def __init__(self, subtree_end: Tensor, positions: Tensor, window: int | None, dtype: torch.dtype) -> None:
        ends = subtree_end.view(-1, BLOCK)
        starts = torch.arange(0, len(subtree_end), BLOCK, device=ends.device)
        rows = starts[:, None]  # query blocks down, key blocks across
        some = (starts <= rows) & (ends.amax(1) > rows)
        whole = (starts < rows) & (ends.amin(1) >= rows + BLOCK)
        if window is not None:
            depths = positions.view(-1, BLOCK)
            some &= depths.amin(1)[:, None] - depths.amax(1) < window
            whole &= depths.amax(1)[:, None] - depths.amin(1) < window
        self.mask = BlockMask.from_kv_blocks(
            *_listed(some & ~whole),
            *_listed(whole),
            BLOCK_SIZE=BLOCK,
            mask_mod=lambda batch, head, query, key: visible(query, key, subtree_end, positions, window),
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        inline = torch.compiler.is_compiling() or not query.is_cuda  # a compiled layer compiles it along with the rest
        attend: Any = flex_attention if inline else _compiled_flex()
        return attend(query, key, value, block_mask=self.mask, scale=scale, enable_gqa=True).transpose(1, 2)


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    # Each model, window and gradient mode is compiled apart. Past the limit, `fullgraph` raises instead of running
    # FlexAttention unfused, whose memory is quadratic in the pack.
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 64)
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix of wanted blocks as FlexAttention takes it: each row's count, and its columns, wanted ones first."""
    wanted = blocks[None, None].int()
    return wanted.sum(-1, dtype=torch.int32), wanted.argsort(dim=-1, descending=True, stable=True).int()


class TreeAttention:
    """One pack's attention. Layers with the same window share a mask."""

    def __init__(self, subtree_end: Tensor, positions: Tensor, dtype: torch.dtype, windows: set[int | None]) -> None:
        kind = Flex if positions.is_cuda else Segmented
        self.by_window = {window: kind(subtree_end, positions, window, dtype) for window in windows}


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    tree: TreeAttention | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """[1, heads, N, D] in and [1, N, heads, D] out."""
    if tree is None or sliding_window not in tree.by_window:
        raise Unsupported("its layers do not pass their arguments on to the attention function")
    if attention_mask is not None or any(options.get(name) is not None for name in ("softcap", "s_aux")):
        raise Unsupported("its attention has a bias, a soft cap or sinks")
    return tree.by_window[sliding_window](query, key, value, scaling), None


AttentionInterface.register(NAME, _attend)
