"""Whether one side is slower than the other."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opscope.analyses.estimates import FEWEST_VALUES, Estimate, Series, typical
from opscope.analyses.intervals import CONFIDENCE

SLOWER, FASTER, UNCHANGED, INCONCLUSIVE = "slower", "faster", "unchanged", "inconclusive"
#: A smaller change is not called one, however certain it is.
NEGLIGIBLE = 0.01
#: ``unchanged`` claims that the whole interval lies this close to no change.
EQUIVALENT = 0.05


@dataclass(frozen=True)
class Judgement:
    """A verdict, with the typical times and the ratio (new over base) behind it."""

    verdict: str
    base: float
    new: float
    low: float | None
    high: float | None
    #: Whether the times are typical steps, and not plain means.
    trimmed: bool

    @property
    def ratio(self) -> float:
        """Above 1, the new side is slower."""
        return self.new / self.base


def judge(
    base: Sequence[Series],
    new: Sequence[Series],
    confidence: float = CONFIDENCE,
    *,
    trimmed: bool = True,
) -> Judgement:
    """Compare two sides, each of one or more runs, each run a series of positive times.

    Without ``trimmed``, this compares plain means, in which every slow step counts in full.
    """
    runs = [[level(run, trimmed) for run in side] for side in (base, new)]
    before, after = (_of_side(side) for side in runs)
    if (len(base) == 1) != (len(new) == 1):
        change = _one_against_several(before, after, len(base), len(new))
    else:
        change = after - before
    times = math.exp(before.value), math.exp(after.value)
    margin = change.margin(confidence)
    if margin is None:
        return Judgement(INCONCLUSIVE, *times, None, None, trimmed)
    # The cap keeps the bounds of wild samples finite.
    low, high = (math.exp(change.value + sign * min(margin, 20)) for sign in (-1, 1))
    return Judgement(_verdict(math.exp(change.value), low, high), *times, low, high, trimmed)


def _verdict(ratio: float, low: float, high: float) -> str:
    if low > 1 and ratio > 1 + NEGLIGIBLE:
        return SLOWER
    if high < 1 and ratio < 1 - NEGLIGIBLE:
        return FASTER
    return UNCHANGED if low >= 1 - EQUIVALENT and high <= 1 + EQUIVALENT else INCONCLUSIVE


def level(times: Series, trimmed: bool = True) -> Estimate:
    """A run's step time on a logarithmic scale, where a difference is a ratio."""
    if trimmed:
        return typical(np.log(np.asarray(times, np.float64)))
    mean = typical(times, trimmed=False)
    return Estimate(math.log(mean.value), mean.variance / mean.value**2, mean.freedom)


def _of_side(runs: list[Estimate]) -> Estimate:
    if len(runs) == 1:
        return runs[0]
    values = [run.value for run in runs]
    # A few runs can agree by luck, but not more closely than their own steps allow.
    spread = max(statistics.variance(values), statistics.median(run.variance for run in runs))
    return Estimate(statistics.fmean(values), spread / len(runs), len(runs) - 1)


def _one_against_several(before: Estimate, after: Estimate, base: int, new: int) -> Estimate:
    """The lone run is taken to vary from run to run as much as the others do."""
    lone, several = (before, after) if base == 1 else (after, before)
    variance = several.variance + max(several.variance * max(base, new), lone.variance)
    return replace(several, value=after.value - before.value, variance=variance)


def reason(judgement: Judgement, sample: str) -> str:
    """The verdict in a sentence. ``sample`` names, in the plural, what was counted."""
    if judgement.low is None or judgement.high is None:
        return f"Too few {sample} to tell a change from noise: each side needs {FEWEST_VALUES}."
    change, low, high = (
        f"{(ratio - 1) * 100:+.1f}%" for ratio in (judgement.ratio, judgement.low, judgement.high)
    )
    ending = {
        UNCHANGED: f", so any change is under {EQUIVALENT:.0%}",
        INCONCLUSIVE: f"; more {sample} would narrow that",
    }.get(judgement.verdict, "")
    return f"Time changed by {change} ({CONFIDENCE:.0%} interval {low} to {high}){ending}."
