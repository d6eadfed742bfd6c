"""The graph of one rank or of a whole job, and which edge held each node up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opscope.derived.cache import per_trace
from opscope.derived.clocks import clock_shifts
from opscope.derived.dependencies.gloo import add_host_collectives
from opscope.derived.dependencies.sketch import (
    ROLE_BITS,
    Certainty,
    Edges,
    Nodes,
    Role,
    Sketch,
    Work,
    joined,
)
from opscope.derived.dependencies.streams import DISPATCH_NS, Streams, add_device_work
from opscope.derived.dependencies.threads import add_batches, add_helpers
from opscope.derived.matching import Matching, match_traces
from opscope.derived.phases import loop_tracks
from opscope.derived.steps import span_by_window
from opscope.model.arrays import Mask, Rows, lookup
from opscope.model.formatting import counted, format_ns, format_ranges
from opscope.model.intervals import IntervalSet
from opscope.model.kinds import Kind
from opscope.model.report import Notice
from opscope.model.steps import step_bounds
from opscope.model.trace import Trace

_NOTABLE_SKEW_NS = 1_000_000
_FOREVER = np.iinfo(np.int64).max // 4


class Periods(NamedTuple):
    """The nodes at which each step starts and ends; without steps, each window."""

    start: Rows
    end: Rows
    #: Whether it directly follows the one before, so that one path runs through both.
    continues: Mask


@dataclass
class Part:
    """One rank's share of a graph. Its columns number the nodes from 0, by its own clock."""

    trace: Trace
    nodes: Nodes
    edges: Edges
    periods: Periods
    device: Work
    collectives: Work
    collective_rows: Rows
    relieved: Rows
    warnings: list[Notice]


