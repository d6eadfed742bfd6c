"""A host thread's time between its events, where alone it can have waited."""

from typing import NamedTuple

import numpy as np

from opscope.derived.cache import per_trace
from opscope.model.arrays import Integers, Mask, Rows, lookup
from opscope.model.kinds import is_runtime
from opscope.model.torch_names import ATEN
from opscope.model.trace import Trace

#: A thread that is quiet for less than this is running the Python between two operators.
QUIET_NS = 200_000


class Stretches(NamedTuple):
    """A thread's time, cut at the start and end of every event. The last stretch has no end."""

    start: Integers
    #: The innermost row during each, or -1.
    row: Rows


@per_trace
def all_stretches(trace: Trace) -> Stretches:
    """Those of every thread, one thread after another."""
    host = trace.host
    rows = np.arange(len(host), dtype=np.int32)
    # Each row before this one has been entered, and all but its ancestors have been left.
    entered, left = 2 * rows - host.depth, 2 * host.subtree_stop - host.depth - 1
    start, row = np.empty(2 * len(host), np.int64), np.empty(2 * len(host), np.int32)
    start[entered], row[entered] = host.start, rows
    start[left], row[left] = host.start + host.nested_duration, host.parent
    return Stretches(start, row)


def stretches(trace: Trace, track: int) -> Stretches:
    """The stretches of one thread."""
    rows = trace.host.rows_on(track)
    return Stretches(*(column[2 * rows.start : 2 * rows.stop] for column in all_stretches(trace)))


class Quiet(NamedTuple):
    """For each of some moments, the stretch of a thread that ends at or after it."""

    start: Integers
    end: Integers
    row: Rows
    #: Whether the thread could have been waiting, as it cannot inside torch's own operators.
    may_wait: Mask
    #: Its place among the thread's stretches.
    number: Rows

    @classmethod
    def around(cls, trace: Trace, track: int, time: Integers) -> "Quiet":
        own, host = stretches(trace, track), trace.host
        following = np.searchsorted(own.start, time)
        row = lookup(own.row, following - 1)
        computes = trace.names_starting(ATEN)[host.name[row]] | is_runtime(host.kind[row])
        end = np.where(following < len(own.start), own.start.take(following, mode="clip"), time)
        return cls(lookup(own.start, following - 1, 0), end, row, (row < 0) | ~computes, following)
