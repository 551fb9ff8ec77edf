"""The `env` section: one model for each environment, chosen by `name`."""

from pydantic import Field

from l2t.recipe.base import Section


class EnvConfig(Section):
    """Options of every environment."""

    name: str
    """The environment."""
    max_turns: int = Field(default=30, ge=1)
    """The most turns that the policy takes, mistakes included."""
