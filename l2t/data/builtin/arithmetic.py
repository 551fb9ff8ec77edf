"""One-step word problems. Each pair of numbers occurs once with each operation."""

import random
from collections.abc import Iterator
from itertools import product

from l2t.types import Row

THINGS = ["apples", "books", "coins", "pens", "stamps", "eggs", "cards", "shells"]
REQUEST = " Give the final answer as a number."


def rows(draw: random.Random) -> Iterator[Row]:
    for a, b in product(range(2, 21), range(2, 10)):
        problems = {
            "A box holds {a} {things}, and {b} more are put in. How many {things} are in the box now?": a + b,
            "A box holds {sum} {things}, and {b} are taken out. How many {things} are left?": a,
            "There are {b} boxes with {a} {things} in each. How many {things} are there in all?": a * b,
        }
        for text, answer in problems.items():
            prompt = text.format(a=a, b=b, sum=a + b, things=draw.choice(THINGS)) + REQUEST
            yield {"prompt": prompt, "answer": str(answer)}
