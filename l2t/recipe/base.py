"""What every section of a recipe shares."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field


class Section(BaseModel):
    """A mapping in a recipe. The docstring below each field is its description."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


Plugin = Annotated[str, Field(pattern=r"^.+\.py:\w+$")]
"""An object in a user's Python file, as `file.py:name`."""
