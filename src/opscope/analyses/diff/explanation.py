"""Where a change in step time went: parts of the step, operators, modules and kernels."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opscope.analyses.columns import hiding
from opscope.analyses.diff import columns, costs
from opscope.analyses.diff.causes import IN_SPEED, Reason, cause_of, is_beyond_noise
from opscope.analyses.diff.costs import Operators, Tallies, Tally, Work, averaged
from opscope.analyses.diff.runs import Run, extent
from opscope.derived.allocations import fullest_uses
from opscope.derived.attribution import attribute
from opscope.derived.gaps import device_gaps
from opscope.derived.steps import completed_bounds
from opscope.model.arrays import lookup
from opscope.model.formatting import clipped, counted, format_list, format_ns
from opscope.model.intervals import IntervalSet
from opscope.model.kinds import Kind
from opscope.model.report import Column, Row, Table, microseconds
from opscope.model.torch_names import STEP_NAME
from opscope.model.trace import Trace

_PARTS = {
    "operators": "The operators' own time",
    "outside_operators": "Python and waiting",
    "idle": "The device ran nothing",
    "overlap": "Work that ran at once, counted twice above",
    "remainder": "Between events, filtered out, or outside the steps",
    "profiler_and_noise": "The judged step less the mean recorded one",
}
_ROWS_SHOWN = 10


@dataclass
class Side:
    """The traces of one side. Its operators are timed on the device if it used one."""

    runs: list[Operators]

    @property
    def traces(self) -> list[Trace]:
        return [run.trace for run in self.runs]

    @property
    def on_device(self) -> bool:
        """Whether its operators are compared by device time, and not by host time."""
        return all(trace.has_device_time for trace in self.traces)

    def work(self, run: Operators) -> Work:
        """The events whose time is compared: device work, or else self time on the host."""
        return run.device_work() if self.on_device else run.host_work()

    def parts(self) -> dict[str, float]:
        """Nanoseconds per recorded step, which add up to its mean length."""
        each = [self._parts_of(run) for run in self.runs]
        return {part: statistics.fmean(run.get(part, 0) for run in each) for part in _PARTS}

    def _parts_of(self, run: Operators) -> dict[str, float]:
        trace, host = run.trace, run.trace.host
        steps = IntervalSet.of(*completed_bounds(trace))
        if not trace.steps:
            steps = IntervalSet.of_pairs([extent(trace)])
        work = self.work(run)
        total = int(work.time.sum())
        if self.on_device:
            used = IntervalSet.of_rows(trace.device, trace.device.selected)
            busy = IntervalSet.of(trace.device.start, trace.device.end)
            parts = {"operators": total, "idle": (steps - busy).length}
        else:
            used = IntervalSet.of_rows(host, host.selected & (host.kind != Kind.HOST_COLLECTIVE))
            outside = int(work.time[lookup(host.kind == Kind.STEP, work.owner, False)].sum())
            parts = {"operators": total - outside, "outside_operators": outside}
        parts["overlap"] = min(used.length - total, 0)
        parts["remainder"] = steps.length - sum(parts.values())
        return {part: time / max(len(trace.steps), 1) for part, time in parts.items()}


class Explanation:
    """The tables that account for the difference between two sides' recorded steps."""

    def __init__(self, base: list[Run], new: list[Run]) -> None:
        traces = [
            [costs.without_graph_keys(run.trace) for run in side if run.trace]
            for side in (base, new)
        ]
        self._other_backend = len({t.device_label for side in traces for t in side}) > 1
        if self._other_backend:
            traces = costs.with_common_names(*traces)
        inner = costs.find_backend_operators(*traces, other_backend=self._other_backend)
        self._backend_operators = sorted(inner)
        self._sides = [Side([Operators(trace, inner) for trace in side]) for side in traces]
        self._parts = [side.parts() for side in self._sides]

    def explain(self, base_step: float, new_step: float) -> tuple[list[Table], list[str]]:
        """The tables that these sides allow, and notes. The typical steps are in nanoseconds."""
        base, new = self._sides
        labels = [side.traces[0].device_label if side.on_device else "CPU" for side in self._sides]
        clocks = dict.fromkeys(f"self {label} time" for label in labels)
        title = f"Operators, by {' against '.join(clocks)} per step"
        operators = self._operators_table("ops", title, Side.work)
        tables, notes = [self._parts_table(base_step, new_step), operators], list(self._notes())
        trees = [attribute(trace).tree for trace in (*base.traces, *new.traces)]
        if all(tree.nodes for tree in trees) and len({tree.has_paths for tree in trees}) == 1:
            tables.append(self._modules_table())
        elif any(tree.nodes for tree in trees):
            notes.append("Modules are not compared: record both sides with `opscope run` for that.")
        if base.on_device and new.on_device:
            # Host time explains more where a device waits for the host.
            title = "Operators, by self CPU time per step, without waits for the device"
            host = self._operators_table("host_ops", title, lambda _, r: r.host_work(waits=False))
            tables += [self._kernels_table(operators), _idle_table(base, new), host]
            if self._other_backend:
                notes.append(
                    "Vendors name kernels differently, so only --table kernels shows them."
                )
        if all(peaks := (_peaks(base), _peaks(new))):
            tables.append(_memory_table(*peaks))
        else:
            notes.append("To compare peak memory, record both sides with --memory.")
        return tables, notes

    def _parts_table(self, *steps: float) -> Table:
        before, after = (
            {**parts, "profiler_and_noise": step - sum(parts.values())}
            for parts, step in zip(self._parts, steps, strict=True)
        )
        rows = [
            {"kind": part, "meaning": _PARTS[part], **_times_row(before[part], after[part])}
            for part in before
            if part == "operators" or max(abs(before[part]), abs(after[part])) >= 1
        ]
        return Table.from_rows("parts", "Parts of a step", columns.OF_PARTS, rows)

    def _notes(self) -> Iterator[str]:
        """Notes on stalls, and on operators whose time was given to their callers."""
        for name, side in zip(("base", "new"), self._sides, strict=True):
            stalls = [] if side.on_device else [np.count_nonzero(r.stalled) for r in side.runs]
            if any(stalls):
                run = max(side.runs, key=lambda run: int(run.stalled.max(initial=0)))
                worst = clipped(run.trace.names[run.trace.host.name[run.stalled.argmax()]])
                yield (
                    f"On the {name} side, {counted(int(sum(stalls)), 'call')} took far longer than "
                    f"in other steps, at worst {worst} by {format_ns(run.stalled.max())}."
                )
        if listed := format_list(self._backend_operators, 1):
            yield (
                f"Where the sides carry out an operator by different means ({listed}), "
                "that operator has their time."
            )

    def _tallies(self, tally: Callable[[Side, Operators], Tallies]) -> list[Tallies]:
        """The base's and the new side's, each as the mean over its runs."""
        return [averaged([tally(side, run) for run in side.runs]) for side in self._sides]

    def _operators_table(self, name: str, title: str, work: Callable[..., Work]) -> Table:
        before, after = self._tallies(lambda side, run: run.by_operator(work(side, run)))
        rows = [
            {
                "name": key,
                **_change_row(before, after, key, _operator_cause(before, after, key, key)),
            }
            for key in {*before, *after}
        ]
        return self._table(name, title, columns.OPERATOR, rows)

    def _modules_table(self) -> Table:
        """A module's cause is that of the operator that changed most in it."""
        before, after = self._tallies(lambda side, run: run.by_module(side.on_device, split=False))
        cells = self._tallies(lambda side, run: run.by_module(side.on_device, split=True))
        operators: dict[str, list[tuple[float, str]]] = defaultdict(list)
        for key in {*cells[0], *cells[1]}:
            old, new = (side.get(key, Tally()).time for side in cells)
            operators[key[0]].append((new - old, key[1]))
        rows = []
        for module in {*before, *after}:
            cause = cause_of(before.get(module), after.get(module))
            if cause.word not in ("new", "gone", "unchanged"):
                grew = after[module].time > before[module].time
                _, name = (max if grew else min)(operators[module])
                word = _operator_cause(cells[0], cells[1], (module, name), name).word
                if word in ("new", "gone"):
                    cause = Reason("other_operators", f"{name} is {word}")
                else:
                    cause = Reason(word, None if word == "outside_operators" else f"in {name}")
            row = _change_row(before, after, module, cause)
            rows.append({"module": module, **row, "base_calls": None, "new_calls": None})
        title = "Modules, forward and backward, without their children, per step"
        return self._table("modules", title, columns.MODULE, rows)

    def _kernels_table(self, operators: Table) -> Table:
        """A kernel that replaced another under the same operator is neither new nor gone."""
        before, after = self._tallies(lambda _, run: run.by_kernel())
        causes = {row["name"]: row["cause"] for row in operators.rows}
        rows = []
        for name in {*before, *after}:
            callers = (after.get(name) or before[name]).kernels
            operator = max(callers, key=callers.__getitem__, default=None)
            old, new = (Tally(s[name].by_signature) if name in s else None for s in (before, after))
            cause = cause_of(old, new)
            if cause.word in ("new", "gone") and causes.get(operator, "").startswith("other_"):
                cause = Reason("other_kernel", f"{cause.word} in {operator}")
            elif operator and not cause.detail:
                cause = Reason(cause.word, f"in {operator}")
            rows.append({"name": name, **_change_row(before, after, name, cause)})
        table = self._table("kernels", "Kernels, per step", columns.KERNEL, rows)
        return replace(table, data_only=self._other_backend)

    def _table(self, name: str, title: str, first: Column, rows: list[Row]) -> Table:
        """A table of the rows that took time, each with its share of the whole change."""
        rows = _ranked([row for row in rows if row["base_us"] or row["new_us"]], first.key)
        before, after = (sum(parts.values()) for parts in self._parts)
        change = microseconds(after - before)
        # Against a sum in which they cancel, shares would run to thousands of percent.
        if change and rows and abs(change) >= abs(rows[0]["delta_us"]) / 3:
            for row in rows:
                row["share_percent"] = 100 * max(-1.0, min(row["delta_us"] / change, 1.0)) + 0.0
        steady = not any(row["stall_us"] for row in rows)
        shown = [first, *hiding(columns.CHANGE_COLUMNS, "stall_us", when=steady)]
        return Table.from_rows(name, title, shown, rows, default_limit=_ROWS_SHOWN)


