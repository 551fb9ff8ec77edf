"""validation/step_N.jsonl and samples/step_N.jsonl: one line for each sample."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from l2t import files
from l2t.types import End, Episode, Failure, Group, Message, Task

TokenGaps = list[tuple[str, float]]
"""A response's tokens as text, each with the teacher's log-probability minus the student's."""


class SavedSample(BaseModel):
    """A line of either file. The reward's further numbers lie beside these fields."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    row: int
    source: str
    question_id: str = ""  # tells whether two runs asked the same question, whatever their chat templates
    prompt: str
    response: str
    score: float | None  # None when the reward failed
    acc: float
    pred: str | None = None
    feedback: str = ""
    failure: str | None = None
    tokens: list[tuple[str, float | None]] | None = None
    messages: list[Message] | None = None  # this and the rest only with an env
    end: End | None = None
    format_errors: int = 0


def write_samples(
    path: Path, groups: list[Group], prompts: list[str], tokens: Mapping[int, TokenGaps] | None = None
) -> None:
    """`prompts` holds each group's rendered prompt, and `tokens` is keyed by `id(episode)`. The file appears whole."""
    files.write_text(path, "".join(json.dumps(line) + "\n" for line in _lines(groups, prompts, tokens or {})))


def read_samples(path: Path) -> list[SavedSample]:
    """Without the episodes whose environment failed, which say nothing of the policy."""
    samples = files.read_lines(path, lambda line: SavedSample.model_validate(json.loads(line)))
    return [sample for sample in samples if sample.end != End.FAULT]


def _lines(groups: list[Group], prompts: list[str], tokens: Mapping[int, TokenGaps]) -> Iterator[dict[str, Any]]:
    for group, prompt in zip(groups, prompts, strict=True):
        task = group.task
        question = {"row": task.index, "source": task.source, "question_id": _question_id(task), "prompt": prompt}
        for episode in group.episodes:
            line = question | {"response": episode.response} | _results(episode)
            if episode.messages or episode.end == End.FAULT:
                line |= {"messages": episode.messages, "end": episode.end, "format_errors": episode.format_errors}
            if gaps := tokens.get(id(episode)):
                line["tokens"] = [(text, round(gap, 4) if math.isfinite(gap) else None) for text, gap in gaps]
            yield line


def _results(episode: Episode) -> dict[str, Any]:
    outcome = episode.outcome
    if isinstance(outcome, Failure):
        return {"score": None, "acc": 0.0, "failure": outcome.reason}
    extras = {f"extra_{k}" if k in SavedSample.model_fields else k: value for k, value in outcome.extras.items()}
    return {"score": outcome.score, "acc": outcome.acc, "pred": outcome.pred, "feedback": outcome.feedback, **extras}


def _question_id(task: Task) -> str:
    """Leaves out the system message, so that runs which differ in their instructions can still be paired."""
    asked = [message for message in task.messages if message.get("role") != "system"]
    text = json.dumps([asked, task.row.get("answer")], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
