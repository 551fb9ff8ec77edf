"""Validation metrics: exact expectations over each question's samples, averaged over the questions of a source."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from l2t.metrics.episodes import episode_metrics
from l2t.metrics.summary import finite, spread
from l2t.metrics.votes import vote_weights
from l2t.types import End, Group, Metrics, Reward, episodes_of


def validation_metrics(groups: list[Group]) -> Metrics:
    """One group is one question. Where a source's groups differ in size, its n is the largest."""
    sources: dict[str, list[Group]] = defaultdict(list)
    for group in groups:
        if group.episodes:
            sources[group.task.source].append(group)
    metrics: Metrics = {}
    for source, members in sources.items():
        metrics |= _source_metrics(source, members)
    if episodes := episodes_of(groups):
        metrics |= spread("val-aux/num_turns", [episode.num_turns for episode in episodes])
        metrics["val-aux/reward_failures"] = sum(episode.reward is None for episode in episodes)
    if any(episode.messages or episode.end == End.FAULT for episode in episodes):
        metrics |= episode_metrics(groups, "val-aux/episode/")
    return finite(metrics)


def _source_metrics(source: str, groups: list[Group]) -> Metrics:
    n = max(len(group.episodes) for group in groups)
    wrong = _stand_in([episode.reward for episode in episodes_of(groups) if episode.reward])
    per_question: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        # A reward that fails may have been broken by the response. An environment's fault is not the policy's.
        if rewards := [episode.reward or wrong for episode in group.episodes if episode.end != End.FAULT]:
            for name, value in _question_metrics(rewards, n).items():
                per_question[name].append(value)
    core = {f"acc/mean@{n}", *(f"acc/{kind}@{n}/{part}" for kind in ("best", "maj") for part in ("mean", "std"))}
    return {
        f"{'val-core' if name in core else 'val-aux'}/{source}/{name}": fmean(values)
        for name, values in per_question.items()
    }


def _stand_in(rewards: list[Reward]) -> Reward:
    """What a failed reward counts as: wrong, without an answer, and never above a real score."""
    common = set.intersection(*(set(reward.extras) for reward in rewards)) if rewards else set()
    return Reward(
        score=min([0.0, *(reward.score for reward in rewards)]),
        acc=0.0,
        pred="" if any(reward.pred is not None for reward in rewards) else None,
        extras=dict.fromkeys(sorted(common), 0.0),
    )


def _question_metrics(rewards: list[Reward], n: int) -> Metrics:
    results = [
        {**reward.extras, "reward": reward.score, "score": reward.score, "acc": reward.acc} for reward in rewards
    ]
    votes = any(reward.pred is not None for reward in rewards)
    metrics: Metrics = {}
    for variable in sorted({name for result in results for name in result}):
        present = [i for i, result in enumerate(results) if variable in result]
        values = np.array([results[i][variable] for i in present], dtype=float)
        preds = [rewards[i].pred or "" for i in present] if votes else None
        metrics |= {f"{variable}/{name}": value for name, value in _variable_metrics(values, preds, n).items()}
    correct = sum(reward.solved for reward in rewards)
    return metrics | {f"acc/pass@{k}": _pass_at(k, correct, len(rewards)) for k in [1, *_draws(n)]}


def _variable_metrics(values: np.ndarray, preds: Sequence[str] | None, n: int) -> Metrics:
    metrics = {f"mean@{n}": float(values.mean())}
    if n > 1:
        metrics[f"std@{n}"] = float(values.std())
    rising = np.sort(values)
    for k in _draws(n):
        is_largest = np.diff((np.arange(len(values) + 1) / len(values)) ** k)
        metrics |= _moments(f"best@{k}", rising, is_largest) | _moments(f"worst@{k}", rising[::-1], is_largest)
        if preds is not None:
            metrics |= _moments(f"maj@{k}", values, vote_weights(preds, k))
    return metrics


def _moments(name: str, values: np.ndarray, chances: np.ndarray) -> Metrics:
    mean = values[0] + chances @ (values - values[0])  # so that equal values give exactly themselves
    return {f"{name}/mean": float(mean), f"{name}/std": math.sqrt(chances @ (values - mean) ** 2)}


def _pass_at(k: int, correct: int, samples: int) -> float:
    k = min(k, samples)
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def _draws(n: int) -> list[int]:
    """2, 4, 8, … and n."""
    return [min(2**power, n) for power in range(1, (n - 1).bit_length() + 1)]
