"""Plain findings where a run's metrics show trouble."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from l2t.analysis.groups import RunGroup
from l2t.analysis.runs import Run, Series

MIN_STEPS = 3  # fewer are too noisy to judge


@dataclass(frozen=True)
class Finding:
    title: str
    advice: str
    cases: list[str]  # the evidence, run by run


def findings(groups: list[RunGroup]) -> list[Finding]:
    cases = defaultdict(list)
    for check, title, advice in CHECKS:
        for group in groups:
            for run in group.runs:
                if evidence := check(run):
                    cases[title, advice].append(f"{group.label}, seed {run.seed}: {evidence}")
    return [Finding(title, advice, found) for (title, advice), found in cases.items()]


def _window(series: Series) -> int:
    return max(MIN_STEPS, len(series) // 10)


def _lately(series: Series) -> float:
    """The mean of the last tenth of the steps, or 0 when there are too few."""
    return fmean(list(series.values())[-_window(series) :]) if len(series) >= MIN_STEPS else 0.0


def _accuracy_collapse(run: Run) -> str | None:
    if not (series := run.accuracy()):
        return None
    peak, last = max(series, key=lambda step: series[step]), max(series)
    if series[peak] - series[last] < max(0.1, series[peak] / 4):
        return None
    return f"from {series[peak]:.2f} at step {peak} to {series[last]:.2f} at step {last}"


def _entropy_collapse(run: Run) -> str | None:
    series = run.series("actor/entropy")
    if len(series) < 2 * MIN_STEPS:
        return None
    start, now = fmean(list(series.values())[:MIN_STEPS]), _lately(series)
    return f"from {start:.2g} to {now:.2g}" if now < start / 5 else None


def _truncation(run: Run) -> str | None:
    share = _lately(run.series("response_length/clip_ratio"))
    return f"{share:.0%} of recent responses" if share >= 0.2 else None


def _drift(run: Run) -> str | None:
    divergence = max(_lately(run.series(f"rollout_corr/{name}")) for name in ("k3_kl", "kl"))
    return f"a KL of {divergence:.2g} per token" if divergence >= 0.02 else None


def _ties(run: Run) -> str | None:
    share = _lately(run.series("critic/tied_group_fraction"))
    return f"{share:.0%} of recent groups" if share >= 0.9 else None


def _failed_rewards(run: Run) -> str | None:
    count = sum(sum(run.series(key).values()) for key in ("faults/reward_failures", "val-aux/reward_failures"))
    return f"{count:,.0f} in all" if count else None


def _skipped_updates(run: Run) -> str | None:
    count = sum(run.series("faults/skipped_updates").values())
    return f"{count:,.0f} in all" if count else None


CHECKS = [
    (
        _accuracy_collapse,
        "Validation accuracy collapsed",
        "The model was better earlier. Use the best validated checkpoint, and try a lower train.lr.",
    ),
    (
        _entropy_collapse,
        "Entropy collapsed",
        "Samples have become much alike, so the model explores little. That is natural once the task is solved. "
        "If accuracy is still low, try a lower train.lr or a higher rollout.temperature.",
    ),
    (
        _truncation,
        "Responses are truncated",
        "They reach the token limit before they end. Raise rollout.max_new_tokens, unless the model is rambling.",
    ),
    (
        _drift,
        "The sampler has drifted from the trainer",
        "The two give different probabilities to the same tokens, by more than rounding explains. "
        "Check whether it remains with model.dtype=float32 or the other rollout.engine.",
    ),
    (
        _ties,
        "Nearly all groups are tied",
        "A group whose samples score alike gives no advantage to learn from. The questions are too hard or too easy; "
        "a larger rollout.samples_per_prompt or a reward with partial credit helps.",
    ),
    (
        _failed_rewards,
        "Rewards failed",
        "Such samples are left out of training and count as wrong in validation. "
        "The sample files give each reason; reward.timeout_s sets the deadline.",
    ),
    (_skipped_updates, "Updates were skipped", "Their gradient was not finite. Try a lower train.lr."),
]