def _operator_cause(before: Tallies, after: Tallies, key: Any, name: str) -> Reason:
    """Why an operator changed. A change in the step's own time is Python or waiting."""
    cause = cause_of(before.get(key), after.get(key))
    if name == STEP_NAME and cause.word in IN_SPEED:
        return Reason("outside_operators", "Python or waiting")
    return cause


def rounded_us(nanoseconds: float) -> float:
    """Microseconds without floating-point error, and never -0.0."""
    return round(microseconds(nanoseconds), 6) + 0.0


def _times_row(before: float, after: float) -> Row:
    times = {"base_us": microseconds(before), "new_us": microseconds(after)}
    return {**times, "delta_us": rounded_us(after - before)}


def _change_row(before: Tallies, after: Tallies, key: Any, cause: Reason) -> Row:
    base, new = (side.get(key, Tally(variance=0)) for side in (before, after))
    return {
        **_times_row(base.time, new.time),
        "stall_us": rounded_us(new.stalled - base.stalled),
        "base_calls": round(base.calls, 6),
        "new_calls": round(new.calls, 6),
        "beyond_noise": is_beyond_noise(base, new),
        "cause": cause.word,
        "detail": cause.detail,
    }


def _ranked(rows: list[Row], name: str) -> list[Row]:
    return sorted(rows, key=lambda row: (-abs(row["delta_us"]), row[name]))


