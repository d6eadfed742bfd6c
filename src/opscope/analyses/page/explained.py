"""The timeline's layers that are worked out: a device's gaps, and what analyses draw."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opscope.analyses.page.layers import Fact, Heading, Layer, grouped
from opscope.analyses.page.recorded import ANALYSES, STREAMS, Recorded
from opscope.derived.gaps import device_gaps
from opscope.derived.host_activity import Cause
from opscope.model.arrays import Integers, Rows, distinct_pairs, group_by, sum_by
from opscope.model.intervals import IntervalSet
from opscope.model.page import Category
from opscope.model.report import Chart

_WAITS_WHILE = {
    Cause.DATA_LOADING: "the host fetches a batch",
    Cause.HOST_SYNC: "the host is in a synchronisation, or is catching up after one",
    Cause.LAUNCH_BOUND: "the host dispatches operators and launches kernels",
    Cause.PYTHON: "the host runs Python, and no operator",
    Cause.STREAM_WAIT: "its queued work waits for another stream",
    Cause.CPU_OPERATOR: "the host runs an operator that launches nothing",
    Cause.ALLOCATION: "the host gets memory from the driver, or returns it",
    Cause.DRIVER_STALL: "one runtime call stalls, as a kernel's first launch does",
    Cause.COMPILATION: "torch.compile compiles or autotunes",
    Cause.HOST_COLLECTIVE: "the host is in a collective",
    Cause.DEVICE_LATENCY: "work that is already queued starts",
    Cause.OPERATOR_STALL: "the host stays long in one operator before it launches",
}


def gap_layers(recorded: Recorded) -> Iterator[Layer]:
    """For each device a row of gaps, named by their main cause, and below it one of all causes."""
    trace = recorded.trace
    for device, gaps in device_gaps(trace).items():
        heading = Heading((STREAMS, device, 1, 0, 0), f"{device} idle", -1, "Device idle", True)
        slices = gaps.slices.where(np.argsort(gaps.slices.start, kind="stable"))
        cause = slices.cause.astype(np.int32)
        gap, part, pair = distinct_pairs(np.searchsorted(gaps.start, slices.start, "right"), cause)
        main = np.full(len(gaps.start), Cause.UNKNOWN, np.int32)
        by_time = np.argsort(sum_by(pair, slices.duration, len(gap)), kind="stable")
        main[gap[by_time] - 1] = part[by_time]

        facts = {
            "name": Fact(main, lambda number: f"idle: {_words(number)}"),
            "note": Fact(main, lambda number: _explanation(number, "mostly waits")),
            "stretch": _same(device, len(main)),
        }
        ended_by = gaps.ended_by + len(trace.host)
        yield _layer(heading, 0, Category.GAP, gaps.start, gaps.end, facts, ended_by)
        facts = recorded.facts_of(slices.row, slices.row) | {
            "name": Fact(cause, _words),
            "cause": Fact(cause, lambda number: Cause(number).word),
            "note": Fact(cause, lambda number: _explanation(number, "waits")),
            "stretch": _same(device, len(cause)),
        }
        end = slices.start + slices.duration
        yield _layer(heading, 1, Category.CAUSE, slices.start, end, facts, slices.row)


def _words(cause: int) -> str:
    return Cause(cause).word.replace("_", " ")


def _explanation(cause: int, verb: str) -> str:
    if reason := _WAITS_WHILE.get(Cause(cause)):
        return f"The device {verb} while {reason}."
    return "The trace does not say why the device waits."


def chart_layers(recorded: Recorded, charts: Sequence[Chart]) -> Iterator[Layer]:
    """A track for each chart, and a strip on each thread or stream that its stretches lie on."""
    for number, chart in enumerate(charts):
        values = chart.table.values
        start, duration = (
            np.rint(np.asarray(values[key], float) * 1000).astype(np.int64)
            for key in (chart.x, chart.y[0])
        )
        end = start + duration
        name = _fact(values[chart.series]) if chart.series else _same(chart.title, len(end))
        facts = {"name": name}
        if chart.details:
            facts["note"] = facts["stretch"] = _fact(values[chart.details[0]])
        heading = Heading((ANALYSES, "", number, 0, 0), chart.title, -1, chart.title, True)
        yield _layer(heading, 0, Category.STRETCH, start, end, facts)

        track = np.asarray(values.get("track", []), np.int64)
        on_tracks = np.flatnonzero(track >= 0)
        for rows in group_by(on_tracks, track[on_tracks]):
            strip = IntervalSet.of(start[rows], end[rows])
            heading = recorded.headings[track[rows[0]]]
            facts = {"name": _same(chart.title, len(strip))}
            yield _layer(heading, -1 - number, Category.STRIP, strip.start, strip.end, facts)


def unrecorded_layers(recorded: Recorded) -> Iterator[Layer]:
    """The time between windows, which would otherwise look idle."""
    if between := IntervalSet.of_pairs(recorded.trace.windows).gaps():
        heading = Heading((ANALYSES, "", -1, 0, 0), "Between recordings", is_pinned=True)
        facts = {"name": _same("not recorded", len(between))}
        yield _layer(heading, 0, Category.LABEL, between.start, between.end, facts)


def _same(text: str, size: int) -> Fact:
    return Fact(np.zeros(size, np.int32), lambda _: text)


def _fact(values: Sequence[Any]) -> Fact:
    numbers: dict[Any, int] = {}
    each = np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int32)
    return Fact(each, ["" if value is None else str(value) for value in numbers].__getitem__)


def _layer(
    heading: Heading,
    depth: int,
    category: Category,
    start: Integers,
    end: Integers,
    facts: dict[str, Fact],
    parent: Rows | None = None,
) -> Layer:
    size = len(start)
    # They are no calls, so a search for an operator does not count them.
    counted = np.zeros(size, bool)
    group, groups = grouped(np.full(size, category, np.uint8), end - start, counted, facts)
    return Layer(
        headings=[heading],
        heading=np.zeros(size, np.int32),
        depth=np.full(size, depth, np.int32),
        start=start,
        duration=end - start,
        parent=np.full(size, -1, np.int32) if parent is None else parent,
        selected=~counted,
        counted=counted,
        group=group,
        groups=groups,
    )
