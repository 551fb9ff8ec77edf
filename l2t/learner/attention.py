"""Attention over a prefix tree, plugged into any model through Transformers' `AttentionInterface`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers import AttentionInterface

NAME = "l2t_tree"
BLOCK = 128  # FlexAttention's block size, and the queries that a CPU takes at once
CPU_MULTIPLE = 32  # sizes are rounded up to this, because oneDNN generates and keeps code for each new shape


class Unsupported(Exception):
    """The model does something that the tree cannot."""


def visible(query: Tensor, key: Tensor, subtree_end: Tensor, positions: Tensor, window: int | None) -> Tensor:
    """Whether the key is the query or one of its ancestors, and inside the sliding window if there is one."""
    seen = (key <= query) & (query < subtree_end[key])
    return seen if window is None else seen & (positions[query] - positions[key] < window)


@dataclass(frozen=True)
class Segment:
    """Consecutive queries, and the only keys that they can see: their ancestors and themselves."""

    queries: slice
    keys: Tensor  # [K]
    mask: Tensor  # [queries, 1, at most K], to add to the last keys' scores; every query sees the keys before those

    def weigh(self, query: Tensor, key: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """Its queries [H, queries·Q, D], its keys [H, K, D], and the attention weights [H, queries·Q, K]."""
        query, key = self.rows(query), key.index_select(1, self.keys)
        scores = torch.baddbmm(query.new_empty(()), query, key.mT, beta=0, alpha=scale)
        scores.view(len(key), len(self.mask), -1, len(self.keys))[..., -self.mask.shape[-1] :].add_(self.mask)
        return query, key, scores.softmax(-1)

    def rows(self, states: Tensor) -> Tensor:
        return states[self.queries].transpose(0, 1).flatten(1, 2).contiguous()

    def put(self, rows: Tensor, states: Tensor) -> None:
        states[self.queries] = rows.unflatten(1, (len(self.mask), -1)).transpose(0, 1)


class Segmented:
    """For CPUs: attention segment by segment, so that cost is linear in the pack."""

    def __init__(self, subtree_end: Tensor, positions: Tensor, window: int | None, dtype: torch.dtype) -> None:
        self.segments: list[Segment] = []
        ancestors = positions[:0]
        for start in range(0, len(positions), BLOCK):
            queries = torch.arange(start, min(start + BLOCK, len(positions)), device=positions.device)
            keys = torch.cat([ancestors, queries])
            spare = (0, -len(keys) % CPU_MULTIPLE)
            seen = F.pad(visible(queries[:, None], keys, subtree_end, positions, window), spare)
            common = int(seen.all(0).int().argmin())
            mask = torch.where(seen[:, None, common:], 0.0, -torch.inf).to(dtype)
            self.segments.append(Segment(slice(start, start + BLOCK), F.pad(keys, spare), mask))
            ancestors = keys[subtree_end[keys] > start + BLOCK]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        grouped = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
        scale = scale or query.shape[-1] ** -0.5
        output = _SegmentedAttention.apply(grouped, key[0].contiguous(), value[0].contiguous(), scale, self.segments)
        return output.flatten(1, 2)[None]


class _SegmentedAttention(torch.autograd.Function):
    """Queries and output are [N, H, Q, D], with Q query heads to each of H key heads; keys and values are [H, N, D].

    Plain matrix products, which in bfloat16 take a quarter of the time of torch's fused CPU kernel. The weights are
    computed again in the backward pass: kept, they would grow with the square of the depth.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, segments: list[Segment]) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale, ctx.segments = scale, segments
        output = query.new_empty(*query.shape[:3], value.shape[-1])
        for segment in segments:
            segment.put(segment.weigh(query, key, scale)[2] @ value.index_select(1, segment.keys), output)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        d_query = query.new_empty(query.shape)
        d_key, d_value = (x.new_zeros(x.transpose(0, 1).shape, dtype=torch.float32) for x in (key, value))
        for segment in ctx.segments:
            queries, keys, weights = segment.weigh(query, key, ctx.scale)
            d_rows = segment.rows(d_output)
            d_weights = d_rows @ value.index_select(1, segment.keys).mT
            d_scores = torch._softmax_backward_data(d_weights, weights, -1, weights.dtype)
            segment.put(d_scores @ keys, d_query)
            for total, part in ((d_key, queries.mT @ d_scores), (d_value, d_rows.mT @ weights)):
                total.index_add_(
                    0, segment.keys, part.permute(2, 0, 1).to(total.dtype, memory_format=torch.contiguous_format)
                )
        d_key *= ctx.scale
        return d_query.mul_(ctx.scale), d_key.to(key).transpose(0, 1), d_value.to(value).transpose(0, 1), None, None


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
