"""A ShopSimulator server as an environment. A fault of the server raises, which leaves the episode unscored."""

import atexit
import json
from collections.abc import Callable, Sequence

from pydantic import Field

from l2t.data.records import Record
from l2t.envs.protocol import Action, Env, Opening
from l2t.envs.shop.env import RULES, TOOLS, first_page
from l2t.envs.shop.remote import Lease, Scores, Server, Start, Step, parse
from l2t.envs.shop.rows import ShopRow
from l2t.envs.shop.scores import NOTHING_BOUGHT, SCORES, as_reward
from l2t.recipe.shop import ShopSimConfig
from l2t.types import End, Reward, Row, Task

FAULTS = {
    "r_type": "It is the wrong kind of product.",
    "r_att": "It lacks a required attribute.",
    "r_option": "An option is wrong.",
    "r_price": "It is over the budget.",
}


class ServerTask(ShopRow):
    task_id: int = Field(ge=0)


def shopsim_factory(config: ShopSimConfig, tasks: Sequence[Task]) -> Callable[[Row, int], Env]:
    for task in tasks:
        ServerTask.read(Record(task.row, task.origin))
    server = Server(config)
    server.check()
    atexit.register(server.leave)
    return lambda row, seed: ShopSimEnv(row, seed, server)


class ShopSimEnv(Env):
    """Only the request, the persona and `observation` reach the policy."""

    def __init__(self, row: Row, seed: int, server: Server) -> None:
        super().__init__(row, seed)
        self._server = server
        self._lease: Lease | None = None
        self._goal = ""

    def start(self) -> Opening:
        self._lease, result = self._server.reset(ServerTask.read(Record(self.row, "a task")).task_id)
        start = parse(Start, result)
        return Opening(f"{first_page(start.task_instruction, start.user_persona)}\n{start.observation}", RULES, TOOLS)

    def step(self, action: Action) -> str | Reward:
        assert self._lease
        [argument] = action.arguments.values()
        step = self._server.act(self._lease, action="interact", response=f"{action.tool}[{argument}]")
        return self._reward(step) if step.done else step.observation

    def cut_short(self, end: End) -> Reward:
        assert self._lease
        reason = "action_limit" if end == End.TURNS else "generation_length"
        return self._reward(self._server.act(self._lease, action="terminate", termination_reason=reason))

    def hidden_goal(self) -> str:
        """The server tells it only when the episode has ended."""
        return self._goal

    def close(self) -> None:
        if self._lease:
            self._server.release(self._lease)

    def _reward(self, step: Step) -> Reward:
        scores = parse(Scores, {"values": {name: step.reward_detail.get(name) for name in SCORES}}).values
        self._goal = json.dumps(step.goal, sort_keys=True, ensure_ascii=False)
        faults = " ".join(fault for name, fault in FAULTS.items() if scores[name] < 1)
        return as_reward(scores, faults if step.purchase else NOTHING_BOUGHT)
