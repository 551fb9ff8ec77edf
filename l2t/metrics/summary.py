"""Small summaries that step and validation metrics share."""

import math
from collections.abc import Sequence
from statistics import fmean

from l2t.types import Metrics


def spread(prefix: str, values: Sequence[float], weights: Sequence[float] | None = None) -> Metrics:
    """The mean, maximum and minimum under `prefix`, or nothing when there are no values."""
    if not values:
        return {}
    return {f"{prefix}/mean": fmean(values, weights), f"{prefix}/max": max(values), f"{prefix}/min": min(values)}


def share(key: str, values: Sequence[float]) -> Metrics:
    """The mean, which of flags is the share that are set, or nothing when there are no values."""
    return {key: fmean(values)} if values else {}


def finite(metrics: Metrics) -> Metrics:
    """Leaves out NaN and infinity: JSON cannot hold them, and they measure nothing."""
    return {key: value for key, value in metrics.items() if math.isfinite(value)}
