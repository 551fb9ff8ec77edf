"""Arguments and output that several commands share."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer

RecipeArgument = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a shipped recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as train.lr=1e-6.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and everything else to stderr.")]
Devices = Annotated[int, typer.Option(min=1, help="Start this many ranks on this machine.")]


@contextmanager
def json_output() -> Iterator[Callable[[Any], None]]:
    """Sends stdout to stderr, that of libraries and child processes too. Yields the way to print the result."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as stdout:
        os.dup2(2, 1)
        try:
            yield lambda result: print(json.dumps(result), file=stdout)
        finally:
            sys.stdout.flush()
            os.dup2(stdout.fileno(), 1)


@contextmanager
def results(as_json: bool) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yields the way to print metrics: as one JSON object, or a line for each."""
    if as_json:
        with json_output() as show:
            yield show
    else:
        from l2t.metrics.terminal import inert

        yield lambda metrics: print(inert("\n".join(f"{key}: {value:.4g}" for key, value in sorted(metrics.items()))))
