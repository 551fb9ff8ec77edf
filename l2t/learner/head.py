"""Reads what the loss needs from the models' distributions, a chunk of tokens at a time.

A chunk's logits are dropped at once and computed again in the backward pass, so memory never holds
tokens × vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from l2t.methods import Method
from l2t.methods.objective import Readout

Logits = Callable[[Tensor], Tensor]
"""From the indices of C tokens to the logits that predict them, [C, vocabulary]."""

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**28}


@dataclass(frozen=True)
class Question:
    """What to read at T tokens."""

    student: Logits
    targets: Tensor  # [T] the sampled tokens
    keys: Tensor  # [T, any] equal for tokens that follow the same text, for the student and for the teacher
    watched: Tensor  # [T] bool: where the entropy is wanted
    teacher: Logits | None = None
    taught: int = 0  # the teacher has logits for this many leading tokens


@dataclass(frozen=True)
class Reader:
    method: Method[Any]
    temperature: float
    vocabulary: int
    chunked: bool

    def read(self, question: Question) -> Readout:
        targets = question.targets
        everything = torch.arange(len(targets), device=targets.device)
        rows, inverse, size = everything, everything, len(targets)
        if self.chunked:  # tokens that repeat one another, as the starts of a group's responses do, are read once
            facts = torch.column_stack([everything >= question.taught, question.watched, targets, question.keys])
            distinct, inverse = facts.unique(dim=0, return_inverse=True)
            rows = everything[: len(distinct)].scatter_reduce(0, inverse, everything, "amin", include_self=False)
            size = self._chunk_size(targets)
        taught = int((rows < question.taught).sum())
        parts = [
            self._read_chunk(question, chunk, teacher)
            for some, teacher in ((rows[:taught], question.teacher), (rows[taught:], None))
            if len(some)
            for chunk in some.split(size)
        ]
        return Readout(*torch.cat(parts).index_select(0, inverse).unbind(1))

    @torch.no_grad()
    def logprobs(self, logits: Logits, targets: Tensor) -> Tensor:
        """[T], of a model that gets no gradient."""
        chunks = torch.arange(len(targets), device=targets.device).split(self._chunk_size(targets))
        return torch.cat([self._logprobs(logits(rows)).gather(1, targets[rows, None])[:, 0] for rows in chunks])

    def _chunk_size(self, targets: Tensor) -> int:
        return max(CHUNK_LOGITS[targets.device.type] // self.vocabulary, 1)

    def _read_chunk(self, question: Question, rows: Tensor, teacher: Logits | None) -> Tensor:
        """[C, 5], in the order of `Readout`'s fields."""
        targets = question.targets[rows, None]
        kept: dict[str, Tensor] = {}  # small results without gradient, which the backward pass need not repeat

        def student() -> tuple[Tensor, Tensor]:
            logprobs = self._logprobs(question.student(rows))
            if not kept:
                kept.update(self._observe(logprobs.detach(), targets, question.watched[rows], teacher, rows))
            picked = logprobs.gather(1, kept["ids"])
            if not (teacher and self.method.distills):
                return picked[:, 0], picked.new_zeros(len(rows), 2)
            if self.method.top_k:
                return picked[:, 0], self._compare(_with_rest(picked[:, 1:]), _with_rest(kept["teacher"][:, 1:]))
            return picked[:, 0], self._compare(logprobs, self._logprobs(teacher(rows)))

        again = self.chunked and torch.is_grad_enabled()
        logprobs, compared = checkpoint(student, use_reentrant=False, preserve_rng_state=False) if again else student()
        return torch.column_stack([logprobs, kept["entropy"], kept["teacher"][:, 0], compared])

    @torch.no_grad()
    def _observe(
        self, logprobs: Tensor, targets: Tensor, watched: Tensor, teacher: Logits | None, rows: Tensor
    ) -> dict[str, Tensor]:
        """The entropy, the ids of the target and of the student's top k, and the teacher's values at those."""
        ids = targets
        if teacher and self.method.distills and self.method.top_k:
            ids = torch.cat([targets, logprobs.topk(min(self.method.top_k, logprobs.shape[1]), sorted=False)[1]], 1)
        entropy = logprobs.new_zeros(len(rows))
        entropy[watched] = _entropy(logprobs[watched])
        theirs = self._logprobs(teacher(rows)) if teacher else logprobs
        return {"ids": ids, "entropy": entropy, "teacher": theirs.gather(1, ids)}

    def _logprobs(self, logits: Tensor) -> Tensor:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        if self.temperature != 1:
            logits = logits.to(dtype) / self.temperature
        return logits.log_softmax(-1, dtype=dtype)

    def _compare(self, student: Tensor, teacher: Tensor) -> Tensor:
        return torch.column_stack([self.method.divergence(student, teacher), _entropy(teacher)])


def _with_rest(logprobs: Tensor) -> Tensor:
    """[C, k] to [C, k + 1], with one bucket for every other token.

    In float64, because a confident model leaves the bucket less than float32 can tell from 0.
    """
    rest = torch.log(-torch.expm1(logprobs.double().logsumexp(-1, keepdim=True).clamp(max=-1e-7)))
    return torch.cat([logprobs, rest.to(logprobs.dtype)], -1)


def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).sum(-1)
