"""Turns scored groups into samples: their advantages, and the context that the teacher reads."""

import functools
from typing import Any

from l2t.chat import THINKING, Chat
from l2t.methods.base import Method
from l2t.recipe.methods import TeacherConfig
from l2t.types import Batch, Context, Episode, Group, Sample, Task


def build_batch(groups: list[Group], method: Method[Any], chat: Chat, success_threshold: float) -> Batch:
    batch = []
    for group in groups:
        scored = [(episode, episode.reward.score) for episode in group.episodes if episode.reward]
        advantages = method.advantages([score for _, score in scored]) if scored else []
        samples = [
            # An env says what success is. Its score may give partial credit, or have a penalty taken off.
            Sample(episode, advantage, episode.solved if episode.messages else score >= success_threshold)
            for (episode, score), advantage in zip(scored, advantages, strict=True)
        ]
        if method.teacher:
            _add_contexts(samples, group.task, method.teacher, chat)
        batch.append(samples)
    return batch


def _add_contexts(samples: list[Sample], task: Task, teacher: TeacherConfig, chat: Chat) -> None:
    room = chat.max_length - max((len(s.episode.tokens) - s.episode.prompt_length for s in samples), default=0)
    context = functools.cache(functools.partial(_context, task, teacher, chat, room))
    for sample in samples:
        solved = next((other.episode for other in samples if other.correct and other is not sample), None)
        solution = _solution(solved, task, teacher) if solved else ""
        wanted = teacher.feedback == "always" or (teacher.feedback == "without_solution" and not solution)
        assert sample.episode.reward
        feedback = sample.episode.reward.feedback if wanted else ""
        if solution or feedback:
            sample.context = context(solution, feedback)


def _solution(episode: Episode, task: Task, teacher: TeacherConfig) -> str:
    """The response or, with an env, the policy's turns without the pages between them."""
    played = episode.messages[len(task.messages) :]
    turns = [message["content"] for message in played if message["role"] == "assistant"] or [episode.response]
    return "\n".join(THINKING.sub("", turn) if teacher.strip_thinking else turn for turn in turns)


def _context(task: Task, teacher: TeacherConfig, chat: Chat, room: int, solution: str, feedback: str) -> Context | None:
    """The teacher's prompt in at most `room` tokens, or None if nothing of the context would be left."""
    solution_ids, feedback_ids = chat.tokenize(solution), chat.tokenize(feedback)
    whole = len(solution_ids) + len(feedback_ids)
    budget = min(whole, teacher.max_context_tokens)
    while budget > 0:
        # Each of the two may take half of the budget, and what the other leaves.
        kept = max(budget // 2, budget - len(feedback_ids))
        solution = chat.decode(solution_ids[:kept])
        feedback = chat.decode(feedback_ids[: budget - len(solution_ids[:kept])])
        text = teacher.solution_template.replace("{solution}", solution) if solution else ""
        text += teacher.feedback_template.replace("{feedback}", feedback) if feedback else ""
        prompt = chat.encode(task, appendix=text + teacher.request)
        if len(prompt) <= room:
            return Context(prompt, bool(solution), bool(feedback), shortened=budget < whole)
        budget -= len(prompt) - room
    return None
