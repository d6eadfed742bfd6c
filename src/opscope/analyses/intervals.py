"""Confidence intervals on a ratio of timings.

Timings are skewed and have outliers, so these rest on medians and order statistics, and assume
no distribution.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

CONFIDENCE = 0.95


class Interval(NamedTuple):
    """An estimate and its bounds, which are None where the samples are too few to give any."""

    estimate: float
    low: float | None
    high: float | None


def paired_ratio(
    numerators: Sequence[float], denominators: Sequence[float], confidence: float = CONFIDENCE
) -> Interval:
    """The median ratio of positive timings taken in pairs, in which a shared drift cancels."""
    logs = [math.log(above / below) for above, below in zip(numerators, denominators, strict=True)]
    return _exponential(median_interval(logs, confidence))


def unpaired_ratio(
    numerators: Sequence[float], denominators: Sequence[float], confidence: float = CONFIDENCE
) -> Interval:
    """The ratio of the medians of two independent sets of positive timings.

    The two medians' own intervals are combined side by side, which keeps their skew (Zou and
    Donner's "method of variance estimates recovery").
    """
    above, below = (
        median_interval([math.log(sample) for sample in samples], confidence)
        for samples in (numerators, denominators)
    )
    estimate = statistics.median(numerators) / statistics.median(denominators)
    if above.low is None or above.high is None or below.low is None or below.high is None:
        return Interval(estimate, None, None)
    down = math.hypot(above.estimate - above.low, below.high - below.estimate)
    up = math.hypot(above.high - above.estimate, below.estimate - below.low)
    return Interval(estimate, estimate / math.exp(down), estimate * math.exp(up))


def median_interval(samples: Sequence[float], confidence: float = CONFIDENCE) -> Interval:
    """The median and its interval. At 95% this takes six samples.

    The sign test gives intervals between order statistics, at only a few levels of confidence.
    Hettmansperger and Sheather's interpolation reaches the level that was asked for.
    """
    ordered = sorted(samples)
    count, median = len(ordered), statistics.median(ordered)
    # `coverage` is that of the interval between the rank-th samples from each end.
    rank, coverage = 0, 1.0
    while (narrower := coverage - 2 * _chance_of_heads(rank, count)) >= confidence:
        rank, coverage = rank + 1, narrower
    if rank == 0:
        return Interval(median, None, None)
    share = (coverage - confidence) / (coverage - narrower)
    inward = (count - rank) * share / (rank + (count - 2 * rank) * share)
    low = ordered[rank - 1] + inward * (ordered[rank] - ordered[rank - 1])
    high = ordered[-rank] + inward * (ordered[-rank - 1] - ordered[-rank])
    return Interval(median, min(low, median), max(high, median))


def _chance_of_heads(heads: int, tosses: int) -> float:
    ways = math.lgamma(tosses + 1) - math.lgamma(heads + 1) - math.lgamma(tosses - heads + 1)
    return math.exp(ways - tosses * math.log(2))


def _exponential(logs: Interval) -> Interval:
    low, high = (None if bound is None else math.exp(bound) for bound in (logs.low, logs.high))
    return Interval(math.exp(logs.estimate), low, high)
