"""How long each step took, and how the loop's own time divides among the phases."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opscope.analyses.coverage import Coverage
from opscope.analyses.host_activity import HostActivity
from opscope.analyses.issuing import issue_times
from opscope.analyses.phases import Phase
from opscope.model.arrays import Integers, Rows, lookup
from opscope.model.kinds import Kind
from opscope.model.trace import Trace
from opscope.model.units import counted


def step_bounds(trace: Trace) -> tuple[Integers, Integers]:
    """When the host began and ended each step."""
    bounds = np.array([(step.start, step.end) for step in trace.steps], np.int64).reshape(-1, 2)
    return bounds[:, 0], bounds[:, 1]


def without_empty_steps(trace: Trace) -> Trace:
    """Leave out steps in which nothing ran, such as the one that a profiler opens as it stops."""
    host = trace.host
    working = (host.kind >= Kind.OPERATOR) & (host.kind != Kind.SYNC)
    began = np.sort(host.start[working], kind="stable")
    first, stop = np.searchsorted(began, step_bounds(trace))
    used = [step for step, ran in zip(trace.steps, stop > first, strict=True) if ran]
    if len(used) in (0, len(trace.steps)):
        return trace
    note = f"{counted(len(trace.steps) - len(used), 'step')} in which nothing ran: left out."
    return replace(trace, steps=used, notes=[*trace.notes, note])


def completed_bounds(trace: Trace) -> tuple[Integers, Integers]:
    """Each step's start and end, put off until the device had done all that came before them.

    A host that never waits can get through a step in a fraction of the time that it takes.
    """
    if not trace.steps:
        return step_bounds(trace)
    issued = issue_times(trace)
    order = np.argsort(issued, kind="stable")
    done = np.maximum.accumulate(trace.device.end[order])
    start, end = (
        np.maximum(time, lookup(done, np.searchsorted(issued[order], time) - 1))
        for time in step_bounds(trace)
    )
    return start, end


def loop_time(trace: Trace) -> Coverage:
    """The host time under study: the steps, or else each window from first event to last."""
    host = trace.host
    if trace.steps:
        time = Coverage.of(*step_bounds(trace))
    else:
        time = extent(trace, Coverage.of_rows(host, host.parent < 0))
    return time if host.selected.all() else time & Coverage.of_rows(host, host.selected)


def extent(trace: Trace, events: Coverage) -> Coverage:
    """From the first covered moment to the last, in each window."""
    later_windows = np.array([start for start, _ in trace.windows[1:]], np.int64)
    window = np.searchsorted(later_windows, events.start, "right")
    first = np.diff(window, prepend=-1) > 0
    return Coverage(events.start[first], events.end[np.roll(first, -1)])


def split_loop_time(activity: HostActivity, time: Coverage) -> dict[Phase, Coverage]:
    """Divide the time among the phases. Threads that run beside the loop get none of it.

    The Python between two operators of a forward or backward pass is part of that pass.
    """
    trace, phases = activity.trace, activity.phases
    host, modules = trace.host, trace.modules
    begins = np.flatnonzero(phases != lookup(phases, host.parent, Phase.OTHER))
    begins = activity.on(begins[host.kind[begins] != Kind.HOST_COLLECTIVE], activity.loop_tracks)
    operators = activity.on(activity.operators, activity.loop_tracks)
    landmarks = np.concatenate([begins, operators[phases[operators] == Phase.OTHER]])

    split, left = {}, time
    # A label such as "forward" may hold other phases, so the widest comes last.
    for phase in (Phase.DATA, Phase.BACKWARD, Phase.OPTIMIZER, Phase.FORWARD):
        covered = Coverage.of_rows(host, begins[phases[begins] == phase])
        if phase in (Phase.FORWARD, Phase.BACKWARD):
            covered = _bridged(trace, covered, landmarks[phases[landmarks] != phase])
        if phase == Phase.FORWARD:
            models = (modules.parent < 0) & np.isin(modules.track, activity.loop_tracks)
            covered |= Coverage.of_rows(modules, models)
        split[phase], left = left & covered, left - covered
    return {phase: split.get(phase, left) for phase in Phase}


def _bridged(trace: Trace, covered: Coverage, interruptions: Rows) -> Coverage:
    """Close the gaps in which no step, window or other phase begins."""
    windows = np.array(trace.windows, np.int64).reshape(-1)
    cuts = np.sort(np.concatenate([trace.host.start[interruptions], windows, *step_bounds(trace)]))
    gaps = covered.gaps()
    clear = np.searchsorted(cuts, gaps.start, "left") == np.searchsorted(cuts, gaps.end, "right")
    return covered | Coverage(gaps.start[clear], gaps.end[clear])
