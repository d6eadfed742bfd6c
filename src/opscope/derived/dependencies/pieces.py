"""What each node's cost was spent on, and the part of that which lies on the critical path."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from enum import Enum, IntEnum
from typing import NamedTuple

import numpy as np

from opscope.derived.dependencies.graph import Graph
from opscope.derived.dependencies.sketch import Role
from opscope.derived.dependencies.stretches import stretches
from opscope.derived.host_activity import LONGEST_LATENCY_NS, STALL_NS
from opscope.derived.operators import in_operators, owners
from opscope.derived.phases import Phase, host_phases
from opscope.model.arrays import Integers, Mask, Rows, lookup
from opscope.model.kinds import Kind, is_runtime
from opscope.model.steps import step_at
from opscope.model.torch_names import BACKWARD_WRAPPER
from opscope.model.trace import Trace

# Columns of this length stay in the processor's cache, and their memory is used again.
_BLOCK = 1 << 14


class Spent(IntEnum):
    """The kinds of time on a path."""

    DEVICE = 0
    COMMUNICATION = 1
    HOST = 2
    PYTHON = 3
    DATA = 4
    LATENCY = 5

    @property
    def word(self) -> str:
        """As reports spell it."""
        return self.name.lower()


class Unnamed(Enum):
    """Time that is no event's. Its name's number is negative, so it indexes ``names_of``."""

    PYTHON = "[python]"
    BETWEEN_STEPS = "[between steps]"
    LAUNCH = "[launch latency]"
    DISPATCH = "[between kernels]"
    WAKE_UP = "[wake-up latency]"
    REPLAY = "[inside graph replays]"
    UNRECORDED = "[unrecorded work]"
    LATE_RANK = "[rank began later]"
    NOT_SELECTED = "[not selected]"

    @property
    def number(self) -> int:
        return list(Unnamed).index(self) - len(Unnamed)


def names_of(trace: Trace) -> list[str]:
    """What ``Pieces.name`` indexes. A backward node and its wrapper have one name."""
    own = [name.removeprefix(BACKWARD_WRAPPER) for name in trace.names]
    return own + [unnamed.value for unnamed in Unnamed]


class Pieces(NamedTuple):
    """Stretches of one rank's time, by its own clock. Those of a node add up to its cost."""

    #: Counted over the whole graph.
    node: Rows
    start: Integers
    duration: Integers
    spent: Rows
    name: Rows
    #: The innermost host row or, for work and its latency, the one that issued it; or -1.
    row: Rows
    #: The row of ``trace.device``, or -1.
    work: Rows

    def where(self, chosen: Mask | Rows) -> Pieces:
        rows = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return Pieces(*(column.take(rows) for column in self))

    def blocks(self) -> Iterator[tuple[slice, Pieces]]:
        """A few at a time, with their places, for work that would otherwise copy whole columns."""
        for rows in _blocks(len(self.node)):
            yield rows, Pieces(*(column[rows] for column in self))

    def is_on(self, *kinds: Spent) -> Mask:
        chosen: Mask = np.logical_or.reduce([self.spent == kind.value for kind in kinds])
        return chosen

    def selected(self, trace: Trace) -> Mask:
        """Which pieces narrowing has left. Python outside every event goes with the whole."""
        on_host = lookup(trace.host.selected, self.row, trace.host.selected.all())
        return np.where(self.work >= 0, lookup(trace.device.selected, self.work, False), on_host)

    def cut(self, tracks: Rows, cuts: dict[int, Integers]) -> tuple[Pieces, Rows]:
        """Cut the pieces of some threads at these times. Also gives where each new one was."""
        places, times = [np.zeros(0, np.intp)], [np.zeros(0, np.int64)]
        for track, time in cuts.items():
            own = np.flatnonzero(tracks == track)
            piece = lookup(own, np.searchsorted(self.start[own], time) - 1)
            inside = (piece >= 0) & (
                time < lookup(self.start, piece) + lookup(self.duration, piece)
            )
            places.append(piece[inside] + 1)
            times.append(time[inside])
        place = np.concatenate(places)
        origin = np.insert(np.arange(len(self.start), dtype=np.int32), place, place - 1)
        start = np.insert(self.start, place, np.concatenate(times))
        end = np.insert(self.start + self.duration, place - 1, np.concatenate(times))
        return self.where(origin)._replace(start=start, duration=end - start), origin


_TYPES = (np.int32, np.int64, np.int64, np.int8, np.int32, np.int32, np.int32)


def pieces_of(graph: Graph, part: int) -> Pieces:
    """The pieces of all of one rank's nodes."""
    own = slice(graph.first[part], graph.first[part + 1])
    trace, nodes = graph.parts[part].trace, graph.parts[part].nodes
    time, cost = graph.time[own], graph.cost[own]
    if graph.shifts[part]:
        time = time - graph.shifts[part]
    in_thread = (graph.binding[own] < 0) & (cost > 0)
    in_thread &= (nodes.role >= Role.RESUME.value) & (nodes.role <= Role.HOST.value)
    singles = np.flatnonzero(~in_thread & (cost > 0))
    blocks = itertools.chain(
        _of_threads(trace, nodes.lane, time, in_thread),
        (_of_single_nodes(graph, part, singles[rows], time) for rows in _blocks(len(singles))),
    )
    # A piece ends at a node, or where an event starts or ends. Room that is not used costs nothing.
    room, count = len(time) + 2 * len(trace.host), 0
    columns: list[np.ndarray] = [np.empty(room, dtype) for dtype in _TYPES]
    for found in blocks:
        for column, values in zip(columns, found, strict=True):
            column[count : count + len(values)] = values
        count += len(found.node)
    pieces = Pieces(*(column[:count] for column in columns))
    pieces.node[:] += own.start
    if trace.all_steps:
        outside = np.flatnonzero(pieces.row < 0)
        outside = outside[pieces.spent[outside] == Spent.PYTHON.value]
        outside = outside[step_at(trace.all_steps, pieces.start[outside]) < 0]
        pieces.name[outside] = Unnamed.BETWEEN_STEPS.number
    return pieces


