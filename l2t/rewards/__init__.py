"""Turns responses into rewards, in worker processes that can be killed. Nothing here imports torch."""

from l2t.rewards.scorer import Scorer

__all__ = ["Scorer"]
