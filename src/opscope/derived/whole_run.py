"""Every step of a run: which are typical, what the slow ones did, and where the time went."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from opscope.derived.cache import per_trace
from opscope.model.arrays import Mask, weighted_quantiles
from opscope.model.history import (
    BUCKET_RATIO,
    COLD_STEPS,
    PHASES,
    Activity,
    StepHistory,
    slow_threshold,
)
from opscope.model.run import ProcessRecord, RunRecord
from opscope.model.trace import Trace

Times = NDArray[np.float64]
#: The time that a row lost to an activity.
_Part = tuple[float, int, Activity]

#: What the function names on a sampled stack tell for certain.
NAMED_CAUSES = ("compiling", "saving", "evaluating", "logging", "importing")
DATA, COLLECTION, MACHINE, UNKNOWN = map(
    Activity, ("data", "garbage_collection", "busy_machine", "unknown")
)
#: The share of the time that a loop waits for a core on a machine that is called busy.
BUSY_SHARE = 0.1
_FEWEST_STEPS = 3
_FEWEST_FOR_DRIFT = 20
#: A smaller part of a step's delay is the error of sampling.
_LEAST_PART = 0.15


@dataclass
class Slowdown:
    """The slow steps that did one thing."""

    activity: Activity
    #: Their rows, and the time beyond typical steps that each row lost to it.
    rows: list[int]
    delays: list[float]
    count: int
    #: How many steps apart they come, if that is regular.
    period: int | None

    @property
    def lost_ns(self) -> float:
        return sum(self.delays)


class WholeRun:
    """A row for each step in order, or for ``count`` like steps with their mean times.

    Args:
        cold_steps: How many of the first steps are start-up.
        device_step_ns: A step's true time, where the host's is only that of launching it.
    """

    def __init__(
        self,
        history: StepHistory,
        cold_steps: int = COLD_STEPS,
        device_step_ns: float | None = None,
    ) -> None:
        self.history = history
        order = np.argsort(history.number, kind="stable")
        self.number, self.count, phase, *times = (
            np.array(column, np.int64)[order] for column in history.columns
        )
        self.wall, self.cpu, self.data, self.gc, self.queued = (t / self.count for t in times)
        self.cold: Mask = self.number < cold_steps
        self.recorded: Mask = phase == PHASES.index("recorded")
        self.fair: Mask = (phase == PHASES.index("unprofiled")) & ~self.cold
        #: The rows that say what a typical step is.
        self.usual = self.fair if self.steps(self.fair) >= _FEWEST_STEPS else ~self.cold
        self._device_step_ns = device_step_ns

    def steps(self, rows: Mask) -> int:
        """How many steps the rows hold."""
        return int(self.count[rows].sum())

    def first_recorded(self, rows: list[int]) -> int | None:
        """The number of the earliest of these steps that the profiler recorded."""
        return min(self.number[rows][self.recorded[rows]].tolist(), default=None)

    def total(self, times: Times, rows: Mask) -> float:
        """A column's sum over the steps of the rows."""
        return float((times * self.count)[rows].sum())

    def median(self, times: Times, rows: Mask) -> float | None:
        """A column's median over the steps of the rows."""
        return weighted_quantiles(times[rows], self.count[rows], (0.5,))[0] if rows.any() else None

    def quantiles(self, *shares: float) -> list[float]:
        """Of the usual steps' times. Those that share a row are known to within 1%."""
        merged = self.history.merged
        alone = self.usual & (self.count == 1) if merged else self.usual
        times = np.append(self.wall[alone], BUCKET_RATIO ** np.array(list(merged), float))
        counts = np.append(self.count[alone], np.array(list(merged.values()), np.int64))
        return weighted_quantiles(times, counts, shares) if len(times) else []

    @cached_property
    def typical_ns(self) -> float | None:
        """The median step."""
        return self._device_step_ns or next(iter(self.quantiles(0.5)), None)

    @cached_property
    def loop_ns(self) -> float:
        """The time of all steps after start-up."""
        return self.total(self.wall, ~self.cold)

    @cached_property
    def delay(self) -> Times:
        """How much longer than a typical step each slow one took; 0 for the others."""
        if self.typical_ns is None:
            return np.zeros(len(self.wall))
        lower, median = self.quantiles(0.25, 0.5)
        base = np.full(len(self.wall), self.typical_ns)
        limit = base + (slow_threshold(lower, median) - median)
        if self.recorded.any():  # The profiler slows those, and the steps around them.
            wall, count = self.wall[self.recorded], self.count[self.recorded]
            lower, median = weighted_quantiles(wall, count, (0.25, 0.5))
            if len(wall) < _FEWEST_STEPS:
                lower = median = float(wall.min())
            base[self.recorded] = max(median, self.typical_ns)
            limit[~self.fair] = np.maximum(limit[~self.fair], slow_threshold(lower, median))
        delay = np.where((self.wall > limit) & ~self.cold, self.wall - base, 0)
        if self._device_step_ns:
            # A step in which the host lets the device catch up only repays the steps before it.
            ahead = np.where(self.cold | (delay > 0), 0, (base - self.wall).clip(0) * self.count)
            slow = np.flatnonzero(delay)
            delay[slow] -= np.diff(np.cumsum(ahead)[slow], prepend=0) / self.count[slow]
            delay[delay < limit - base] = 0
        return delay

    @property
    def slow(self) -> Mask:
        """The rows of the slow steps."""
        return self.delay > 0

    @cached_property
    def parts(self) -> dict[int, dict[Activity, float]]:
        """For each slow row, what its steps' delay was spent on, largest first."""
        sampled: dict[int, dict[Activity, float]] = defaultdict(dict)
        for number, index, time in self.history.sampled:
            sampled[number][self.history.activities[index]] = time
        clocks = {COLLECTION: self.gc, DATA: self.data, MACHINE: self.queued}
        usual = {name: self.median(clock, self.usual) or 0 for name, clock in clocks.items()}
        usual_cpu = self.median(self.cpu, self.usual) or 0
        crowding = self.total(self.queued, self.usual) / (self.total(self.cpu, self.usual) or 1)
        found = {}
        for row in np.flatnonzero(self.slow).tolist():
            samples = sampled.get(int(self.number[row]), {}) if self.count[row] == 1 else {}
            measured = {name: clock[row] - usual[name] for name, clock in clocks.items()}
            # More work waits for a core in proportion, and that is the work's cost.
            more_work = max(self.cpu[row] - usual_cpu, 0)
            if more_work > usual_cpu / 2:
                measured[MACHINE] -= more_work * crowding
                measured[MACHINE] *= more_work * (1 + 2 * crowding) < self.delay[row]
            found[row] = _divide(float(self.delay[row]), samples, measured)
        return found

    @cached_property
    def slowdowns(self) -> list[Slowdown]:
        """The slow steps by what they did and where, costliest first."""
        groups: dict[tuple[object, ...], list[_Part]] = defaultdict(list)
        for row, parts in self.parts.items():
            for activity, time in parts.items():
                key = activity.cause, activity.file, activity.line
                groups[key].append((time * int(self.count[row]), row, activity))
        found = []
        for group in (part for whole in groups.values() for part in _by_size(whole)):
            rows = [row for _, row, _ in group]
            period = _period(self.number[rows][self.count[rows] == 1].tolist())
            activity = max(group, key=lambda part: part[0])[2]
            count = int(self.count[rows].sum())
            found.append(Slowdown(activity, rows, [time for time, *_ in group], count, period))
        return sorted(found, key=lambda slowdown: -slowdown.lost_ns)

    @cached_property
    def training(self) -> Mask:
        """The steps after start-up, less those that also evaluate, which load data of their own."""
        rows = ~self.cold
        for slowdown in self.slowdowns:
            if slowdown.activity.cause == "evaluating":
                rows[slowdown.rows] = False
        return rows

    def share(self, times: Times, rows: Mask) -> float:
        """A column as a fraction of the rows' wall time."""
        return min(self.total(times, rows) / (self.total(self.wall, rows) or 1), 1)

    @cached_property
    def queued_share(self) -> float | None:
        """How much of a step's time its thread was ready to run, but had no core."""
        if not self.history.knows_queueing or self.history.are_requests or self.cold.all():
            return None
        # A save that sleeps would hide how the steps themselves fare.
        rows = ~self.cold
        for row, parts in self.parts.items():
            rows[row] = MACHINE in parts
        return self.share(self.queued, rows)

    @property
    def is_busy(self) -> bool:
        """Whether the steps often waited for a core."""
        return (self.queued_share or 0) >= BUSY_SHARE

    @cached_property
    def unqueued(self) -> Times:
        """Each step's time had it never waited for a core."""
        return (self.wall - self.queued).clip(0)

    @cached_property
    def drift(self) -> tuple[float, float] | None:
        """The median step of the first fifth of the run, and of the last."""
        reached = np.cumsum(self.count * self.fair)
        if not len(reached) or reached[-1] < _FEWEST_FOR_DRIFT:
            return None
        first, last = (
            self.median(self.wall, self.fair & rows)
            for rows in (reached <= reached[-1] / 5, reached > reached[-1] * 4 / 5)
        )
        return (first, last) if first and last else None

    def where_time_went(self) -> Iterator[tuple[str, float]]:
        """Parts that add up to the time from ``import torch`` to the end."""
        history = self.history
        lost: dict[str, float] = defaultdict(float)
        for slowdown in self.slowdowns:
            lost[slowdown.activity.cause] += slowdown.lost_ns
        for cause, clock in ((DATA.cause, self.data), (COLLECTION.cause, self.gc)):
            usual = np.minimum(clock, self.median(clock, self.usual) or 0)
            lost[cause] += self.total(np.where(self.slow, usual, clock), ~self.cold)
        if self.is_busy:
            left = max(self.loop_ns - sum(lost.values()), 0)
            lost[MACHINE.cause] += min(self.total(self.queued, ~self.cold & ~self.slow), left)
        yield "start_up", self.total(self.wall, self.cold)
        yield "steps", max(self.loop_ns - sum(lost.values()), 0)
        yield from lost.items()
        yield "after_steps", history.after_ns
        yield "opscope", history.own_ns


