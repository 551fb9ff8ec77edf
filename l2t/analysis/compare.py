"""Each group's result, and whether the differences between groups are more than noise."""

import math
from dataclasses import dataclass
from enum import StrEnum
from itertools import combinations
from statistics import fmean, median

import numpy as np

from l2t.analysis.groups import RunGroup, Settings
from l2t.analysis.intervals import Estimate, estimate
from l2t.analysis.runs import Question, Run
from l2t.errors import UserError

MAX_GROUPS_FOR_ALL_PAIRS = 5
MEASURING_KEYS = ("validation.temperature", "validation.top_p", "reward.function", "reward.success_threshold")


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    UNCLEAR = "cannot_tell"
    ONE_SEED = "one_seed"
    RUNS_LEFT_OUT = "runs_left_out"
    OTHER_QUESTIONS = "different_validation_sets"
    NO_COMMON_STEP = "no_common_step"


@dataclass(frozen=True)
class Result:
    """One group at its final step."""

    label: str
    settings: Settings
    runs: list[str]
    step: int
    finished: bool
    questions: int
    final: Estimate
    gain: Estimate | None  # over step 0
    reached_target: int  # how many of the runs did
    seconds_to_target: float | None  # the median, when most of them did


@dataclass(frozen=True)
class Difference:
    """`group` minus `baseline`."""

    group: str
    baseline: str
    verdict: Verdict
    difference: Estimate | None = None
    step: int | None = None  # set when a run in progress made them meet at a step before the end


@dataclass(frozen=True)
class Comparison:
    target: float | None
    groups: list[Result]
    differences: list[Difference]
    notes: list[str]


@dataclass(eq=False)
class Entry:
    """The runs of a group that count, and the steps at which all of them were validated."""

    group: RunGroup
    runs: list[Run]
    steps: list[int]

    @property
    def finished(self) -> bool:
        return self.runs[0].finished

    @property
    def questions(self) -> list[Question]:
        return list(self.runs[0].scores(self.steps[-1]))

    def answers_at(self, step: int) -> bool:
        """A resume can change the validation set, so an earlier step may not be comparable."""
        return step in self.steps and all(list(run.scores(step)) == self.questions for run in self.runs)

    def scores(self, step: int) -> np.ndarray:
        return np.array([list(run.scores(step).values()) for run in self.runs])


def compare(groups: list[RunGroup], target: float | None = None) -> Comparison:
    entries = [entry for group in groups if (entry := enter(group))]
    if target is None:
        target = _default_target(entries)
    results = [_result(entry, target) for entry in entries]
    differences = [_difference(entry, baseline) for baseline, entry in _pairs(entries)]
    return Comparison(target, results, differences, _notes(groups, entries))


def enter(group: RunGroup) -> Entry | None:
    """The finished runs count. Without one, those under way do, at the last step that all of them have validated."""
    runs = (
        [run for run in group.runs if run.finished]
        or [run for run in group.runs if run.last_validated > 0]
        or [run for run in group.runs if run.validations]
    )
    if not runs or not (steps := sorted(set.intersection(*(set(run.validations) for run in runs)))):
        return None
    entry = Entry(group, runs, steps)
    for run in runs:
        if list(run.scores(steps[-1])) != entry.questions:
            raise UserError(
                f"{runs[0].folder} and {run.folder} have the same settings but different validation sets, so they "
                "cannot be pooled. Did the data change between them? Name only the runs that used the same questions."
            )
    return entry


def _default_target(entries: list[Entry]) -> float | None:
    """Halfway from where the groups start to where the best one ends."""
    if not (starts := [entry.scores(0).mean() for entry in entries if entry.answers_at(0)]):
        return None
    best = max(entry.scores(entry.steps[-1]).mean() for entry in entries)
    halfway = round(float(fmean(starts) + best) / 2, 2)
    return halfway if fmean(starts) < halfway <= best else None


def _result(entry: Entry, target: float | None) -> Result:
    step = entry.steps[-1]
    times = [_seconds_to(run, target) for run in entry.runs]
    return Result(
        label=entry.group.label,
        settings=entry.group.settings,
        runs=[str(run.folder) for run in entry.runs],
        step=step,
        finished=entry.finished,
        questions=len(entry.questions),
        final=estimate(entry.scores(step)),
        gain=estimate(entry.scores(step) - entry.scores(0)) if step and entry.answers_at(0) else None,
        reached_target=sum(map(math.isfinite, times)),
        seconds_to_target=median(times) if math.isfinite(median(times)) else None,
    )


def _seconds_to(run: Run, target: float | None) -> float:
    if target is None:
        return math.inf
    step = next((step for step, value in run.accuracy().items() if value >= target - 1e-9), None)
    return math.inf if step is None else run.clock()[step]


def _pairs(entries: list[Entry]) -> list[tuple[Entry, Entry]]:
    """Every pair of a few groups. Of many, each against the first that shares its validation set."""
    if len(entries) <= MAX_GROUPS_FOR_ALL_PAIRS:
        return list(combinations(entries, 2))
    return [
        (next((other for other in entries[:place] if other.questions == entry.questions), entries[0]), entry)
        for place, entry in enumerate(entries[1:], 1)
    ]


def _difference(entry: Entry, baseline: Entry) -> Difference:
    labels = entry.group.label, baseline.group.label
    if entry.questions != baseline.questions:
        return Difference(*labels, Verdict.OTHER_QUESTIONS)
    step = None
    if not (entry.finished and baseline.finished):  # a head start is no merit
        step = max(set(entry.steps) & set(baseline.steps), default=0)
        if not (step and entry.answers_at(step) and baseline.answers_at(step)):
            return Difference(*labels, Verdict.NO_COMMON_STEP)
    gap = estimate(entry.scores(step or entry.steps[-1]), -baseline.scores(step or baseline.steps[-1]))
    return Difference(*labels, _verdict(gap, entry, baseline), gap, step)


def _verdict(gap: Estimate, entry: Entry, baseline: Entry) -> Verdict:
    if min(len(entry.runs), len(baseline.runs)) == 1:
        return Verdict.ONE_SEED
    if gap.low is None or gap.high is None or (gap.low <= 1e-9 and gap.high >= -1e-9):
        return Verdict.UNCLEAR
    winner = entry if gap.value > 0 else baseline
    if any(run.records and run not in winner.runs for run in winner.group.runs):  # it may have diverged
        return Verdict.RUNS_LEFT_OUT
    return Verdict.BETTER if gap.value > 0 else Verdict.WORSE


def _notes(groups: list[RunGroup], entries: list[Entry]) -> list[str]:
    notes = []
    if lone := [entry.group.label for entry in entries if len(entry.runs) == 1]:
        notes.append(
            f"Only one seed: {', '.join(lone)}. Such an interval covers the choice of questions but not the luck of "
            "the run, so it is too narrow. Train with three seeds or more."
        )
    counted = [run for entry in entries for run in entry.runs]
    for group in groups:
        notes += [f"Left out {run.folder}: {_why_left_out(run)}." for run in group.runs if run not in counted]
        notes += [f"Left out {run.folder}: another run has its settings and its seed." for run in group.repeats]
    if keys := [key for key in MEASURING_KEYS if any(key in group.settings for group in groups)]:
        notes.append(f"The groups differ in {', '.join(keys)}, so their accuracies are not measured alike.")
    return notes


def _why_left_out(run: Run) -> str:
    if not run.validations:
        return "it has no validation"
    return f"its last validation is at step {run.last_validated} of {run.settings.get('train.steps')}"
