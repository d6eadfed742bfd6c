"""The typical value of a series of steps, and how far it can be trusted.

Steps have outliers, resemble their neighbours and drift, so the textbook standard error is far
too small for them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: Fewer values say nothing about their own spread.
FEWEST_VALUES = 3

_TRIMMED_SHARE = 0.2
# However long a series is, it is cut into this few blocks, so that slow drift shows as spread.
_BLOCKS = 5
# Correlation between neighbours cannot be told from chance in a shorter series, so a moderate one
# (a third) is assumed.
_FEWEST_FOR_CORRELATION = 8
_ASSUMED_INFLATION = 2

Series = Sequence[float] | NDArray[Any]


@dataclass(frozen=True)
class Estimate:
    """A value with its squared standard error and degrees of freedom; none means no interval."""

    value: float
    variance: float = 0.0
    freedom: float = 0.0

    def margin(self, confidence: float) -> float | None:
        """Half the width of the two-sided interval."""
        if not self.freedom:
            return None
        return student_quantile(confidence, self.freedom) * math.sqrt(self.variance)

    def __sub__(self, other: Estimate) -> Estimate:
        """The difference from an independent estimate, with Welch's degrees of freedom."""
        value, variance = self.value - other.value, self.variance + other.variance
        if not self.freedom or not other.freedom:
            return Estimate(value)
        if not variance:
            return Estimate(value, 0.0, self.freedom + other.freedom)
        shares = ((part.variance / variance) ** 2 / part.freedom for part in (self, other))
        return Estimate(value, variance, 1 / sum(shares))


def typical(series: Series, *, trimmed: bool = True) -> Estimate:
    """The mean of consecutive values without the highest and the lowest fifth.

    Its variance is Yuen's, raised to whichever is larger: what the correlation of neighbours
    implies, or what the means of a few long blocks show.
    """
    values = np.asarray(series, np.float64)
    count = len(values)
    cut = int(count * _TRIMMED_SHARE) if trimmed else 0
    middle = np.sort(values)[cut : count - cut]
    value = float(middle.mean())
    if count < FEWEST_VALUES:
        return Estimate(value)
    residuals = values.clip(middle[0], middle[-1])
    residuals -= residuals.mean()
    kept, squares = len(middle), float(residuals @ residuals)
    variance = squares / (kept * (kept - 1))
    if count < _FEWEST_FOR_CORRELATION or not squares:
        return Estimate(value, variance * _ASSUMED_INFLATION, kept - 1)

    # A short series hides part of its correlation in its own mean.
    seen = float(residuals[1:] @ residuals[:-1]) / squares
    correlation = min(max((count * seen + 1) / (count - 4), 0.0), 0.999)
    inflation = min((1 + correlation) / (1 - correlation), count)
    blocks = np.array([block.mean() for block in np.array_split(residuals, _BLOCKS)])
    between_blocks = float(blocks.var(ddof=1)) / _BLOCKS * (count / kept) ** 2
    return Estimate(value, max(variance * inflation, between_blocks), _BLOCKS - 1)


def student_quantile(confidence: float, freedom: float) -> float:
    """The t within which Student's distribution holds this share, for one degree or more."""
    # With t = sqrt(freedom) * tan(angle), the density is a power of the angle's cosine.
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 4001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)
    held = np.append(0, np.cumsum(density))
    return math.sqrt(freedom) * math.tan(float(np.interp(confidence * held[-1], held, angles)))
