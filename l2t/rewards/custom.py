"""A user's reward function, and what it may return."""

import inspect
import math
import reprlib
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from typing import Any

from l2t.errors import UserError
from l2t.plugins import load_plugin
from l2t.text import encodable
from l2t.types import Failure, Reward, Row

Function = Callable[[str, Row], Any]


def load(reference: str) -> Function:
    with redirect_stdout(sys.stderr):
        function = load_plugin(reference, "reward.function")
    try:
        inspect.signature(function).bind("response", {})
    except (TypeError, ValueError) as error:
        name = reference.rpartition(":")[2]
        raise UserError(
            f"reward.function: {reference} cannot be called with a response and a row: {error}. "
            f"Write it as `def {name}(response, row):`."
        ) from error
    return function


def score(function: Function, name: str, threshold: float, response: str, row: Row) -> Reward | Failure:
    result = function(response, row)
    if inspect.iscoroutine(result):
        import asyncio

        result = asyncio.run(result)
    fields = dict(result) if isinstance(result, Mapping) else {"score": result}
    value = _number(fields.pop("score", None))
    if value is None:
        return Failure(f"{name} returned {reprlib.repr(result)}, not one finite number or a dict with one as `score`")
    given = fields.pop("acc", None)
    acc = float(value >= threshold) if given is None else _number(given)
    if acc is None or not 0 <= acc <= 1:
        return Failure(f"{name} returned {reprlib.repr(given)} as `acc`, not a number from 0 to 1")
    pred = None
    if "pred" in fields:
        pred = _text(fields.pop("pred"))
    feedback = _text(fields.pop("feedback", None))
    extras = {str(key): number for key, field in fields.items() if (number := _number(field)) is not None}
    return Reward(value, acc, pred, feedback, extras)


def _number(value: Any) -> float | None:
    """A finite number of any library, or None."""
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _text(value: object) -> str:
    return "" if value is None else encodable(str(value))
