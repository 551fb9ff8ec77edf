"""The command line. Commands parse, call and print; they import what is heavy only once they need it."""

import sys

import typer

from l2t.errors import RunError, UserError

app = typer.Typer(
    help="Train language models with reinforcement learning and self-distillation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _root() -> None:
    pass


def main() -> None:
    try:
        app(prog_name="l2t")
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
