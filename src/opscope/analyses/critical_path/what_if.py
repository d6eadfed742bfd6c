"""Predictions: of the changes that the user asks about, and of those that would gain most."""

import difflib
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

from opscope.analyses.columns import hiding
from opscope.analyses.critical_path import columns
from opscope.analyses.critical_path.located import Located
from opscope.derived.dependencies.changes import NAMED, Change, gain, savings
from opscope.derived.dependencies.path import CriticalPath
from opscope.derived.dependencies.pieces import Spent, Unnamed, names_of
from opscope.derived.dependencies.replay import Floats
from opscope.derived.stats import is_within_spread
from opscope.derived.steps import timed_steps
from opscope.model import nesting
from opscope.model.arrays import Mask, lookup
from opscope.model.errors import UsageError
from opscope.model.formatting import clipped, format_list, format_ns
from opscope.model.kinds import Kind
from opscope.model.narrowing import matcher
from opscope.model.report import Column, Notice, Row, microseconds

_SLOWEST_FACTOR = 1e-6
_GAINS_LISTED, _GAINS_TRIED = 5, 10
_NOTABLE_PERCENT = 0.5
# Recording costs about this much at each start and each end of an event.
_USUAL_RECORDING_NS, _MOST_RECORDING_NS = 700.0, 20_000.0
# A module's label is opened and closed by a hook in Python, which costs this much more each time.
_MODULE_HOOK_NS = 1_000.0
_ON_THREADS = (Spent.HOST, Spent.PYTHON, Spent.DATA)
_NOT_WORK = {name.value for name in Unnamed} - {Unnamed.PYTHON.value}


def parse_speedup(text: str) -> tuple[str, float]:
    """``PATTERN=FACTOR``. A pattern may itself hold an equals sign."""
    pattern, _, factor = text.rpartition("=")
    try:
        return pattern, float(factor.strip().removesuffix("x"))
    except ValueError:
        raise UsageError(
            f"--faster takes a pattern and a factor, such as aten::mm=2, not {text!r}."
        ) from None


def check_speedups(faster: Mapping[str, float]) -> None:
    for pattern, factor in faster.items():
        if not isinstance(pattern, str) or not pattern.strip():
            raise UsageError("--faster takes a pattern and a factor, such as aten::mm=2.")
        if not isinstance(factor, int | float) or not factor >= _SLOWEST_FACTOR:
            raise UsageError(
                f"The factor for {pattern!r} must be a number above 0, not {factor!r}. "
                "2 is twice as fast, 0.5 half as fast, and inf takes no time."
            )