def _divide(
    delay: float, samples: dict[Activity, float], measured: dict[Activity, float]
) -> dict[Activity, float]:
    """Share a delay out. An evaluation's own loading and waiting are part of that evaluation."""
    named = {found: time for found, time in samples.items() if found.cause in NAMED_CAUSES}
    others = {found: time for found, time in samples.items() if found not in named}
    loader = next((found for found in others if found.cause == DATA.cause), DATA)
    others.pop(loader, None)
    clocks = {loader if name is DATA else name: time for name, time in measured.items()}
    parts, left = {}, delay
    for activity, time in [*named.items(), *clocks.items(), *others.items(), (UNKNOWN, delay)]:
        if activity is UNKNOWN and left < delay / 2:
            break
        if (part := min(time, left)) >= _LEAST_PART * delay or (activity in named and part > 0):
            parts[activity] = part
            left -= part
    scale = delay / sum(parts.values())
    return {found: parts[found] * scale for found in sorted(parts, key=lambda a: -parts[a])}


def _by_size(group: list[_Part]) -> list[list[_Part]]:
    """A line that stalls once is also where noise lands in other steps, which would dilute it."""
    if group[0][2].cause != "other":
        return [group]
    least = max(time for time, *_ in group) / 10
    sizes = [part for part in group if part[0] >= least], [p for p in group if p[0] < least]
    return [parts for parts in sizes if parts]


def _period(numbers: list[int]) -> int | None:
    gaps = np.diff(numbers).tolist()
    gap, times = Counter(gaps).most_common(1)[0] if gaps else (0, 0)
    return gap if gap > 1 and times >= max(2, 0.6 * len(gaps)) else None


def whole_run(run: RunRecord | None, process: ProcessRecord | None) -> WholeRun | None:
    """The process's steps, if it kept them all."""
    if process is None or process.history is None or not process.history.number:
        return None
    timed = [step.wall_ns for step in process.steps if step.phase == "unprofiled"]
    is_ahead = process.history.runs_ahead and timed
    return WholeRun(process.history, device_step_ns=float(np.median(timed)) if is_ahead else None)


@per_trace
def run_of(trace: Trace) -> WholeRun | None:
    """The run that a trace is part of, unless only some of the trace is being asked about."""
    return None if is_narrowed(trace) else whole_run(trace.run, trace.process)


def is_narrowed(trace: Trace) -> bool:
    """Whether any event is left out."""
    return not (trace.host.selected.all() and trace.device.selected.all())
