"""The innermost host row at some moments, when they are far fewer than the rows."""

import numpy as np

from opscope.model.arrays import Integers, Rows
from opscope.model.spans import NestedSpans

_MOST_CLIMBS = 32


def enclosing(spans: NestedSpans, track: Rows, time: Integers) -> Rows:
    """``spans.innermost``, without its sort of every row: climb from the last row to start."""
    row = spans.latest(track, time)
    pending = np.flatnonzero(row >= 0)
    for _ in range(_MOST_CLIMBS):
        at = row[pending]
        pending = pending[spans.start[at] + spans.nested_duration[at] <= time[pending]]
        row[pending] = spans.parent[row[pending]]
        pending = pending[row[pending] >= 0]
        if not len(pending):
            return row
    row[pending] = spans.innermost(track[pending], time[pending])
    return row
