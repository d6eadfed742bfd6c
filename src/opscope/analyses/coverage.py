"""Sets of moments, held as time ranges, and what a device did with its time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opscope.model.arrays import Integers, Mask, Rows
from opscope.model.kinds import Kind, is_copy
from opscope.model.spans import Spans
from opscope.model.trace import Trace

_NEVER = np.iinfo(np.int64).max // 2


@dataclass(frozen=True, eq=False)
class Coverage:
    """Ranges in order of time that neither overlap nor touch. ``|``, ``&`` and ``-`` apply."""

    start: Integers
    end: Integers

    @classmethod
    def of(cls, start: Integers, end: Integers) -> Coverage:
        """The union of any ranges, in any order."""
        if not (lasting := end > start).all():
            start, end = start[lasting], end[lasting]
        if (start[1:] > end[:-1]).all():
            return cls(start, end)
        # Sorting the two columns apart leaves the number of ranges open at each moment as it is.
        start, end = np.sort(start, kind="stable"), np.sort(end, kind="stable")
        apart = np.ones(len(start) + 1, bool)
        apart[1:-1] = start[1:] > end[:-1]
        return cls(start[apart[:-1]], end[apart[1:]])

    @classmethod
    def of_rows(cls, spans: Spans, rows: Mask | Rows) -> Coverage:
        """The union of some rows of a table."""
        start = spans.start[rows]
        return cls.of(start, start + spans.duration[rows])

    @classmethod
    def of_pairs(cls, pairs: list[tuple[int, int]]) -> Coverage:
        """The union of (start, end) pairs, such as ``Trace.windows``."""
        columns = np.array(pairs, np.int64).reshape(-1, 2)
        return cls.of(columns[:, 0], columns[:, 1])

    def __len__(self) -> int:
        return len(self.start)

    @property
    def length(self) -> int:
        """The time covered."""
        return int(self._elapsed[-1])

    def within(self, start: Integers, end: Integers) -> Integers:
        """The time covered inside each of the given ranges, which may overlap each other."""
        return self._before(end) - self._before(start)

    def holds(self, time: Integers) -> Mask:
        """Whether each moment is covered. A range holds its start, but not its end."""
        return np.searchsorted(self.start, time, "right") > np.searchsorted(self.end, time, "right")

    def gaps(self) -> Coverage:
        """What lies between the first range and the last and is not covered."""
        return Coverage(self.end[:-1], self.start[1:])

    def pieces(self, start: Integers, end: Integers) -> tuple[Rows, Integers, Integers]:
        """The covered parts of the given ranges: each part's range by index, start and end."""
        first = np.searchsorted(self.end, start, "right")
        counts = np.searchsorted(self.start, end, "left") - first
        given = np.flatnonzero((counts > 0) & (end > start))
        own, counts = first.take(given), counts.take(given)
        if counts.sum() > len(given):
            given = np.repeat(given, counts)
            own = np.repeat(own - (np.cumsum(counts) - counts), counts) + np.arange(len(given))
        starts, ends = self.start.take(own), self.end.take(own)
        np.maximum(starts, start.take(given), out=starts)
        np.minimum(ends, end.take(given), out=ends)
        return given, starts, ends

    def without_pieces(self, start: Integers, end: Integers) -> Coverage:
        """Take out covered ranges that do not overlap. It is quicker than ``-``."""
        begins = np.sort(np.append(self.start, end), kind="stable")
        ends = np.sort(np.append(self.end, start), kind="stable")
        left = np.flatnonzero(ends > begins)
        return Coverage(begins.take(left), ends.take(left))

    def __or__(self, other: Coverage) -> Coverage:
        if not len(self) or not len(other):
            return max(self, other, key=len)
        return Coverage.of(np.append(self.start, other.start), np.append(self.end, other.end))

    def __and__(self, other: Coverage) -> Coverage:
        fewer, more = sorted((self, other), key=len)
        return Coverage(*more.pieces(fewer.start, fewer.end)[1:])

    def __sub__(self, other: Coverage) -> Coverage:
        return self & other._outside() if len(self) and len(other) else self

    def _outside(self) -> Coverage:
        return Coverage(np.append(-_NEVER, self.end), np.append(self.start, _NEVER))

    @cached_property
    def _elapsed(self) -> Integers:
        return np.append(0, np.cumsum(self.end - self.start))

    def _before(self, time: Integers) -> Integers:
        started = np.searchsorted(self.start, time, "right")
        still_to_come = np.maximum(np.append(-_NEVER, self.end)[started] - time, 0)
        elapsed: Integers = self._elapsed[started] - still_to_come
        return elapsed


@dataclass(frozen=True)
class BusySplit:
    """A device's busy time in four parts that do not overlap and add up to it."""

    #: Only ordinary kernels ran, with or without copies beside them.
    compute: Coverage
    #: Only copies and memsets ran.
    copies: Coverage
    #: A collective ran and no ordinary kernel did.
    exposed_communication: Coverage
    #: A collective and an ordinary kernel ran together.
    overlapped_communication: Coverage
    busy: Coverage


def split_busy(trace: Trace, rows: Mask | Rows) -> BusySplit:
    """Split the time during which any of these rows of ``trace.device`` ran."""
    kind, start = trace.device.kind[rows], trace.device.start[rows]
    end = start + trace.device.duration[rows]
    kernels, collectives, copies = (
        Coverage.of(start[chosen], end[chosen])
        for chosen in (kind == Kind.KERNEL, kind == Kind.COLLECTIVE, is_copy(kind))
    )
    working = kernels | collectives
    return BusySplit(
        compute=kernels - collectives,
        copies=copies - working,
        exposed_communication=collectives - kernels,
        overlapped_communication=collectives & kernels,
        busy=working | copies,
    )


def rows_by_device(trace: Trace) -> dict[str, Rows]:
    """The selected rows of ``trace.device`` on each device that has some, in order of name."""
    names = {track.device for track in trace.tracks if track.device is not None}
    found = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        its_tracks = np.array([track.device == name for track in trace.tracks], bool)
        rows = np.flatnonzero(its_tracks[trace.device.track] & trace.device.selected)
        if len(rows):
            found[name] = rows
    return found
