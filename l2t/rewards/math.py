"""Math: the final answer equals the gold one, as math-verify judges it."""

import logging
import re
from typing import Any

from l2t.rewards.text import graded, shorten, unreadable
from l2t.types import Reward

# `####` also starts a Markdown heading, so it marks an answer only before a bare number or on the last line.
_HASHES = re.compile(r"####[ \t]*(-?\$?\d[\d,./]*(?=[ \t\r]*$)|[^#\s].*+(?=\s*+\Z))", re.MULTILINE)
_PROSE = re.compile(r"(?<![\\\w{])[A-Za-z]{3,}(?![\w(])|\$")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")


def read_gold(answer: str) -> str:
    """The expression itself, or the marked answer of a worked solution. Parsing it is too slow to do for every row."""
    gold = (_last_hashes(answer) or _last_box(answer) or answer).strip()
    if not gold:
        raise ValueError(r"it must be a number or a LaTeX expression, such as 42 or \frac{1}{2}")
    return gold


def score(response: str, gold: str) -> Reward:
    from math_verify import verify

    expected = f"The correct answer is {gold}."
    answer = _final_answer(response)
    if not answer:
        return unreadable(f"The response has no final answer. Put it in \\boxed{{}}. {expected}")
    correct = verify(_parse_expression(gold), answer, timeout_seconds=None)
    return graded(correct, _vote(answer), f"The answer {shorten(str(answer[-1]))} is wrong. {expected}")


def warm_up() -> None:
    """Imports the library and builds its parser. It hides its own errors, so a broken one would score everything 0."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts are off; the pool has ours
    if not score("The answer is 0.5", r"\frac{1}{2}").acc:
        raise RuntimeError("math-verify does not find 0.5 equal to 1/2; reinstall it")


def _final_answer(response: str) -> list[Any]:
    """What math-verify makes of it: the expression if it parses, then its text."""
    if hashes := _last_hashes(response):
        return (_parse(hashes) if _PROSE.search(hashes) else []) or _parse_expression(hashes)
    if (box := _last_box(response)) is not None:
        return _parse_expression(box) if box.strip() else []
    return _parse(response)


def _last_hashes(text: str) -> str | None:
    matches = list(_HASHES.finditer(text))
    return matches[-1][1] if matches and not _BOX.search(text, matches[-1].start()) else None


def _last_box(text: str) -> str | None:
    """Its content, which is empty if the box was cut off."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    start, depth = boxes[-1].end(), 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()]
    return ""


def _parse_expression(latex: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    box = f"\\boxed{{{latex.strip().removesuffix('.')}}}"
    config = LatexExtractionConfig(boxed_match_priority=0)
    return parse(box, [config], extraction_mode="first_match", parsing_timeout=None)


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text, parsing_timeout=None)


def _vote(answer: list[Any]) -> str:
    """0.5, 1/2 and \\frac{2}{4} are one vote."""
    from sympy import Float, Rational

    value = answer[0]
    return str(Rational(str(value)) if isinstance(value, Float) else value)