class Graph:
    """Every node was held up by one thing: the node before it on its lane, or an edge.

    A node's cost is the time since that one. Replaying these costs gives the recorded times.

    Attributes:
        first: The number of each part's first node, and then of the first meeting of ranks.
        shifts: What was added to each part's times.
        via: The node that held each one up, or -1 where the recording begins.
        binding: The edge that did, or -1 where it was the lane.
    """

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.first: list[int] = np.cumsum([0, *(len(part.nodes.key) for part in parts)]).tolist()
        self.shifts, self.linked = [0] * len(parts), [True] * len(parts)
        self.warnings = [warning for part in parts for warning in part.warnings]
        matching = match_traces([part.trace for part in parts]) if len(parts) > 1 else None
        if matching:
            self._set_clocks(matching)
        numbered = list(zip(parts, self.first, self.shifts, strict=False))
        self.key = _joined([_plus(p.nodes.key, shift << ROLE_BITS) for p, _, shift in numbered])
        self.role = _joined([part.nodes.role for part in parts])
        self.opens = _joined([np.diff(part.nodes.lane, prepend=-1) != 0 for part in parts])
        self.relieved = _joined([part.relieved + first for part, first, _ in numbered])
        edges = [
            p.edges._replace(source=_plus(p.edges.source, n), target=_plus(p.edges.target, n))
            for p, n, _ in numbered
        ]
        if matching:
            edges += self._add_meetings(_with_unfinished(matching))
        self.time = self.key >> ROLE_BITS
        self.edges = Edges(*joined(edges))
        if not (forward := self.key[self.edges.source] < self.key[self.edges.target]).all():
            self.edges = Edges._make(column[forward] for column in self.edges)
        self._bind()

    def periods(self, part: int) -> Periods:
        start, end, continues = self.parts[part].periods
        return Periods(start + self.first[part], end + self.first[part], continues)

    def covered(self, part: int) -> IntervalSet:
        """The time of one rank's steps, which its path adds up to."""
        start, end, _ = self.periods(part)
        return IntervalSet.of(self.time[start], self.time[end])

    def _bind(self) -> None:
        time, edges = self.time, self.edges
        earlier, dispatch = np.roll(time, 1), (self.role == Role.WORK_START.value) & ~self.opens
        #: The least time from each node's predecessor on its lane, where an edge held it up.
        self.lane_lag = np.minimum(time - earlier, DISPATCH_NS).astype(np.int16) * dispatch
        ready = np.where(self.opens, np.iinfo(np.int64).min, earlier + self.lane_lag)
        arrival = np.minimum(time[edges.source] + edges.lag, time[edges.target])
        self.edges = edges._replace(lag=arrival - time[edges.source])
        able = np.flatnonzero(
            (edges.certainty <= Certainty.INFERRED.value) & (arrival > ready[edges.target])
        )
        np.maximum.at(ready, edges.target[able], arrival[able])
        able = able[arrival[able] == ready[edges.target[able]]]
        # Of two that arrive together, the better known is assigned last.
        able = able[np.argsort(-edges.certainty[able], kind="stable")]
        self.binding = np.full(len(time), -1, np.int32)
        self.binding[edges.target[able]] = able
        self.via = np.arange(-1, len(time) - 1, dtype=np.int32)
        self.via[self.opens] = -1
        self.via[edges.target[able]] = edges.source[able]
        self.cost = np.where(self.via >= 0, time - time.take(self.via), 0)

    def _set_clocks(self, matching: Matching) -> None:
        shifts, traces = clock_shifts(matching), [part.trace for part in self.parts]
        self.linked = [shift is not None for shift in shifts]
        self.shifts = [shift or 0 for shift in shifts]
        errors = {
            trace.rank or 0: abs(shift - (trace.origin - traces[0].origin))
            for trace, shift in zip(traces, shifts, strict=True)
            if shift is not None
        }
        if skewed := [rank for rank, error in errors.items() if error > _NOTABLE_SKEW_NS]:
            message = (
                f"The clock of rank {format_ranges(skewed)} is up to "
                f"{format_ns(max(errors.values()))} from that of rank {traces[0].rank or 0}. The "
                "ranks were lined up by the ends of their collectives instead."
            )
            self.warnings.append(Notice("skewed_clocks", message))
        if apart := [
            t.rank or 0 for t, known in zip(traces, self.linked, strict=True) if not known
        ]:
            message = (
                f"No recorded collective ties rank {format_ranges(apart)} to rank "
                f"{traces[0].rank or 0}, so the path cannot cross between them."
            )
            self.warnings.append(Notice("unlinked_ranks", message))
        if matching.unmatched:
            message = (
                f"Some collectives of rank {format_ranges(matching.unmatched)} match none on the "
                "others, so waiting in them counts as transfer. See `opscope ranks`."
            )
            self.warnings.append(Notice("unmatched_collectives", message))

    def _add_meetings(self, matching: Matching) -> list[Edges]:
        """A collective's transfer starts when its last member comes: one node, for any number."""
        starts: list[Rows] = []
        ends: list[Rows] = []
        must_wait = []
        for part, first, recording in zip(
            self.parts, self.first, matching.recordings, strict=False
        ):
            table = recording.collectives
            on_host = np.where(table.on_host, np.searchsorted(part.collective_rows, table.row), -1)
            on_device = np.where(table.on_host, -1, table.row)
            for side, found in enumerate((starts, ends)):
                own = lookup(part.collectives[side], on_host), lookup(part.device[side], on_device)
                found.append(first + np.maximum(*own))
            words = [channel.operation for channel in table.channels]
            waits = [word.startswith(("all_", "reduce_", "barrier")) for word in words]
            must_wait.append(np.array(waits, bool)[table.channel])
        offset = np.cumsum([0, *map(len, starts)])
        meeting: Rows = np.concatenate(matching.meeting)
        member = np.flatnonzero(meeting >= 0)
        sender, send, receiver, receive = matching.pairs.T
        messages = meeting.max(initial=-1) + 1 + np.arange(len(send))
        _, meeting = np.unique(
            np.concatenate([meeting[member], messages, messages]), return_inverse=True
        )
        member = np.concatenate([member, offset[sender] + send, offset[receiver] + receive])
        start, end = np.concatenate(starts)[member], np.concatenate(ends)[member]

        key = np.full(meeting.max(initial=-1) + 1, -_FOREVER)
        np.maximum.at(key, meeting, self.key[start] | Role.MEETING.value)
        # The root of a broadcast, or a buffered send, may be over before the others come.
        in_time = self.key[end] > key[meeting]
        ended = [
            r.collectives.end + s for r, s in zip(matching.recordings, self.shifts, strict=True)
        ]
        lead = (key[meeting] >> ROLE_BITS) - np.concatenate(ended)[member]
        if wrong := int(
            (np.concatenate(must_wait)[member] & (lead > _NOTABLE_SKEW_NS // 10)).sum()
        ):
            message = (
                f"{counted(wrong, 'collective')} ended on one rank before starting on another, "
                "which would make a cycle. Those links are left out, so some waiting counts as "
                "transfer. The traces may lack events, or come from different runs."
            )
            self.warnings.append(Notice("impossible_order", message))
        node = len(self.key) + meeting
        self.key = np.append(self.key, key)
        self.role = np.append(self.role, np.full(len(key), Role.MEETING, np.int8))
        self.opens = np.append(self.opens, np.ones(len(key), bool))
        return [_recorded(start, node, 0), _recorded(node[in_time], end[in_time], _FOREVER)]


@per_trace
def graph_of(trace: Trace) -> Graph:
    """The graph of one rank alone, in which waiting for the others is part of each collective."""
    return Graph([_part(trace)])


def graph_of_ranks(traces: Sequence[Trace]) -> Graph:
    """The graph of a job, given one trace for each rank."""
    return graph_of(traces[0]) if len(traces) == 1 else Graph([_part(t) for t in traces])


def _with_unfinished(matching: Matching) -> Matching:
    """gloo often has not noted the end of the last collective, but its start is enough here."""
    if all(recording.collectives.finished.all() for recording in matching.recordings):
        return matching
    tables = [recording.collectives for recording in matching.recordings]
    tables = [replace(table, finished=np.ones_like(table.finished)) for table in tables]
    pairs = zip(matching.recordings, tables, strict=True)
    return Matching([recording._replace(collectives=table) for recording, table in pairs])


def _part(trace: Trace) -> Part:
    sketch = Sketch(trace)
    streams = add_device_work(sketch)
    add_host_collectives(sketch)
    add_batches(sketch)
    add_helpers(sketch)
    periods = _add_steps(streams) if trace.all_steps else _add_windows(streams)
    host = trace.host
    threads = np.intersect1d(sketch.used_lanes(), np.flatnonzero(np.bincount(host.track)))
    opened = host.start[np.searchsorted(host.track, threads)]
    forked = np.isin(threads, sketch.forked)
    sketch.nodes(threads[~forked], opened[~forked], Role.HAND_OVER)
    nodes, edges, number = sketch.finish()
    return Part(
        trace,
        nodes,
        edges,
        Periods(number[periods.start], number[periods.end], periods.continues),
        Work(*(number[side] for side in sketch.device)),
        Work(*(number[side] for side in sketch.collectives)),
        sketch.collective_rows,
        number[np.concatenate(sketch.relieved)],
        sketch.warnings,
    )


def _add_steps(streams: Streams) -> Periods:
    """A step starts and ends once the device has done all that the host launched before."""
    sketch, trace = streams.sketch, streams.sketch.trace
    host, (start, end) = trace.host, step_bounds(trace.steps)
    marked = np.flatnonzero(host.kind == Kind.STEP)
    track_at = dict(zip(host.start[marked].tolist(), host.track[marked].tolist(), strict=True))
    main = (loop_tracks(trace) or [int(sketch.new_lanes(1)[0])])[0]
    track = np.array([track_at.get(time, main) for time in start.tolist()], np.int32)
    time = np.append(start, end)
    last = [streams.last_issued(stream, time) for stream in streams.rows]
    done = np.max([time, *(lookup(streams.end, rows) for rows in last)], axis=0)
    reached = sketch.nodes(sketch.new_lanes(len(time)), done, Role.MEETING)
    sketch.edges(sketch.nodes(np.tile(track, 2), time, Role.HOST), reached, Certainty.RECORDED)
    for rows in last:
        sketch.edges(sketch.device.end[rows[rows >= 0]], reached[rows >= 0], Certainty.RECORDED)

    place = np.searchsorted(step_bounds(trace.all_steps)[0], start)
    continues = np.diff(place, prepend=-2) == 1
    continues &= (np.diff(trace.window_at(start), prepend=-1) == 0) & (track == np.roll(track, 1))
    return Periods(reached[: len(start)], reached[len(start) :], continues)


def _add_windows(streams: Streams) -> Periods:
    """Without steps, the path runs from the first selected event of a window to the last."""
    sketch, trace = streams.sketch, streams.sketch.trace
    host, device = trace.host, trace.device
    outermost = np.flatnonzero(host.outermost(host.selected & (host.kind != Kind.HOST_COLLECTIVE)))
    work = np.flatnonzero(device.selected)
    host_start, host_end = host.bounds(outermost)
    starts, ends = (
        np.append(host_start, streams.start[work]),
        np.append(host_end, streams.end[work]),
    )
    spans = span_by_window(trace, IntervalSet.of(starts, ends))
    begun, reached = (
        sketch.nodes(sketch.new_lanes(len(spans)), time, Role.MEETING)
        for time in (spans.start, spans.end)
    )
    if loop := loop_tracks(trace):
        sketch.edges(sketch.nodes(loop[0], spans.start, Role.HOST), begun, Certainty.RECORDED)
    span = np.searchsorted(spans.start, starts, "right") - 1
    track = np.append(host.track[outermost], device.track[work])
    last = np.flatnonzero(
        ((track != np.roll(track, -1)) | (span != np.roll(span, -1))) & (span >= 0)
    )
    last = np.union1d(last, np.flatnonzero(ends == lookup(spans.end, span)))
    # A thread that nothing ties to the loop counts only if it ends the window.
    tied = np.isin(track[last], [*loop, *sketch.used_lanes()])
    last = last[tied | (ends[last] == lookup(spans.end, span[last]))]
    on_host, on_device = last[last < len(outermost)], last[last >= len(outermost)]
    finished = sketch.nodes(track[on_host], ends[on_host], Role.HOST)
    finished = np.append(finished, sketch.device.end[work[on_device - len(outermost)]])
    sketch.edges(finished, reached[span[last]], Certainty.RECORDED)
    return Periods(begun, reached, np.zeros(len(spans), bool))


def _recorded(source: Rows, target: Rows, lag: int) -> Edges:
    zeros = np.zeros(len(source), np.int8)
    return Edges(source, target, zeros, np.full(len(source), lag), zeros)


def _plus(column: np.ndarray, offset: int) -> np.ndarray:
    return column + offset if offset else column


def _joined(columns: Sequence[np.ndarray]) -> np.ndarray:
    return columns[0] if len(columns) == 1 else np.concatenate(columns)
