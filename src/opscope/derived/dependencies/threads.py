"""The edges between host threads, and to the batches that they wait for."""

import numpy as np

from opscope.derived.dependencies.sketch import Certainty, Role, Sketch
from opscope.derived.dependencies.stretches import QUIET_NS, Quiet, stretches
from opscope.derived.host_activity import STALL_NS, host_activity
from opscope.derived.phases import loop_tracks
from opscope.model.arrays import Integers, Rows, any_between, group_by, lookup, mask_of
from opscope.model.intervals import IntervalSet
from opscope.model.kinds import Kind
from opscope.model.trace import Trace

# Taking a batch that is ready costs less than this.
_READY_BATCH_NS = 1_000_000
_STARVED = 0.15


def add_batches(sketch: Sketch) -> None:
    """A loop that waits for a DataLoader's workers goes at their pace, however fast it computes.

    The workers are not recorded, so the path shows only the wait.
    """
    trace, host = sketch.trace, sketch.trace.host
    rows = host.on_tracks(host_activity(trace).loading, loop_tracks(trace)[:1])
    rows = rows[trace.names_where(lambda name: "_MultiProcessing" in name)[host.name[rows]]]
    rows = rows[host.duration[rows] >= _READY_BATCH_NS]
    # One wait is the start of an epoch.
    for own in group_by(rows, trace.window_at(host.start[rows])):
        if len(own) < 2:
            continue
        start, end = host.bounds(own)
        opened = max(trace.windows[int(trace.window_at(start[:1])[0])][0], 0)
        lane = int(sketch.new_lanes(1)[0])
        begun = sketch.nodes(host.track[own[:1]], np.array([opened]), Role.HAND_OVER)
        sketch.edges(begun, sketch.nodes(lane, np.array([opened]), Role.HOST), Certainty.RECORDED)
        resumed = sketch.wait(host.track[own], start, end, Role.RESUME, own)
        # Large batches and a busy machine also cause short waits, with the workers well ahead.
        starved = (end - start).sum() >= _STARVED * (end[-1] - start[0])
        certainty = Certainty.LIKELY if starved else Certainty.POSSIBLE
        sketch.edges(sketch.nodes(lane, end, Role.BATCH, own), resumed, certainty)
        if starved:
            sketch.relieved.append(resumed)


