"""Math: the final answer equals the gold one, as math-verify judges it."""

import logging
import re
from typing import Any

from l2t.rewards.text import graded, unreadable
from l2t.text import shorten
from l2t.types import Reward

# `####` also starts a Markdown heading, so it marks an answer only before a bare number or on the last line.
_HASHES = re.compile(r"####[ \t]*(-?\$?\d[\d,./]*(?=[ \t\r]*$)|[^#\s].*+(?=\s*+\Z))", re.MULTILINE)
_STATED = re.compile(r"answer(?: is\b:?|:)(.*)", re.IGNORECASE)
_NOT_BARE = re.compile(
    r"(?<![\\\w{])[A-Za-z]{3,}(?![\w(])|\b(?:as|by|if|in|is|it|of|so|to|we)\b"  # words
    r"|\n|\. |\d [\d(]"  # a second sentence or number
    r"|\$|\\[(\[]"  # math that is marked as such
)
_SCIENTIFIC = re.compile(r"(-?\d+(?:\.\d*)?)[eE]\+?(-?\d+)")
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
    target = _parse_expression(gold)
    correct = verify(target, answer, timeout_seconds=None) and not _small_and_different(target[0], answer[0])
    return graded(correct, _vote(answer), f"The answer {shorten(str(answer[-1]))} is wrong. {expected}")


def warm_up() -> None:
    """Imports the library and builds its parser. It hides its own errors, so a broken one would score everything 0."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts are off; the pool has ours
    if not score("The answer is 0.5", r"\frac{1}{2}").acc:
        raise RuntimeError("math-verify does not find 0.5 equal to 1/2; reinstall it")


def _final_answer(response: str) -> list[Any]:
    """What math-verify makes of it: the expression if it parses, then its text."""
    if hashes := _last_hashes(response):
        return _parse_plain(hashes) or _parse_expression(hashes)
    if (box := _last_box(response)) is not None:
        return _parse_expression(box) if box.strip() else []
    _, tag, tagged = response.rpartition("</answer>")[0].rpartition("<answer>")
    if tag:
        return _parse_plain(tagged)
    stated = _STATED.findall(response)
    return (_parse_plain(stated[-1]) if stated and _is_bare(stated[-1]) else []) or _parse_plain(response)


def _is_bare(text: str) -> bool:
    """Whether it is an expression and no more. Without dollar signs, the library would read 2\\sqrt{3} as 2."""
    return not _NOT_BARE.search(text.strip()) and bool(re.search(r"[\d\\]", text))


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

    latex = latex.strip().removesuffix(".")
    if number := _SCIENTIFIC.fullmatch(latex):  # in LaTeX, the e of 1e-5 is Euler's number
        latex = f"{number[1]} \\times 10^{{{int(number[2])}}}"
    config = LatexExtractionConfig(boxed_match_priority=0)
    return parse(f"\\boxed{{{latex}}}", [config], extraction_mode="first_match", parsing_timeout=None)


def _parse_plain(text: str) -> list[Any]:
    from math_verify import parse

    bare = _parse_expression(text.strip("*. \n")) if _is_bare(text) else []
    return bare if bare and not isinstance(bare[0], str) else parse(text, parsing_timeout=None)


def _small_and_different(gold: Any, answer: Any) -> bool:
    """The library rounds to six decimals, which makes all very small numbers equal."""
    try:
        expected, given = complex(gold), complex(answer)
    except (TypeError, ValueError, OverflowError):
        return False
    return abs(expected) < 1e-3 and abs(given - expected) > max(1e-3 * abs(expected), 1e-100)


def _vote(answer: list[Any]) -> str:
    """0.5, 1/2 and \\frac{2}{4} are one vote."""
    from sympy import Float, Rational

    value = answer[0]
    return str(Rational(str(value)) if isinstance(value, Float) else value)