class Prediction:
    """The totals, notes and warnings for some changes made together."""

    def __init__(
        self,
        path: CriticalPath,
        ranks: list[Located],
        faster: Mapping[str, float],
        assume: Sequence[str],
    ) -> None:
        self._path, self._ranks = path, ranks
        self.notes: list[str] = []
        self.warnings: list[Notice] = []
        left = [np.ones(len(rank.pieces.start)) for rank in ranks]
        self._without: Mask | None = None
        for pattern, factor in faster.items():
            for share, chosen in zip(left, self._matching(pattern, factor), strict=True):
                share[chosen] /= factor
        for name in dict.fromkeys(assume):
            change = NAMED[name](path)
            if not _applies(change):
                message = f"--assume {name} changes nothing here. {_WHY_NOT[name]}"
                self.warnings.append(Notice("nothing_to_change", message))
            for share, rank, saved in zip(left, ranks, change.saved or (), strict=False):
                share *= 1.0 - saved[rank.origin]
            if change.without is not None:
                self._without = change.without

        predicted, least, most = path.replay.bounds(self._savings(left), self._without)
        steps = len(ranks[path.part].trace.steps)
        before, after = (format_ns(time / max(steps, 1)) for time in (path.length, predicted))
        what = "the mean step" if steps else "the run"
        self.notes.insert(0, f"After the change, {what} would take {after} instead of {before}.")
        recording = self._recording_shares()
        plain = [1 - share for share in recording]
        both = [share * rest for share, rest in zip(left, plain, strict=True)]
        certain = math.isclose(least, most, rel_tol=1e-4)
        self.totals: dict[Column, Any] = {
            columns.PREDICTED: microseconds(round(predicted)),
            _hidden(columns.LEAST, certain): microseconds(round(least)),
            _hidden(columns.MOST, certain): microseconds(round(most)),
            columns.SPEEDUP: path.length / predicted if predicted >= 1 else None,
            columns.UNPROFILED: microseconds(round(path.replay.time(self._savings(plain)))),
            columns.PREDICTED_UNPROFILED: microseconds(
                round(path.replay.time(self._savings(both), self._without))
            ),
        }

    def _savings(self, left: list[Floats]) -> Floats:
        return savings(self._path, [rank.pieces for rank in self._ranks], [1 - s for s in left])

    def _matching(self, pattern: str, factor: float) -> list[Mask]:
        found = [_matching_pieces(rank, pattern) for rank in self._ranks]
        names = sorted({name for _, own in found for name in own})
        if not names:
            raise _no_match(pattern, self._ranks)
        shown = format_list(map(clipped, names), 4)
        speed = "Taking no time" if math.isinf(factor) else f"{factor:g} times as fast"
        self.notes.append(f"{speed}: {shown}.")
        return [chosen for chosen, _ in found]

    def _recording_shares(self) -> list[Floats]:
        """The profiler's share of each piece. Each piece of a thread begins at one of its hooks."""
        fitted = self._fitted_cost()
        cost = fitted or _USUAL_RECORDING_NS
        hooks = [_MODULE_HOOK_NS * (not fitted) * _at_module_label(rank) for rank in self._ranks]
        how = "from this run's unprofiled steps" if fitted else "assumed"
        labels = f" and {format_ns(2 * (cost + _MODULE_HOOK_NS))} a module call"
        self.notes.append(
            f"The profiler's cost is taken as {format_ns(2 * cost)} an event"
            f"{labels if any(map(np.any, hooks)) else ''} ({how})."
        )
        return [
            np.minimum((cost + hook) / rank.pieces.duration, 1) * rank.pieces.is_on(*_ON_THREADS)
            for rank, hook in zip(self._ranks, hooks, strict=True)
        ]

    def _fitted_cost(self) -> float | None:
        """The cost at each hook that explains the overhead which the run measured, if one can."""
        path, trace = self._path, self._ranks[self._path.part].trace
        recorded, unprofiled = (
            [step.wall_ns for step in timed_steps(trace.run, trace.process, phase)]
            for phase in ("recorded", "unprofiled")
        )
        if not (recorded and unprofiled) or is_within_spread(median(recorded), unprofiled):
            return None
        overhead = path.length * (1 - median(unprofiled) / median(recorded))
        times = np.concatenate(
            [
                path.on_path(part, rank.pieces)[rank.pieces.is_on(*_ON_THREADS)]
                for part, rank in enumerate(self._ranks)
            ]
        )
        times = np.sort(times[times > 0])
        # No piece can lose more than its length, so the longer ones make up the rest.
        lost = np.cumsum(times) + times * np.arange(len(times))[::-1]
        cost = float(np.interp(overhead, np.append(0, lost), np.append(0, times)))
        # More than that is not the hooks' doing, but a change in the machine or the work.
        return cost if 0 < cost <= _MOST_RECORDING_NS else None


def _at_module_label(rank: Located) -> Mask:
    """The pieces that begin as a module's label opens or closes."""
    modules = rank.trace.modules
    edges = np.append(modules.start, modules.start + modules.nested_duration)
    return np.isin(rank.pieces.start, edges)


_WHY_NOT = {
    "no-launch-cost": "No device work was recorded.",
    "no-syncs": "The host never waits for recorded device work.",
    "data-ready": "No DataLoader ran. Give your own loading the label `data`, or use --faster.",
    "free-communication": "No collective was recorded.",
    "no-straggler": "It needs the traces of several ranks, of which one is slower.",
}


def _applies(change: Change) -> bool:
    return any(part is not None and part.any() for part in (*(change.saved or ()), change.without))


def _hidden(column: Column, when: bool) -> Column:
    return hiding([column], column.key, when=when)[0]