def _blocks(length: int) -> Iterator[slice]:
    return (slice(first, first + _BLOCK) for first in range(0, length, _BLOCK))


def _of_threads(trace: Trace, lane: Rows, time: Integers, in_thread: Mask) -> Iterator[Pieces]:
    spent, name = _of_host_rows(trace)
    for track in np.flatnonzero(np.bincount(lane[in_thread])).tolist():
        own, (first, stop) = stretches(trace, track), np.searchsorted(lane, [track, track + 1])
        for opening in range(first, stop - 1, _BLOCK):
            moments = time[opening : min(opening + _BLOCK + 1, stop)]
            place = np.searchsorted(own.start, moments, "right")
            between, inner = slice(place[0], place[-1]), place - place[0]
            edges = np.insert(own.start[between], inner, moments)
            row = np.insert(own.row[between], inner, lookup(own.row, place - 1))
            # Each piece leads to the next node.
            node = np.repeat(opening + np.arange(1, len(moments)), np.diff(inner) + 1)
            duration = np.diff(edges)
            kept = np.flatnonzero((duration > 0) & in_thread.take(node))
            node, start, duration, row = (c.take(kept) for c in (node, edges, duration, row))
            work = np.full(len(row), -1, np.int32)
            yield Pieces(node, start, duration, spent.take(row), name.take(row), row, work)


def _of_host_rows(trace: Trace) -> tuple[Rows, Rows]:
    """The kind and name of each host row's own time, and then of time outside every row."""
    host = trace.host
    spent = np.where(in_operators(trace), np.int8(Spent.HOST), np.int8(Spent.PYTHON))
    name = np.where(host.kind == Kind.STEP.value, np.int32(Unnamed.PYTHON.number), host.name)
    calls = np.flatnonzero(is_runtime(host.kind))
    owner = owners(trace)[calls] if len(calls) else calls
    in_operator = lookup(host.kind, owner, 0) >= Kind.OPERATOR.value
    name[calls[in_operator]] = host.name[owner[in_operator]]
    loading = host_phases(trace) == Phase.DATA.value
    loaders, rows = np.flatnonzero(host.outermost(loading)), np.flatnonzero(loading)
    spent[rows] = Spent.DATA
    name[rows] = host.name[loaders[np.searchsorted(loaders, rows, "right") - 1]]
    # No recorded work released these, or an edge would stand in their place.
    stuck = calls[(host.kind[calls] == Kind.SYNC.value) & (host.duration[calls] >= STALL_NS)]
    spent[stuck], name[stuck] = Spent.LATENCY, Unnamed.UNRECORDED.number
    return np.append(spent, np.int8(Spent.PYTHON)), np.append(name, np.int32(Unnamed.PYTHON.number))


def _of_single_nodes(graph: Graph, part: int, nodes: Rows, time: Integers) -> Pieces:
    """Work, and the latency of each edge that held a node up."""
    trace, own = graph.parts[part].trace, graph.parts[part].nodes
    host, device = trace.host, trace.device
    role, row, work = own.role[nodes], own.row[nodes], own.work[nodes]
    whole = nodes + graph.first[part]
    cost, by_edge = graph.cost[whole], graph.binding[whole] >= 0
    on_host = own.lane[nodes] >= len(trace.tracks)
    spent = np.full(len(nodes), Spent.LATENCY, np.int8)
    name = np.full(len(nodes), Unnamed.WAKE_UP.number, np.int32)

    starts = np.flatnonzero(role == Role.WORK_START.value)
    launched = by_edge[starts] & (graph.role[graph.via[whole[starts]]] == Role.HOST.value)
    name[starts] = np.where(launched, Unnamed.LAUNCH.number, Unnamed.DISPATCH.number)
    slow = ~on_host[starts] & (cost[starts] > np.where(launched, STALL_NS, LONGEST_LATENCY_NS))
    name[starts[slow]] = Unnamed.UNRECORDED.number
    name[(role == Role.RESUME.value) & (cost >= STALL_NS)] = Unnamed.UNRECORDED.number
    before = (graph.via[whole[starts]] - graph.first[part]).clip(0, len(own.row) - 1)
    replays, follows_replay = (
        lookup(host.kind, own.row[rows], 0) == Kind.GRAPH_LAUNCH.value
        for rows in (nodes[starts], before)
    )
    in_replay = (replays & (slow | ~launched)) | (follows_replay & slow)
    name[starts[in_replay]] = Unnamed.REPLAY.number

    ends = np.flatnonzero((role == Role.WORK_END.value) & ~on_host)
    talks = device.kind[work[ends]] == Kind.COLLECTIVE.value
    spent[ends] = np.where(talks, Spent.COMMUNICATION, Spent.DEVICE)
    name[ends] = device.name[work[ends]]
    gloo = np.flatnonzero(on_host & (work >= 0))
    spent[gloo], name[gloo], work[gloo] = Spent.COMMUNICATION, host.name[work[gloo]], -1
    batches = np.flatnonzero(role == Role.BATCH.value)
    spent[batches], name[batches] = Spent.DATA, host.name[row[batches]]
    return Pieces(nodes, time[nodes] - cost, cost, spent, name, row, work)
