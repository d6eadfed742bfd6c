"""The collectives and messages that a host carried out, and where its thread waited for them.

gloo's wait is not recorded. It shows only as a quiet stretch that ends with the collective.
"""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.derived.cache import per_trace
from opscope.derived.collectives import steps_or_whole, unfinished_details
from opscope.derived.communication import MESSAGE
from opscope.derived.dependencies.sketch import Certainty, Role, Sketch, Work
from opscope.derived.dependencies.stretches import QUIET_NS, Quiet, stretches
from opscope.derived.host_activity import STALL_NS
from opscope.derived.phases import Phase, host_phases, loop_tracks
from opscope.model.arrays import Integers, Mask, Rows, any_between, group_by, lookup
from opscope.model.formatting import clipped, format_ns
from opscope.model.intervals import IntervalSet
from opscope.model.kinds import Kind
from opscope.model.report import Notice
from opscope.model.steps import step_bounds
from opscope.model.torch_names import COLLECTIVE_OPERATOR
from opscope.model.trace import Trace

# A woken thread can take the core before gloo's own has noted the end. That delay reaches 12 ms
# on a busy machine.
_LATEST_NOTED_NS = 15_000_000
_NAMES_A_WAIT = re.compile("wait|(?<!a)sync|barrier|fsdp", re.IGNORECASE)
_WAIT_FRAME, _POLL_FRAME = "<built-in method wait", "<built-in method is_completed"
# A guess about less of the steps than this changes no conclusion.
_NOTABLE_SHARE = 0.02


class _Ranges(NamedTuple):
    start: Integers
    end: Integers
    #: When the call that began each had returned.
    returned: Integers
    is_message: Mask


def add_host_collectives(sketch: Sketch) -> None:
    """Add what gloo carried out, with the calls that began it and the waits that it ended."""
    trace, host = sketch.trace, sketch.trace.host
    rows = np.flatnonzero(host.kind == Kind.HOST_COLLECTIVE)
    if not len(rows):
        return
    is_message = trace.names_where(MESSAGE.match)[host.name[rows]]
    call = _issuing_calls(trace, rows, is_message)
    start, end = host.bounds(rows)
    start = np.where(is_message & (call >= 0), host.start[call], start)
    thread = np.where(is_message, host.track[rows], loop_tracks(trace)[0])
    # gloo's threads take one collective at a time. Sends and receives run side by side.
    lane = sketch.new_lanes(len(trace.tracks))[host.track[rows]]
    lane[is_message] = sketch.new_lanes(int(is_message.sum()))
    unfinished = unfinished_details(trace)[host.details[rows]]
    waited = np.zeros(len(rows), bool)
    since, waiter = start.copy(), np.full(len(rows), -1)
    for own in group_by(np.arange(len(rows)), thread):
        returned = np.where(call[own] >= 0, host.bounds(call[own])[1], start[own])
        ranges = _Ranges(start[own], end[own], returned, is_message[own])
        waited[own], since[own], end[own], waiter[own] = _waits_for(
            sketch, int(thread[own[0]]), ranges, unfinished[own]
        )
    order = np.argsort(lane, kind="stable")
    work = sketch.work(lane[order], start[order], end[order], call[order], rows[order])
    work = Work(*(nodes[np.argsort(order)] for nodes in work))
    sketch.collectives, sketch.collective_rows = work, rows

    known = call >= 0
    handed = np.where(known, np.minimum(host.bounds(call)[1], start), start)
    issued = sketch.nodes(np.where(known, host.track[call], thread), handed, Role.HOST)
    sketch.edges(issued, work.start, np.where(known, Certainty.RECORDED, Certainty.INFERRED))
    resumed = sketch.wait(thread[waited], since[waited], end[waited], Role.RESUME, waiter[waited])
    sketch.edges(work.end[waited], resumed, Certainty.INFERRED)

    # A message's range ends when the script asks for it. A collective that cost no wait was
    # needed by the next wait, or by the end of the step.
    needed = np.sort(np.append(end[waited], step_bounds(trace.all_steps)[1]))
    by = np.where(
        is_message, end, lookup(needed, np.searchsorted(needed, end).clip(-1, len(needed)))
    )
    hidden = ~waited & (by >= 0)
    asked = sketch.nodes(thread[hidden], by[hidden], Role.TAKE_OVER)
    sketch.edges(work.end[hidden], asked, Certainty.LIKELY)
    sketch.relieved.append(work.end[~waited & is_message])


def _issuing_calls(trace: Trace, rows: Rows, is_message: Mask) -> Rows:
    """The call that began each. Queued collectives start in the order of their calls."""
    host = trace.host
    is_call = host.outermost(trace.names_starting(COLLECTIVE_OPERATOR)[host.name])
    found = np.where(lookup(is_call, host.parent[rows], False), host.parent[rows], -1)
    is_call[found[found >= 0]] = False
    calls = np.flatnonzero(is_call)
    calls = calls[np.argsort(host.start[calls], kind="stable")]
    queued = np.flatnonzero((found < 0) & ~is_message)
    queued = queued[np.argsort(host.start[rows[queued]], kind="stable")]
    latest = np.searchsorted(host.start[calls], host.start[rows[queued]], "right") - 1
    # Each has a call of its own, which is earlier than that of the next.
    count = np.arange(len(queued))
    own = np.minimum.accumulate((latest - count)[::-1])[::-1] + count
    found[queued] = lookup(calls, np.where(own >= 0, own, latest))
    return found


