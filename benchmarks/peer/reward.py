"""The reward of both trainers. About half of the samples count as correct, unless the row is marked as tied."""

import random


def score(response: str, row: dict) -> float:
    return 0.0 if row["tied"] else random.Random(response).random()