def add_helpers(sketch: Sketch) -> None:
    """Tie other threads to the loop's: autograd's, a pool's, and any that launches device work."""
    trace, host = sketch.trace, sketch.trace.host
    if not (loop := loop_tracks(trace)):
        return
    main, calls = loop[0], _tasks(trace)
    apart = host.track[(host.kind == Kind.STEP) | (host.kind == Kind.HOST_COLLECTIVE)]
    calls = calls[~np.isin(host.track[calls], np.append(apart, main))]
    if not len(calls):
        return
    track, start = host.track[calls], host.start[calls]
    end = start + host.nested_duration[calls]
    opens = np.append(True, track[1:] != track[:-1])
    is_autograd = np.isin(track, loop)

    # The loop waited for a call that is the last of its thread in one quiet stretch.
    quiet = Quiet.around(trace, main, end)
    closes = np.roll(opens, -1) | (np.roll(start, -1) >= quiet.end)
    awaited = (quiet.end - quiet.start >= QUIET_NS) & (quiet.start < end) & quiet.may_wait
    stretch = quiet.number
    last = np.zeros(stretch.max() + 1, np.int64)
    np.maximum.at(last, stretch[closes], end[closes])
    awaited &= quiet.end - last[stretch] <= np.maximum(STALL_NS, (quiet.end - quiet.start) // 10)
    # A thread that runs beside the loop sometimes pauses with it by chance.
    awaited &= ~mask_of(stretch[is_autograd], len(last))[stretch]
    awaited &= 2 * np.bincount(track, closes & awaited)[track] >= len(trace.steps)
    joins = closes & np.where(is_autograd, quiet.may_wait & (quiet.start < end), awaited)
    # A thread that is never waited for still gets its work from the loop.
    follows = np.isin(track, sketch.used_lanes()) & ~np.isin(track, track[joins])
    forks = opens | np.roll(joins, 1) | (follows & (start - np.roll(end, 1) >= STALL_NS))
    forks &= follows | np.isin(track, track[joins])
    certainty = np.where(is_autograd, Certainty.RECORDED, Certainty.INFERRED)

    began = start[np.maximum.accumulate(np.where(forks, np.arange(len(calls)), 0))]
    first = np.full(len(last), np.iinfo(np.int64).max)
    np.minimum.at(first, stretch[joins], np.maximum(began, quiet.start)[joins])
    last[:] = 0
    np.maximum.at(last, stretch[joins], end[joins])
    waits, example, number = np.unique(stretch[joins], return_index=True, return_inverse=True)
    resumed = sketch.wait(
        np.full(len(waits), main),
        first[waits],
        last[waits],
        Role.TAKE_OVER,
        quiet.row[joins][example],
    )
    done = sketch.nodes(track[joins], end[joins], Role.HAND_OVER)
    sketch.edges(done, resumed[number], certainty[joins])
    _add_handbacks(sketch, main, calls[is_autograd], began[is_autograd])
    _add_forks(sketch, main, calls[joins | follows | forks], calls[forks], certainty[forks])


def _tasks(trace: Trace) -> Rows:
    """Each thread's outermost operators and labels. A label that outlasts a step is no task."""
    host, calls = trace.host, host_activity(trace).operators
    longest = max((step.end - step.start for step in trace.steps), default=None)
    labels = np.flatnonzero(host.kind == Kind.LABEL.value)
    labels = labels[~np.isin(host.track[labels], loop_tracks(trace))]
    if longest is not None:
        labels = labels[host.duration[labels] <= longest]
    if not len(labels):
        return calls
    return np.flatnonzero(host.outermost(mask_of(np.append(calls, labels), len(host))))


def _add_handbacks(sketch: Sketch, main: int, calls: Rows, began: Integers) -> None:
    """A node on autograd's thread can ready one for the CPU, which the waiting thread then runs."""
    host = sketch.trace.host
    start, end = host.bounds(calls)
    edges = stretches(sketch.trace, main).start
    crossing = any_between(edges, start + 1, end)
    calls, began, start, end = calls[crossing], began[crossing], start[crossing], end[crossing]
    quiet = Quiet.around(sketch.trace, main, start + 1)
    since = np.maximum(began, quiet.start)
    woken = quiet.may_wait & (quiet.end < end) & (quiet.end - since >= QUIET_NS)
    time = quiet.end[woken]
    resumed = sketch.wait(
        np.full(len(time), main), since[woken], time, Role.TAKE_OVER, quiet.row[woken]
    )
    sketch.edges(
        sketch.nodes(host.track[calls[woken]], time, Role.HAND_OVER), resumed, Certainty.INFERRED
    )


def _add_forks(sketch: Sketch, main: int, known: Rows, calls: Rows, certainty: Rows) -> None:
    """Start each of these calls from the loop or, while that waits, from where it began to."""
    host = sketch.trace.host
    start = host.start[calls]
    none = np.zeros(0, np.int64)
    waiting = IntervalSet.of(
        *map(np.concatenate, zip((none, none), *sketch.waits[main], strict=True))
    )
    since = lookup(waiting.start, np.searchsorted(waiting.start, start, "right") - 1)
    blocked = waiting.holds(start) & (since < start)
    lane, time = np.full(len(calls), main), np.where(blocked, since, start)
    # Autograd has a thread for each device, and they take turns while the loop waits.
    known = known[np.argsort(host.bounds(known)[1], kind="stable")]
    ends = host.bounds(known)[1]
    previous = np.searchsorted(ends, start, "right") - 1
    turn = blocked & (lookup(ends, previous) > since)
    turn &= lookup(host.track[known], previous) != host.track[calls]
    lane[turn], time[turn] = host.track[known[previous[turn]]], ends[previous[turn]]
    begun = sketch.nodes(host.track[calls], start, Role.TAKE_OVER, calls)
    sketch.forked = host.track[calls]
    sketch.edges(sketch.nodes(lane, time, Role.HAND_OVER), begun, certainty)
    sketch.relieved.append(begun[blocked & ~turn & (start - time >= STALL_NS)])
