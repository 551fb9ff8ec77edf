"""Samples and scores groups. Each rank does its share, and every rank gets them all."""

import importlib.util
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from l2t import ranks
from l2t.chat import Chat
from l2t.errors import RunError, Stopped, UserError
from l2t.machine import Stopwatch, compute_dtype, memory_advice
from l2t.metrics.terminal import inert
from l2t.notes import note
from l2t.recipe.schema import Recipe, RolloutConfig
from l2t.rewards import Scorer
from l2t.rollout.sampler import Completion, EngineSettings, Request, Sampler
from l2t.seeds import derive_seed
from l2t.types import Episode, Failure, Group, Reward, Task

SAMPLING_ADVICE = "Lower rollout.gpu_memory_fraction or rollout.max_new_tokens."


def choose_engine(config: RolloutConfig) -> str:
    installed = importlib.util.find_spec("vllm") is not None
    if config.engine == "vllm" and not installed:
        raise UserError(
            "rollout.engine is vllm, which is not installed. Install l2t's vllm extra, or use transformers."
        )
    automatic = "vllm" if installed and torch.cuda.is_available() else "transformers"
    engine = automatic if config.engine == "auto" else config.engine
    if config.tensor_parallel > 1 and engine != "vllm":
        raise UserError("rollout.tensor_parallel needs rollout.engine=vllm.")
    return engine


def start_sampler(recipe: Recipe, chat: Chat) -> Sampler:
    rollout = recipe.rollout
    if ranks.size() % rollout.tensor_parallel:
        raise UserError(f"rollout.tensor_parallel must divide the number of ranks, {ranks.size()}. Set --devices.")
    settings = EngineSettings(
        model_path=recipe.model.path,
        trust_remote_code=recipe.model.trust_remote_code,
        dtype=compute_dtype(recipe.model.dtype),
        device=ranks.device(),
        stop_tokens=chat.stop_tokens,
        max_length=min(recipe.data.max_prompt_tokens + rollout.max_new_tokens, chat.max_length),
        gpu_memory_fraction=rollout.gpu_memory_fraction,
        tensor_parallel=rollout.tensor_parallel,
    )
    if choose_engine(rollout) == "vllm":
        from l2t.rollout.vllm_engine import VllmSampler

        return VllmSampler(settings)
    from l2t.rollout.transformers_engine import TransformersSampler

    return TransformersSampler(settings)


@dataclass(frozen=True)
class Rollouts:
    recipe: Recipe
    chat: Chat
    sampler: Sampler
    scorer: Scorer
    should_stop: Callable[[], bool] = bool

    def for_training(self, tasks: list[Task], step: int, clock: Stopwatch) -> list[Group]:
        rollout = self.recipe.rollout
        like = Request([], rollout.samples_per_prompt, 0, rollout.max_new_tokens, rollout.temperature)
        seeds = [derive_seed(self.recipe.seed, "train", step, slot) for slot in range(len(tasks))]
        return self._collect(tasks, seeds, like, clock)

    def for_validation(self, tasks: list[Task]) -> list[Group]:
        """The seeds do not depend on the step, so that a change in the result comes from the weights."""
        config = self.recipe.validation
        length = self.recipe.rollout.max_new_tokens
        like = Request([], config.samples_per_prompt, 0, length, config.temperature, config.top_p)
        seeds = [derive_seed(self.recipe.seed, "validation", task.index) for task in tasks]
        return self._collect(tasks, seeds, like, Stopwatch())

    def _collect(self, tasks: list[Task], seeds: list[int], like: Request, clock: Stopwatch) -> list[Group]:
        mine = slice(ranks.rank(), None, ranks.size())
        done = None
        with suppress(Stopped):
            done = self._episodes(tasks[mine], seeds[mine], like, clock)
        with clock("gen"):  # waiting for the slowest rank
            shares = [share for share in ranks.gather(None if self.should_stop() else done) if share is not None]
        if len(shares) < ranks.size():
            raise Stopped
        groups = [Group(task, shares[i % len(shares)][i // len(shares)]) for i, task in enumerate(tasks)]
        outcomes = [episode.outcome for group in groups for episode in group.episodes]
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        if len(failures) == len(outcomes):
            raise RunError(f"the reward failed on all {len(failures)} samples. The first time:\n{failures[0].reason}")
        if failures:
            note(f"The reward failed on {len(failures)} of {len(outcomes)} samples: {inert(failures[0].reason)}")
        return groups

    def _episodes(self, tasks: list[Task], seeds: list[int], like: Request, clock: Stopwatch) -> list[list[Episode]]:
        with clock("gen"), memory_advice("sampling", SAMPLING_ADVICE):
            requests = [self._request(task, seed, like) for task, seed in zip(tasks, seeds, strict=True)]
            drawn = self.sampler.sample(requests, self.should_stop)
        with clock("reward"):
            texts = [[self._text(completion) for completion in group] for group in drawn]
            pairs = [(text, task.row) for task, group in zip(tasks, texts, strict=True) for text in group]
            outcomes = iter(self.scorer.score(pairs, self.should_stop))
        return [
            [_episode(request.prompt, *pair, next(outcomes)) for pair in zip(completions, group, strict=True)]
            for request, completions, group in zip(requests, drawn, texts, strict=True)
        ]

    def _request(self, task: Task, seed: int, like: Request) -> Request:
        prompt = self.chat.encode(task)
        room = self.chat.max_length - len(prompt)
        return replace(like, prompt=prompt, seed=seed, max_new_tokens=min(like.max_new_tokens, room))

    def _text(self, completion: Completion) -> str:
        return self.chat.decode([token for token in completion.tokens if token not in self.chat.stop_tokens])


def _episode(prompt: list[int], completion: Completion, text: str, outcome: Reward | Failure) -> Episode:
    tokens = prompt + completion.tokens
    return Episode(tokens, list(range(len(prompt), len(tokens))), completion.logprobs, text, completion.end, outcome)