def _idle_table(base: Side, new: Side) -> Table:
    before, after = _idle_by_cause(base), _idle_by_cause(new)
    rows = [
        {"cause": cause, **_times_row(before[cause], after[cause])} for cause in {*before, *after}
    ]
    title = "Idle time between device events, per step"
    return Table.from_rows("idle", title, columns.OF_IDLE, _ranked(rows, "cause"))


def _idle_by_cause(side: Side) -> dict[str, float]:
    found: dict[str, float] = defaultdict(float)
    for trace in side.traces:
        for gaps in device_gaps(trace).values():
            for cause, time in gaps.slices.by_cause().items():
                found[cause.word] += time / max(len(trace.steps), 1) / len(side.runs)
    return found


def _peaks(side: Side) -> dict[str, int]:
    """Each device's peak, as the median over the runs that recorded it."""
    by_device: dict[str, list[int]] = defaultdict(list)
    for trace in (trace for trace in side.traces if len(trace.memory)):
        for device, use in fullest_uses(trace).items():
            by_device[device].append(use.peak_bytes)
    return {device: statistics.median_high(by_device[device]) for device in sorted(by_device)}


def _main_device(peaks: dict[str, int]) -> str:
    return max(peaks, key=lambda device: (device != "cpu", peaks[device]))


def _memory_table(before: dict[str, int], after: dict[str, int]) -> Table:
    """Each side's main device is set against the other's, whatever they are called."""
    main = _main_device(before), _main_device(after)
    pairs = [main, *((device, device) for device in sorted({*before, *after} - {*main}))]
    rows = []
    for old, new in pairs:
        base_peak, new_peak = before.get(old), after.get(new)
        change = None if base_peak is None or new_peak is None else new_peak - base_peak
        device = old if old == new else f"{old} to {new}"
        peaks = {"base_peak_bytes": base_peak, "new_peak_bytes": new_peak}
        rows.append({"device": device, **peaks, "delta_bytes": change})
    return Table.from_rows("memory", "Peak memory", columns.OF_MEMORY, rows)
