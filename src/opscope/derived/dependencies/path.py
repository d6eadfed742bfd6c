"""The critical path: back from the end of the steps, always to what held each node up."""

from functools import cached_property

import numpy as np

from opscope.derived.cache import forget, per_trace
from opscope.derived.dependencies.graph import Graph, graph_of
from opscope.derived.dependencies.pieces import Pieces, Spent, Unnamed, pieces_of
from opscope.derived.dependencies.replay import Replay
from opscope.derived.dependencies.sketch import Certainty
from opscope.derived.dependencies.stretches import all_stretches
from opscope.model.arrays import Integers, Mask, Rows, lookup, mask_of
from opscope.model.trace import Trace

_NEVER = np.iinfo(np.int64).max // 4
# How much of a node's cost is on the path, where 0 is none.
_SOME, _ALL = 1, 2


class CriticalPath:
    """The path to the end of one rank's steps, which may run through the other ranks.

    Attributes:
        pieces: Those of every node, by rank, on the path or not.
        length: The time of the steps, which is the sum of the pieces on the path.
        inferred: The nodes that are on the path only by the evidence of timing.
    """

    def __init__(self, graph: Graph, part: int = 0) -> None:
        self.graph, self.part = graph, part
        self.covered = graph.covered(part)
        self.length = self.covered.length
        self.pieces = [pieces_of(graph, number) for number in range(len(graph.parts))]
        for own in graph.parts:
            forget(own.trace, all_stretches)
        self._walk()

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.graph, self.part)

    @cached_property
    def times(self) -> list[Integers]:
        """By rank, how much of each piece is on the path."""
        return [self.on_path(part, pieces) for part, pieces in enumerate(self.pieces)]

    def on_path(self, part: int, pieces: Pieces) -> Integers:
        """How much of each of a rank's pieces is on the path and within the steps."""
        share = self._share.take(pieces.node)
        time: Integers = pieces.duration * (share == _ALL)
        rows = np.flatnonzero(share == _SOME)
        if not len(rows):
            return time
        start = pieces.start[rows] + self.graph.shifts[part]
        end = start + pieces.duration[rows]
        since = self._since[np.searchsorted(self._partial, pieces.node[rows])]
        time[rows] = self.covered.within(np.clip(since, start, end), end)
        return time

    def _walk(self) -> None:
        """Visit each run of nodes on one lane at once, so that Python sees only the crossings."""
        graph = self.graph
        time, via = graph.time, graph.via
        crosses = (graph.binding >= 0) | graph.opens
        entries, run_of = np.flatnonzero(crosses), np.cumsum(crosses, dtype=np.int32) - 1
        earlier = np.where(via[entries] >= 0, run_of[via[entries]], -1).data
        left = time[via[entries]].data

        start, end, continues = graph.periods(self.part)
        opening = np.flatnonzero(~continues)
        closing = np.append(opening[1:], len(end))[: len(opening)] - 1
        # Steps on several threads can overlap, and a moment counts once.
        sinces = np.maximum(
            time[start[opening]], np.maximum.accumulate(np.append(-_NEVER, time[end[closing]]))[:-1]
        )
        runs: list[int] = []
        walks = [0]
        for since, run in zip(sinces.tolist(), run_of[end[closing]].tolist(), strict=True):
            while run >= 0:
                runs.append(run)
                run = earlier[run] if left[run] > since else -1
            walks.append(len(runs))

        first, heads = entries[runs], np.array(walks[:-1], np.intp)
        last, since = np.roll(via[first], 1), np.repeat(sinces, np.diff(walks))
        last[heads] = end[closing]
        # A run is as certain as the edge by which the walk came to it.
        guessed = np.append(graph.edges.certainty == Certainty.INFERRED.value, False)
        guessed = guessed[np.roll(graph.binding[first], 1)]
        guessed[heads] = False
        for tail in (np.array(walks[1:], np.intp) - 1).tolist():
            first[tail] += np.searchsorted(time[first[tail] : last[tail] + 1], since[tail], "right")
            if first[tail] <= last[tail] and via[first[tail]] < 0:
                self._add_unrecorded(int(first[tail]), int(since[tail]))
        self._mark(first, last - first + 1, since, guessed)

    def _mark(self, first: Rows, counts: Rows, since: Integers, guessed: Mask) -> None:
        graph = self.graph
        nodes = np.repeat(first - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        self.inferred = mask_of(nodes[np.repeat(guessed, counts)], len(graph.time))
        end, since = graph.time.take(nodes), np.repeat(since, counts)
        start = end - graph.cost.take(nodes)
        step = np.searchsorted(self.covered.start, start, "right") - 1
        whole = (start >= since) & (end <= lookup(self.covered.end, step, -_NEVER))
        whole &= graph.via.take(nodes) >= 0
        self._share = np.zeros(len(graph.time), np.int8)
        self._share[nodes] = np.where(whole, np.int8(_ALL), np.int8(_SOME))
        order = np.argsort(nodes[~whole])
        self._partial, self._since = nodes[~whole][order], since[~whole][order]

    def _add_unrecorded(self, root: int, since: int) -> None:
        """The path has reached the first event of a lane, and what came before is not known."""
        part = int(np.searchsorted(self.graph.first, root, "right")) - 1
        start, duration = since - self.graph.shifts[part], self.graph.time.item(root) - since
        name = Unnamed.UNRECORDED if part == self.part else Unnamed.LATE_RANK
        piece = (root, start, duration, Spent.LATENCY, name.number, -1, -1)
        pairs = zip(self.pieces[part], piece, strict=True)
        self.pieces[part] = Pieces(*(np.append(c, np.array(v, c.dtype)) for c, v in pairs))


@per_trace
def critical_path_of(trace: Trace) -> CriticalPath:
    """The path of one rank alone."""
    return CriticalPath(graph_of(trace))
