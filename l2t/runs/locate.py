"""From a command's arguments to a run, a checkpoint and the recipe to go on with. Imports no torch."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from l2t.errors import UserError
from l2t.notes import note
from l2t.recipe.load import flatten, load_recipe
from l2t.recipe.paths import find_recipe
from l2t.recipe.schema import Recipe
from l2t.runs.checkpoint import RECIPE, Checkpoint
from l2t.runs.folder import RunFolder

RUNS = Path("checkpoints")


@dataclass(frozen=True)
class Start:
    """How a run begins or goes on."""

    recipe: Recipe
    overridden: list[str]
    resuming: bool = False
    checkpoint: Checkpoint | None = None  # one that was asked for by name; otherwise the latest
    changes: list[str] = field(default_factory=list)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.recipe.output_dir)

    def refuse_used_folder(self) -> None:
        if not self.resuming and self.folder.holds_run():
            path = shlex.quote(str(self.folder.path))
            raise UserError(f"{path} already holds a run. Continue it with `l2t resume {path}`, or set output_dir.")


def new_run(recipe: str, overrides: list[str]) -> Start:
    return Start(load_recipe(recipe, overrides), _keys(overrides))


def resumed_run(run: str | None, overrides: list[str]) -> Start:
    """Given a recipe file, its settings count, except those that the run was given on the command line."""
    path = Path(run).expanduser() if run else _newest_run()
    file = None
    if not path.is_dir():
        try:
            file = find_recipe(path)
        except UserError:
            raise UserError(f"there is no run or recipe at {path}. Start a run with `l2t train`.") from None
        path = path.parent if _in_run(path) else load_recipe(file, overrides).output_dir
    checkpoint = Checkpoint.at(path.absolute())
    folder = RunFolder(checkpoint.path.parent if checkpoint else path)
    if not (folder.path / RECIPE).is_file():
        raise UserError(f"{folder.path} holds no run: it has no {RECIPE}. Start one with `l2t train`.")

    here = f"output_dir={json.dumps(str(folder.path))}"
    before = load_recipe(folder.path / RECIPE, [here])
    old, kept = flatten(before), folder.info().overridden
    if "output_dir" in _keys(overrides) and not file:
        raise UserError("A resume always writes to the folder given. To branch a run, copy its folder first.")
    if file:
        same_method = "method.name" not in _keys(overrides)
        pinned = [key for key in old if _under(key, kept) and (same_method or not _under(key, ["method"]))]
        earlier = [f"{key}={json.dumps(old[key])}" for key in pinned]
        recipe = load_recipe(file, [*earlier, *overrides, here])
    else:
        recipe = load_recipe(folder.path / RECIPE, [*overrides, here])
    new = flatten(recipe)
    changes = [f"{key}: {old.get(key)} → {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]
    return Start(recipe, sorted({*kept, *_keys(overrides)}), True, checkpoint, changes)


def trained_model(path: str, recipe_file: str | None, overrides: list[str]) -> tuple[Recipe, Checkpoint | None]:
    """A run's latest checkpoint or a named one, with the recipe that it was saved with. With a recipe, any model."""
    folder = Path(path).expanduser().absolute()
    checkpoint = Checkpoint.at(folder) or (Checkpoint.at(folder.parent) if folder.name == "model" else None)
    if not checkpoint and RunFolder(folder).holds_run():
        checkpoint = RunFolder(folder).latest(within="model/")
        if not checkpoint:
            raise UserError(f"{path} has no checkpoint yet.")
    if not checkpoint:
        if not recipe_file:
            raise UserError(f"{path} is neither a run nor a global_step_N folder. For any other model, add --recipe.")
        return load_recipe(recipe_file, [*overrides, f"model.path={json.dumps(path)}"]), None
    if flaw := checkpoint.flaw(within="model/"):
        raise UserError(f"{checkpoint.path} is incomplete: {flaw}.")
    note(f"Using {checkpoint.path}")
    if not recipe_file:
        return load_recipe(checkpoint.path / RECIPE, overrides), checkpoint
    trained_from = json.dumps(load_recipe(checkpoint.path / RECIPE).model.path)
    return load_recipe(recipe_file, [f"model.path={trained_from}", *overrides]), checkpoint


def _newest_run() -> Path:
    runs = [recipe.parent for recipe in RUNS.glob(f"*/{RECIPE}")]
    if not runs:
        raise UserError(f"there is no run in {RUNS}/. Name one, or start one with `l2t train`.")
    return max(runs, key=lambda run: max(file.stat().st_mtime for file in run.iterdir()))


def _in_run(file: Path) -> bool:
    return file.name == RECIPE and ((file.parent / "run.json").exists() or bool(Checkpoint.at(file.parent)))


def _keys(overrides: list[str]) -> list[str]:
    return [override.partition("=")[0].strip() for override in overrides]


def _under(key: str, prefixes: list[str]) -> bool:
    """Whether one of the two names the other or a section that holds it."""
    return any(f"{key}.".startswith(f"{prefix}.") or prefix.startswith(f"{key}.") for prefix in prefixes)