def _matching_pieces(rank: Located, pattern: str) -> tuple[Mask, set[str]]:
    """The pieces of the matching kernels, and of all inside matching operators, labels and modules.

    Also gives the names that matched. Python functions are tried only where nothing else matches.
    """
    trace, pieces, matches = rank.trace, rank.pieces, matcher(pattern)
    host, nodes = trace.host, rank.places.tree.nodes
    names = names_of(trace)
    wanted = np.array([name not in _NOT_WORK and matches(name) for name in names], bool)
    wanted[: len(trace.names)] |= trace.names_where(matches)
    if pattern != Unnamed.PYTHON.value:
        wanted[Unnamed.PYTHON.number] = False
    roots = wanted[host.name] & (host.kind != Kind.STEP.value)
    chosen = wanted.take(pieces.name) | lookup(host.in_subtrees(roots), pieces.row, False)
    used = np.concatenate([host.name[roots], pieces.name[wanted.take(pieces.name)]])
    found = {names[name] for name in np.unique(used).tolist()}

    modules = np.array([matches(n.name) or matches(n.type or "") for n in nodes], bool)
    if modules.any():
        parents = np.array([node.parent for node in nodes], np.int32)
        chosen |= lookup(nesting.nearest_marked(parents, modules), rank.module) >= 0
        found |= {node.name for node, matched in zip(nodes, modules, strict=True) if matched}
    frames = trace.frames
    if not found and (called := wanted[frames.name]).any():
        inside = frames.in_subtrees(called)
        of_rows = lookup(inside, frames.innermost(host.track, host.start), False)
        chosen = lookup(of_rows, pieces.row, False)
        python, moments = rank.python
        chosen[python] = lookup(inside, frames.innermost(moments.track, moments.time), False)
        found = {names[name] for name in np.unique(frames.name[called]).tolist()}
    return chosen & ~pieces.is_on(Spent.LATENCY), found


def _no_match(pattern: str, ranks: list[Located]) -> UsageError:
    known = set()
    for rank in ranks:
        trace = rank.trace
        names, host = names_of(trace), trace.host
        used = np.append(host.name[host.kind != Kind.STEP.value], trace.device.name)
        known |= {names[name] for name in np.flatnonzero(np.bincount(used)).tolist()}
        known |= {node.name for node in rank.places.tree.nodes}
    # A slip in the last part of a name should find it, whatever comes before.
    spellings = {
        part.casefold()[:200]: name
        for name in sorted(known, key=len, reverse=True)
        for part in (name, name.partition("(")[0].partition("<")[0].rpartition("::")[2])
    }
    near = difflib.get_close_matches(pattern.casefold().strip("*")[:200], spellings, 5, 0.5)
    suggestion = (
        f" Did you mean {format_list(dict.fromkeys(map(spellings.get, near)))}?" if near else ""
    )
    return UsageError(
        f"No kernel, operator, label or module matches {pattern!r}.{suggestion} "
        "`opscope ops` and `opscope modules` list the names."
    )


def largest_gains(path: CriticalPath, rows: list[Row]) -> list[Row]:
    """The rows of the path that would gain most if they took half the time."""
    names = [np.array(names_of(part.trace), object) for part in path.graph.parts]
    found: list[Row] = []
    for row in [row for row in rows if row["name"] not in _NOT_WORK][:_GAINS_TRIED]:
        if found and row["path_percent"] < _NOTABLE_PERCENT:
            break
        # Nothing gains more than it takes off the path, and the rows come longest first.
        if (
            len(found) >= _GAINS_LISTED
            and found[_GAINS_LISTED - 1]["gain_us"] >= row["path_us"] / 2
        ):
            break
        kind = Spent[row["kind"].upper()].value
        chosen = [
            (own == row["name"]).take(pieces.name) & (pieces.spent == kind)
            for own, pieces in zip(names, path.pieces, strict=True)
        ]
        found.append({**row, **_gain(path, Change(chosen, share=0.5))})
        found.sort(key=lambda row: -row["gain_us"])
    return found[:_GAINS_LISTED]


def named_gains(path: CriticalPath) -> Iterator[Row]:
    """What each of the named changes would gain, of those that change anything."""
    devices = any(part.trace.has_device_time for part in path.graph.parts)
    needs = {"no-launch-cost": devices, "no-syncs": devices, "no-straggler": len(path.pieces) > 1}
    for name, make in NAMED.items():
        if needs.get(name, True) and _applies(change := make(path)):
            yield {"change": name, **_gain(path, change)}


def _gain(path: CriticalPath, change: Change) -> Row:
    time = gain(path, change)
    return {"gain_us": microseconds(time), "gain_percent": 100 * time / path.length}
