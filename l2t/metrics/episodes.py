"""How episodes ended, and what the group filter made of their groups."""

from collections.abc import Sequence
from statistics import fmean

from l2t.metrics.summary import share, spread
from l2t.types import End, Episode, Group, Metrics, Selection, Verdict

PUBLISHED = "rollout/shopsim/"


def episode_metrics(groups: list[Group], prefix: str = "episode/") -> Metrics:
    """Each episode counts once, however many turns it has."""
    episodes = _episodes(groups)
    metrics = {f"{prefix}end/{end}": fmean(episode.end == end for episode in episodes) for end in End}
    errors = sum(episode.format_errors for episode in episodes)
    if turns := sum(episode.num_turns // 2 for episode in episodes):
        metrics |= {f"{prefix}format_errors": errors / len(episodes), f"{prefix}format_error_rate": errors / turns}
    return metrics


def agent_timings(groups: list[Group]) -> Metrics:
    episodes = _episodes(groups)
    return {
        **spread("timing_s/agent_loop/generate_sequences", [episode.gen_seconds for episode in episodes]),
        **spread("timing_s/agent_loop/tool_calls", [episode.env_seconds for episode in episodes]),
    }


def selection_metrics(chosen: Selection) -> Metrics:
    """Over every group that was launched, unless the key says `train`."""
    episodes, kept = _episodes(chosen.launched), chosen.kept
    rewards = [episode.reward for episode in episodes if episode.reward]
    whole = [group for group in chosen.launched if all(episode.reward for episode in group.episodes)]
    metrics: Metrics = {
        "group_count": len(chosen.launched),
        "trajectory_count": len(episodes),
        "train_group_count": len(kept),
        "train_trajectory_count": sum(map(len, chosen.batch)),
        "scored_rate": len(rewards) / len(episodes),
        **_mean("reward_mean", [reward.score for reward in rewards]),
        **_mean("strict_reward_mean", [reward.extras["r_strict"] for reward in rewards if "r_strict" in reward.extras]),
        **_mean("success_rate", [reward.acc for reward in rewards]),
        **share("all_wrong_group_rate", [not any(episode.solved for episode in group.episodes) for group in whole]),
    }
    for name, verdict in (("technical", Verdict.UNSCORED), ("zero_std", Verdict.NO_LOSS)):
        if dropped := chosen.verdicts.count(verdict):
            metrics[f"{name}_group_drop_count"] = dropped
        if dropped or kept:
            metrics[f"{name}_group_drop_rate"] = dropped / (dropped + len(kept))
    return {PUBLISHED + key: value for key, value in metrics.items()}


def _episodes(groups: list[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def _mean(key: str, values: Sequence[float]) -> Metrics:
    return {key: fmean(values)} if values else {}
