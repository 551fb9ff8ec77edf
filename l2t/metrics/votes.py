"""The exact chance that each answer wins a majority vote among k draws with replacement."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np


def vote_weights(preds: Sequence[str], k: int) -> np.ndarray:
    """For each sample, the chance that it stands for the winning answer. A tie is broken uniformly."""
    counts = Counter(preds)
    chances = _chances(tuple(sorted(Counter(counts.values()).items())), k)
    weights = np.array([chances[counts[pred]] for pred in preds])
    return weights / weights.sum()


@lru_cache(maxsize=16384)
def _chances(shape: tuple[tuple[int, int], ...], k: int) -> dict[int, float]:
    """A sample's weight, up to a factor, by its answer's count. `shape` holds (count, answers with that count).

    The votes of k draws are independent Poisson variables, given that they sum to k. An answer wins with m votes when
    each rival has fewer or exactly m, and with j such ties its share is 1 / (j + 1), the integral of t^j over [0, 1].
    So the chance is the z^k coefficient of ∫ at_m(z) Π (below_m(z) + t · at_m(z)) dt, the product being over rivals.
    The coefficient is read off by a Fourier sum, and the integral, of a polynomial, by Gauss quadrature.
    """
    counts, answers = np.array(shape).T
    rates = k * counts / (counts @ answers)
    points = 40 + 10 * math.isqrt(k)  # the other coefficients that the sum picks up are below rounding error
    z = np.exp(2j * np.pi * np.arange(points) / points)
    below = np.exp(-rates)[:, None] * np.ones_like(z)  # [counts, points]
    chances = np.zeros(len(counts))
    for m in range(1, k + 1):
        at = np.exp(m * np.log(rates) - rates - math.lgamma(m + 1))[:, None] * z**m
        nodes, weights = _quadrature(min(answers.sum(), k // m) // 2 + 1)
        rivals = _all_but_one(below[..., None] + at[..., None] * nodes, answers) @ weights
        chances += ((at * rivals) @ z**-k).real
        below = below + at
    return dict(zip(counts.tolist(), chances.clip(min=0) / counts, strict=True))


def _all_but_one(factors: np.ndarray, powers: np.ndarray) -> np.ndarray:
    """Row i is Π factors^powers with one factor i left out. Dividing it out would fail where it underflows."""
    fewer = factors ** (powers - 1)[:, None, None]
    whole = fewer * factors
    fewer[1:] *= np.cumprod(whole[:-1], axis=0)
    fewer[:-1] *= np.cumprod(whole[:0:-1], axis=0)[::-1]
    return fewer


@lru_cache(maxsize=1024)
def _quadrature(size: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(size)
    return (nodes + 1) / 2, weights / 2
