"""What a bank needs before the first step, checked before any weights load."""

from dataclasses import dataclass
from pathlib import Path

from l2t.data import also_in
from l2t.errors import UserError
from l2t.recipe.skills import SkillsConfig
from l2t.rollout.questions import Questions
from l2t.seeds import derive_seed
from l2t.skills.bank import Bank, bank_text, read_bank
from l2t.skills.endpoint import Endpoint
from l2t.skills.replies import on_first_rank
from l2t.types import Task


@dataclass(frozen=True)
class Setup:
    first_bank: Bank | None  # None calls for a cold start
    gate_tasks: list[Task]
    endpoint: Endpoint | None

    @classmethod
    def load(cls, config: SkillsConfig, questions: Questions, resuming: bool = False) -> "Setup":
        bank = read_bank(Path(config.bank)) if config.bank and config.mode != "none" else None
        if not config.writes_skills:
            return cls(bank, [], None)
        if bank and len(bank) > config.max_skills:
            raise UserError(f"{config.bank} has {len(bank)} skills. Remove some, or raise skills.max_skills.")
        tasks = _gate_tasks(config, questions)
        endpoint = Endpoint(config.analyst) if config.analyst.url else None
        if endpoint and not resuming:
            on_first_rank(endpoint.check)
        return cls(bank, tasks, endpoint)

    def fingerprint(self) -> str:
        return str(derive_seed("cold start" if self.first_bank is None else bank_text(self.first_bank)))


def _gate_tasks(config: SkillsConfig, questions: Questions) -> list[Task]:
    """Selecting on the validation tasks would flatter the score that the run reports on them."""
    needed = 2 * (config.max_skills + config.gate.max_candidates)
    advice = "or lower skills.max_skills and skills.gate.max_candidates"
    if config.gate.tasks < needed:
        raise UserError(f"The gate needs two tasks for each text. Raise skills.gate.tasks to {needed}, {advice}.")
    if config.gate.rule == "published":
        tasks, kind = questions.val, "validation tasks"
    else:
        validated = also_in(questions.train, questions.val)
        tasks = [task for task in questions.train if task.index not in validated]
        needed, kind = 2 * needed, "training tasks that are not also in data.val"  # half may go to the analyst
    if len(tasks) < needed:
        raise UserError(f"The gate needs {needed} {kind}, and there are {len(tasks)}. Add tasks, {advice}.")
    return tasks