def _waits_for(
    sketch: Sketch, track: int, ranges: _Ranges, unfinished: Mask
) -> tuple[Mask, Integers, Integers, Rows]:
    """For each collective: whether the thread waited for it, since when, until when and where.

    An end that gloo noted late, or never, is corrected in ``ranges`` itself.
    """
    trace, (start, end, _, is_message) = sketch.trace, ranges
    own = stretches(trace, track).start
    long = Quiet.around(trace, track, own[1:][np.diff(own) >= QUIET_NS])
    pauses = IntervalSet(long.start[long.may_wait], long.end[long.may_wait])
    # Where the recording stopped before gloo noted the end, the longest quiet was the wait.
    for row in np.flatnonzero(unfinished).tolist():
        overlaps = np.minimum(pauses.end, end[row]) - np.maximum(pauses.start, start[row])
        if overlaps.max(initial=0) > 0:
            end[row] = min(end[row], pauses.end[overlaps.argmax()])
    calls = _recorded_waits(trace, track)
    misfit = _misfit(trace, Quiet.around(trace, track, end), ranges, calls)

    # A message's range is closed by the waiting thread itself, so its end is never late.
    earliest = np.where(is_message, end, np.maximum(start, end - _LATEST_NOTED_NS))
    which, _, woke = pauses.pieces(earliest, end)
    before = Quiet.around(trace, track, woke)
    overlap, late = woke - np.maximum(before.start, start[which]), end[which] - woke
    rivals = _misfit(trace, before, _Ranges._make(column[which] for column in ranges), calls)
    near = (overlap >= QUIET_NS) & (2 * late < overlap)
    # A stretch in which another collective ended was the wait for that one.
    near &= (late < STALL_NS) | ~any_between(np.sort(end), before.start, woke + 1)
    better = near & (rivals < misfit[which])
    best_last = np.flatnonzero(better)[np.argsort(-rivals[better])]
    end[which[best_last]], misfit[which[best_last]] = woke[best_last], rivals[best_last]
    quiet = Quiet.around(trace, track, end)
    waited = np.isfinite(misfit)
    if calls is None:
        # An earlier stretch that was taken for work is in doubt too, if no other was the wait.
        doubted, passed_over = end.copy(), near & ~waited[which]
        doubted[which[passed_over]] = woke[passed_over]
        sketch.warnings += _guesses(trace, Quiet.around(trace, track, doubted), ranges, waited)
    return waited, quiet.start, end, quiet.row


def _recorded_waits(trace: Trace, track: int) -> IntervalSet | None:
    """The thread's calls of ``wait()``; None if it has no stacks, or can wait by polling."""
    frames = trace.frames
    own = frames.track == track
    if not own.any() or (own & trace.names_starting(_POLL_FRAME)[frames.name]).any():
        return None
    return IntervalSet.of_rows(frames, own & trace.names_starting(_WAIT_FRAME)[frames.name])


def _misfit(
    trace: Trace, quiet: Quiet, ranges: _Ranges, calls: IntervalSet | None
) -> NDArray[np.float64]:
    """How easily each stretch could end this near its collective by chance; infinite if no wait."""
    since, until = np.maximum(quiet.start, ranges.start), np.minimum(quiet.end, ranges.end)
    overlap, apart = until - since, np.abs(quiet.end - ranges.end)
    possible = quiet.may_wait & (ranges.end > quiet.start)
    possible &= (quiet.end - quiet.start >= QUIET_NS) | (quiet.start <= ranges.returned)
    if calls is not None:
        holds_wait = calls.within(since, until) >= QUIET_NS
    else:
        # What follows a wait under the same label is usually much shorter than the wait.
        holds_wait = (quiet.end > ranges.end) & (2 * apart < overlap) & ~_is_loading(trace, quiet)
    possible &= holds_wait | ~_may_be_work(trace, quiet, ranges)
    return np.where(possible, (apart + QUIET_NS) / np.maximum(overlap, 1), np.inf)


def _may_be_work(trace: Trace, quiet: Quiet, ranges: _Ranges) -> Mask:
    """Stretches of a label or operator that began after the call, and ended apart from it."""
    host = trace.host
    entered: Mask = lookup(host.start, quiet.row) >= ranges.returned
    entered &= (host.kind[quiet.row] != Kind.STEP) & ~ranges.is_message
    entered &= ~_names_of_waits(trace)[host.name[quiet.row]]
    entered &= np.abs(quiet.end - ranges.end) > STALL_NS
    return entered


@per_trace
def _names_of_waits(trace: Trace) -> Mask:
    return trace.names_where(_NAMES_A_WAIT.search)


def _is_loading(trace: Trace, quiet: Quiet) -> Mask:
    loading: Mask = host_phases(trace)[quiet.row] == Phase.DATA.value
    return loading & (quiet.row >= 0)


def _guesses(trace: Trace, quiet: Quiet, ranges: _Ranges, waited: Mask) -> list[Notice]:
    """Python beside a collective leaves the same trace as a wait with Python after it."""
    name = trace.host.name[quiet.row]
    unclear = quiet.may_wait & _may_be_work(trace, quiet, ranges) & ~_is_loading(trace, quiet)
    unclear &= ~trace.names_starting(COLLECTIVE_OPERATOR)[name]
    since, until = np.maximum(quiet.start, ranges.start), np.minimum(quiet.end, ranges.end)
    time = IntervalSet.of(since[unclear], until[unclear]).length
    if time <= _NOTABLE_SHARE * sum(step.end - step.start for step in steps_or_whole(trace)):
        return []
    longest = int(np.argmax((until - since) * unclear))
    message = (
        f"For {format_ns(time)}, rank {trace.rank or 0} was either working or waiting for gloo, "
        f"and the trace cannot tell which. The longest such time, in "
        f"{clipped(trace.names[name[longest]])}, counts as "
        f"{'waiting' if waited[longest] else 'work'}. If that is wrong, so are the path and its "
        "predictions. To settle it, record with stacks, and call wait() in place of any polling."
    )
    return [Notice("unclear_waits", message)]
