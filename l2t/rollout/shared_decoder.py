"""Decoding that keeps one copy of each prompt's keys and values, and reads it once for all the prompt's samples.

The model runs without a Transformers cache. Its attention layers call back into this module, which holds the cache.

Shapes: G prompts of up to P tokens, B rows with T tokens of their own, at most S rows to a prompt, H key heads
with Q query heads each, and D numbers to a head.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from l2t.rollout.decoding import fill_gaps

ATTENTION = "l2t_sampling"
PASS_TOKENS = 1024  # prompt tokens in one forward pass
CPU_QUERIES = 64  # prompt tokens that attend together; the CPU kernel hardly skips the keys that a mask hides
GROWTH = 64  # tokens by which the rows' cache grows
UNSUPPORTED = ("softcap", "s_aux", "position_bias")  # options of an attention layer that change its scores


@dataclass(frozen=True, slots=True)
class Call:
    """What one attention layer asks for. The tensors are [batch, heads, tokens, D]."""

    layer: int
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    window: int | None
    supported: bool


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    supported = attention_mask is None and all(options.get(name) is None for name in UNSUPPORTED)
    call = Call(getattr(module, "layer_idx", -1), query, key, value, scale, options.get("sliding_window"), supported)
    return options["l2t_attend"](call), None


AttentionInterface.register(ATTENTION, _attention)


def caches_only_keys(model: PreTrainedModel) -> bool:
    """Whether its cache is keys and values, with no recurrent or compressed state."""
    layers = DynamicCache(config=model.config).layers
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


def enable_sharing(model: PreTrainedModel) -> int | None:
    """Switch the model to this module's attention, if each of its layers is full or sliding softmax attention.

    Returns the bytes of cache that a token then takes, or None if the model is left as it was.
    """
    chunked = getattr(model.config, "attention_chunk_size", None)
    if chunked or not model.is_backend_compatible() or not caches_only_keys(model):
        return None
    calls = []

    def record(call: Call) -> Tensor:
        calls.append(call)
        return call.query.new_zeros(1, 1, call.query.shape[1], call.value.shape[-1])

    # A trial pass shows what the layers really ask for. Its numbers do not matter, so it needs no weights.
    original = model.config._attn_implementation
    model.set_attn_implementation(ATTENTION)
    with torch.no_grad():
        model(torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False, l2t_attend=record)
    windows = [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=model.config).layers]
    asked = [(call.layer, call.window) for call in calls]
    if calls and all(call.supported for call in calls) and asked == list(enumerate(windows)):
        return sum(tensor.nbytes for call in calls for tensor in _new_cache(call, 1, 1))
    model.set_attn_implementation(original)
    return None


def _new_cache(call: Call, rows: int, tokens: int) -> list[Tensor]:
    """Keys and values, [rows, H, tokens, D]. The keys lie transposed, since `bmm` would copy a slice of them if not."""
    _, heads, _, size = call.key.shape
    # Scores need float32, and only CUDA multiplies narrower matrices into that.
    keys = call.key.new_zeros(rows, heads, size, tokens, dtype=call.key.dtype if call.key.is_cuda else torch.float32)
    return [keys.mT, call.value.new_zeros(rows, heads, tokens, call.value.shape[-1])]


@dataclass(frozen=True)
class Span:
    """Tokens of one prompt that a pass computes."""

    prompt: int
    start: int
    stop: int
    inherits: bool  # whether the tokens before `start` have yet to be copied from the prompt before


class SharedDecoder:
    """The `Decoder` of a model that `enable_sharing` has accepted."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device = model.device
        self.prompt_cache: dict[int, list[Tensor]] = {}  # each layer's keys and values, [G, H, P, D]
        self.row_cache: dict[int, list[Tensor]] = {}  # the same, [B, H, T or more, D]
        self.lengths: list[int] = []  # [G]
        self.owners: list[int] = []  # [B] each row's prompt
        self.steps = 0  # T
        self.masks: dict[int | None, Tensor] = {}  # by window, for one step
        self.indices: dict[int, tuple[Tensor, Tensor]] = {}  # by H, until a row leaves

    def prefill(self, prompts: list[list[int]], check: Callable[[], None]) -> Tensor:
        self.lengths = [len(prompt) for prompt in prompts]
        self.owners = list(range(len(prompts)))
        logits = []
        for spans in _passes(prompts):
            check()
            places = [(span.prompt, i) for span in spans for i in range(span.start, span.stop)]
            ends = [n for n, (prompt, i) in enumerate(places) if i == self.lengths[prompt] - 1]
            output = self.model(
                self._tensor([prompts[prompt][i] for prompt, i in places])[None],
                position_ids=self._tensor([i for _, i in places])[None],
                logits_to_keep=self._tensor(ends or [0]),
                use_cache=False,
                l2t_attend=partial(self._attend_prompts, spans),
            )
            logits.append(output.logits[0, : len(ends)])
        return torch.cat(logits)

    def step(self, rows: list[int], tokens: Tensor) -> Tensor:
        if self.steps == 0 or rows != list(range(len(self.owners))):
            self._keep(rows)
        positions = self._tensor([self.lengths[owner] + self.steps for owner in self.owners])
        self.steps += 1
        self.masks.clear()
        output = self.model(
            tokens[:, None], position_ids=positions[:, None], use_cache=False, l2t_attend=self._attend_rows
        )
        return output.logits[:, 0]

    def _tensor(self, numbers: list[Any]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self.device)

    def _keep(self, rows: list[int]) -> None:
        """Drop the other rows and the prompts that have none left, and lay the rest out on a grid of [G, H, S]."""
        owners = [self.owners[row] for row in rows]
        prompts = fill_gaps([prompt in owners for prompt in range(len(self.lengths))])
        self._move(self.row_cache, rows)
        self._move(self.prompt_cache, prompts)
        self.lengths = [self.lengths[prompt] for prompt in prompts]
        self.owners = [prompts.index(owner) for owner in owners]

        members: list[list[int]] = [[] for _ in prompts]
        seats = []
        for row, owner in enumerate(self.owners):
            seats.append(len(members[owner]))
            members[owner].append(row)
        width = max(seats) + 1
        self.grid = self._tensor([group + [0] * (width - len(group)) for group in members])  # [G, S] rows
        self.seats = self._tensor(seats)  # [B] each row's place along S
        self.indices.clear()

    def _move(self, cache: dict[int, list[Tensor]], kept: list[int]) -> None:
        moves = [(target, source) for target, source in enumerate(kept) if target != source]
        targets, sources = self._tensor(moves).view(-1, 2).unbind(1)
        for tensors in cache.values():
            for i, tensor in enumerate(tensors):
                if moves:
                    dense = tensor if tensor.is_contiguous() else tensor.mT  # so that whole rows move as blocks
                    dense.index_copy_(0, targets, dense.index_select(0, sources))
                tensors[i] = tensor[: len(kept)]

    def _attend_prompts(self, spans: list[Span], call: Call) -> Tensor:
        if call.layer not in self.prompt_cache:
            self.prompt_cache[call.layer] = _new_cache(call, len(self.lengths), max(self.lengths))
        cache = self.prompt_cache[call.layer]
        sizes = [span.stop - span.start for span in spans]
        outputs: list[Tensor] = []
        parts = (tensor.split(sizes, 2) for tensor in (call.query, call.key, call.value))
        for span, query, *news in zip(spans, *parts, strict=True):
            for stored, new in zip(cache, news, strict=True):
                if span.inherits:
                    stored[span.prompt, :, : span.start] = stored[span.prompt - 1, :, : span.start]
                stored[span.prompt, :, span.start : span.stop] = new[0]
            if span.start:
                news = [stored[span.prompt, None, :, : span.stop].to(query.dtype).contiguous() for stored in cache]
            outputs += _attend_causally(query, news[0], news[1], call.scale, call.window)
        return torch.cat(outputs, 1)

    def _attend_rows(self, call: Call) -> Tensor:
        """Attend to each row's own tokens and to its prompt apart, and weigh the two by their shares of the softmax."""
        rows, heads, _, size = call.key.shape
        first = max(0, self.steps - call.window) if call.window else 0
        key, value = (stored[:, :, first : self.steps].flatten(0, 1) for stored in self._append(call))
        query = call.query.reshape(rows * heads, -1, size).to(key.dtype)  # [B·H, Q, D]
        own, own_total = _attend(query, key, value, call.scale)

        to_grid, to_rows = self._indices(heads)
        key, value = (stored[:, :, : max(self.lengths)].flatten(0, 1) for stored in self.prompt_cache[call.layer])
        query = query.index_select(0, to_grid).view(len(key), -1, size)  # [G·H, S·Q, D]
        shared, shared_total = (
            result.view(len(to_grid), own.shape[1], -1).index_select(0, to_rows)
            for result in _attend(query, key, value, call.scale, self._mask(call.window))
        )
        output = own.float().lerp_(shared.float(), (shared_total - own_total).sigmoid_())
        return output.to(call.query.dtype).view(rows, 1, call.query.shape[1], -1)

    def _append(self, call: Call) -> list[Tensor]:
        if self.steps % GROWTH == 1:
            grown = _new_cache(call, len(self.owners), self.steps - 1 + GROWTH)
            for larger, stored in zip(grown, self.row_cache.get(call.layer, ()), strict=False):
                larger[:, :, : self.steps - 1] = stored
            self.row_cache[call.layer] = grown
        for stored, new in zip(self.row_cache[call.layer], (call.key, call.value), strict=True):
            stored.narrow(2, self.steps - 1, 1).copy_(new)
        return self.row_cache[call.layer]

    def _indices(self, heads: int) -> tuple[Tensor, Tensor]:
        """Where each place of [G·H·S] lies in [B·H], and the reverse."""
        if heads not in self.indices:
            head = torch.arange(heads, device=self.device)
            to_grid = self.grid[:, None] * heads + head[:, None]
            to_rows = (self._tensor(self.owners)[:, None] * heads + head) * self.grid.shape[1] + self.seats[:, None]
            self.indices[heads] = to_grid.flatten(), to_rows.flatten()
        return self.indices[heads]

    def _mask(self, window: int | None) -> Tensor:
        """[G, 1, P], to add to the scores. It is finite, because a window may hide a whole prompt."""
        if window not in self.masks:
            after = torch.arange(max(self.lengths), device=self.device) - self._tensor(self.lengths)[:, None, None]
            hidden = (after >= 0) | (after < self.steps - window) if window else after >= 0
            self.masks[window] = hidden * -1e30
        return self.masks[window]


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Attention, and the logarithm of its softmax's denominator."""
    scores = torch.bmm(query, key.mT) if key.dtype == torch.float32 else torch.bmm(query, key.mT, torch.float32)
    if mask is None:
        scores *= scale
    else:
        grouped = scores.view(len(mask), -1, scores.shape[-1])
        torch.add(mask, grouped, alpha=scale, out=grouped)
    weights = scores.softmax(-1)
    total = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log_()
    return torch.bmm(weights.to(value.dtype), value), total


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Iterator[Tensor]:
    """Attention of a sequence's last tokens to all of it, in parts of [1, tokens, H·Q, D]."""
    stop = key.shape[2] - query.shape[2]
    for part in query.split(CPU_QUERIES if query.is_cpu else PASS_TOKENS, 2):
        start, stop = stop, stop + part.shape[2]
        first = max(0, start + 1 - window) if window else 0
        mask = part.new_full((stop - start, stop - first), -torch.inf).triu_(start - first + 1)
        if window:
            mask += torch.full_like(mask, -torch.inf).tril_(start - first - window)
        # The query heads that share a key head pass as more queries, which every kernel supports.
        folded = part.reshape(1, key.shape[1], -1, part.shape[3])
        mask = mask.repeat(part.shape[1] // key.shape[1], 1)
        output = scaled_dot_product_attention(folded, key[:, :, first:stop], value[:, :, first:stop], mask, scale=scale)
        yield output.reshape(*part.shape[:3], -1).transpose(1, 2)


def _passes(prompts: list[list[int]]) -> Iterator[list[Span]]:
    """Pack what each prompt does not share with the one before it. Its last token always runs, for the logits."""
    spans: list[Span] = []
    room = PASS_TOKENS
    for index, (previous, prompt) in enumerate(zip([[], *prompts], prompts, strict=False)):
        pairs = zip(previous, prompt[:-1], strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        for start in range(shared, len(prompt), PASS_TOKENS):
            stop = min(start + PASS_TOKENS, len(prompt))
            if stop - start > room:
                yield spans
                spans, room = [], PASS_TOKENS
            spans.append(Span(index, start, stop, inherits=0 < start == shared))
            room -= stop - start
    yield spans
