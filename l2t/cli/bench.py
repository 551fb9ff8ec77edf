"""`l2t bench`."""

from contextlib import nullcontext
from typing import Annotated

import typer

from l2t.cli.shared import AsJson, Overrides, RecipeArgument, json_output
from l2t.errors import UserError


def bench(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time, after one to warm up.")] = 3,
    plain: Annotated[bool, typer.Option(help="Also time the plain path.")] = True,
    shape: Annotated[
        str | None, typer.Option(help="Use random weights of this shape, such as qwen3-4b, and random prompts.")
    ] = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, help="With --shape: a prompt's length (500).")] = None,
    tied_groups: Annotated[int | None, typer.Option(min=0, help="With --shape: tied groups in a step (0).")] = None,
    as_json: AsJson = False,
) -> None:
    """Time a step's phases on this machine."""
    from l2t.recipe.load import load_recipe

    loaded = load_recipe(recipe, overrides or [])
    if shape is None and (prompt_tokens, tied_groups) != (None, None):
        raise UserError("--prompt-tokens and --tied-groups describe random prompts, so they need --shape.")
    with json_output() if as_json else nullcontext() as show:
        from l2t.jobs import bench, synthetic

        work = synthetic.Synthetic(shape, prompt_tokens or 500, tied_groups or 0) if shape else None
        results = bench.bench(loaded, work, steps, ["fast", "plain"] if plain else ["fast"])
        if show:
            show(results)
        else:
            print(bench.table(results))
