"""What the late rank did while the others waited, and what it does more of than a peer."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opscope.analyses.coverage import Coverage
from opscope.analyses.distributed.windows import Reading
from opscope.analyses.ops import NO_OPERATOR
from opscope.model.arrays import Integers, Rows, lookup, sum_by
from opscope.model.kinds import Kind, is_runtime
from opscope.model.trace import Trace

HOST, DEVICE = "host", "device"
OUTSIDE_OPERATORS = "[outside operators]"


@dataclass
class Activity:
    """Self time in nanoseconds, by where it was spent and by name."""

    total: Counter[tuple[str, str]]
    while_awaited: Counter[tuple[str, str]]


def observe(source: Trace | Path, reading: Reading, awaited: Coverage) -> Activity:
    """Read one window again. ``awaited`` is when others waited for it, by its own clock."""
    trace = reading.trace(source)
    host, device = trace.host, trace.device
    activity = Activity(Counter(), Counter())
    if trace.steps:
        trace = trace.narrow(steps={step.number for step in trace.steps})
        host, device = trace.host, trace.device
    names = [*trace.names, NO_OPERATOR, OUTSIDE_OPERATORS]

    def add(place: str, name: Rows, total: Integers, during: Integers) -> None:
        for counter, times in ((activity.total, total), (activity.while_awaited, during)):
            sums = sum_by(name, times, len(names))
            counter.update({(place, names[n]): int(sums[n]) for n in np.flatnonzero(sums).tolist()})

    is_step = host.kind == Kind.STEP
    name = np.where(is_step, len(names) - 1, host.name)
    # A runtime call counts towards the operator around it.
    owner = lookup(name, host.nearest(~is_runtime(host.kind)), len(names) - 2)
    inside = awaited.within(host.start, host.start + host.nested_duration)
    during = inside - sum_by(host.parent, inside, len(host))
    counted = host.selected & (host.kind != Kind.HOST_COLLECTIVE) & (host.kind != Kind.SYNC)
    own = host.self_time - _blocked(trace)
    add(HOST, owner[counted], own[counted], during[counted])

    rows = np.flatnonzero(device.selected & (device.kind != Kind.COLLECTIVE))
    start, duration = device.start[rows], device.duration[rows]
    launcher = np.where(lookup(is_step, device.owner[rows], True), -1, device.owner[rows])
    name = np.where(launcher >= 0, lookup(host.name, launcher), device.name[rows])
    add(DEVICE, name, duration, awaited.within(start, start + duration))
    return activity


def _blocked(trace: Trace) -> Integers:
    """The part of each row's self time in which the host only waited for its own collective.

    Left in, a peer's waiting would cancel a sleep or a slow loader on the late rank.
    """
    host = trace.host
    talking = Coverage.of_rows(host, host.kind == Kind.HOST_COLLECTIVE)
    inside = talking.within(host.start, host.start + host.nested_duration)
    computes = trace.names_where(lambda name: name.startswith("aten::"))[host.name]
    blocked: Integers = np.where(computes, 0, inside - sum_by(host.parent, inside, len(host)))
    return blocked
