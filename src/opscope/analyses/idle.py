"""When each device waited, and for what."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opscope.analyses.columns import DEVICE, FILE, LINE
from opscope.analyses.inputs import Source, as_trace
from opscope.derived.attribution import attribute
from opscope.derived.device_time import device_time_is_missing, rows_by_device, split_busy
from opscope.derived.gaps import Gaps, device_gaps
from opscope.derived.host_activity import Cause
from opscope.model.arrays import Rows, distinct_pairs, lookup, sum_by
from opscope.model.kinds import Kind
from opscope.model.report import Chart, Column, Report, Row, Table, Unit, microseconds
from opscope.model.torch_names import BACKWARD_WRAPPER
from opscope.model.trace import Trace

SPAN = Column("span_us", "Span", "From its first work to its last, less the time between windows.")
BUSY = Column("busy_us", "Busy", "Time with a kernel, copy or memset on any stream.")
IDLE = Column("idle_us", "Idle", "Time within the span with nothing on any stream.")
IDLE_SHARE = Column("idle_percent", "Idle %", "Idle time as a share of the span.")
COMPUTE = Column(
    "compute_us", "Compute", "Busy with ordinary kernels and no collective.", drop_order=1
)
COPIES = Column("copy_us", "Copies", "Busy with copies and memsets alone.", drop_order=2)
EXPOSED = Column(
    "exposed_communication_us",
    "Exposed comm",
    "Busy with a collective and no ordinary kernel.",
    drop_order=1,
)
OVERLAPPED = Column(
    "overlapped_communication_us",
    "Overlapped comm",
    "Busy with a collective and an ordinary kernel together.",
    drop_order=3,
)
CAUSE = Column("cause", "Cause", "Why the device waited.")
CAUSE_SHARE = Column("share_percent", "Share", "Of the device's idle time.")
GAPS = Column("gaps", "Gaps", "The gaps that it had a part in.", Unit.COUNT, drop_order=4)
OPERATOR = Column(
    "op",
    "Operator",
    "What the host was running. For `python`, what it ran next; for queued work, what launched it.",
    Unit.NAME,
)
LABEL = Column("label", "Within", "The innermost label around that.", Unit.NAME, drop_order=3)
MODULE = Column("module", "Module", "The module around that.", Unit.NAME, drop_order=2)
GAP_START = Column("start_us", "Start", "When the gap began, from the first event.")
ENDED_BY = Column("ended_by", "Ended by", "The work that ended the gap.", Unit.NAME, drop_order=1)

OF_DEVICES = (DEVICE, SPAN, BUSY, IDLE, IDLE_SHARE, COMPUTE, COPIES, EXPOSED, OVERLAPPED)
OF_CAUSES = (DEVICE, CAUSE, IDLE, CAUSE_SHARE, GAPS)
OF_HOST_CODE = (DEVICE, CAUSE, IDLE, GAPS, OPERATOR, LABEL, MODULE, FILE, LINE)
OF_GAPS = (DEVICE, GAP_START, IDLE, CAUSE, OPERATOR, ENDED_BY)

_LONGEST_GAPS = 20


def idle(trace: Source) -> Report:
    """Each device's busy and idle time, with every gap given to a cause and to host code.

    Args:
        trace: A :class:`Trace`, the path of a trace or a run folder, or a profiler that has run.

    Returns:
        A report with the tables ``devices``, ``causes``, ``host_code`` and ``longest_gaps``.
        They are empty for a trace without device work.
    """
    trace = as_trace(trace)
    devices: list[Row] = []
    causes: list[Row] = []
    host_code: list[Row] = []
    longest: list[Row] = []
    for name, rows in rows_by_device(trace).items():
        gaps = device_gaps(trace)[name]
        gaps = replace(gaps, slices=gaps.slices.where(np.argsort(gaps.slices.start, kind="stable")))
        devices.append({"device": name, **_use_of_time(trace, rows, gaps)})
        causes += ({"device": name, **row} for row in _causes(gaps))
        host_code += ({"device": name, **row} for row in _host_code(trace, gaps))
        longest += ({"device": name, **row} for row in _longest(trace, gaps))
    for table in (host_code, longest):
        table.sort(key=lambda row: -row["idle_us"])

    at = {"stretch": "device"}
    tables = [
        Table.from_rows("devices", "Devices", OF_DEVICES, devices, located_by=at),
        Table.from_rows("causes", "Causes", OF_CAUSES, causes, default_limit=None, located_by=at),
        Table.from_rows(
            "host_code", "Host code", OF_HOST_CODE, host_code, default_limit=10, located_by=at
        ),
        Table.from_rows(
            "longest_gaps",
            "Longest gaps",
            OF_GAPS,
            longest,
            default_limit=5,
            located_by={"duration_us": "idle_us"},
        ),
    ]
    return Report(
        f"Idle time in {trace.source}",
        tables=tables,
        warnings=trace.warnings,
        notes=[*trace.notes, *_notes(trace, host_code)],
        charts=_charts(*tables[:2]),
    )


def _charts(devices: Table, causes: Table) -> Iterator[Chart]:
    series = "device" if len(devices) > 1 else None
    yield Chart("bars", "Idle time by cause", causes, "cause", ["idle_us"], series, ["gaps"])
    parts = [part.key for part in (COMPUTE, COPIES, EXPOSED, OVERLAPPED, IDLE)]
    yield Chart("columns", "Each device's time", devices, "device", parts)


def _use_of_time(trace: Trace, rows: Rows, gaps: Gaps) -> Row:
    split = split_busy(trace, rows)
    busy, waiting = split.busy.length, int((gaps.end - gaps.start).sum())
    return {
        "span_us": microseconds(busy + waiting),
        "busy_us": microseconds(busy),
        "idle_us": microseconds(waiting),
        "idle_percent": 100 * waiting / (busy + waiting) if busy + waiting else None,
        "compute_us": microseconds(split.compute.length),
        "copy_us": microseconds(split.copies.length),
        "exposed_communication_us": microseconds(split.exposed_communication.length),
        "overlapped_communication_us": microseconds(split.overlapped_communication.length),
    }


def _by_group(gaps: Gaps, group: Rows, size: int) -> Iterator[tuple[int, Row]]:
    """The time and the number of gaps in each group of the ordered slices, longest first."""
    times = sum_by(group.astype(np.intp, copy=False), gaps.slices.duration, size)
    first = np.searchsorted(gaps.slices.start, gaps.start)
    gap = np.repeat(np.arange(len(first), dtype=np.int32), np.diff(first, append=len(group)))
    group = group.astype(np.min_scalar_type(size))
    order = np.argsort(group, kind="stable")
    group, gap = group.take(order), gap.take(order)
    is_new = np.ones(len(group), bool)
    is_new[1:] = (group[1:] != group[:-1]) | (gap[1:] != gap[:-1])
    counts = np.bincount(group[is_new], minlength=size)
    for number in np.argsort(-times, kind="stable")[: np.count_nonzero(times)].tolist():
        yield number, {"idle_us": microseconds(times[number]), "gaps": int(counts[number])}


def _causes(gaps: Gaps) -> Iterator[Row]:
    whole = microseconds(gaps.slices.length)
    for cause, row in _by_group(gaps, gaps.slices.cause, len(Cause)):
        yield {"cause": Cause(cause).word, **row, "share_percent": 100 * row["idle_us"] / whole}


def _host_code(trace: Trace, gaps: Gaps) -> Iterator[Row]:
    slices, places = gaps.slices, attribute(trace)
    host = trace.host
    operator = lookup(host.name, slices.row)
    around, module, line = (
        lookup(column, slices.row) for column in (host.parent, places.module, places.line)
    )
    # Python runs before its operator, and so perhaps under another label or on another line.
    python = np.flatnonzero((slices.cause == Cause.PYTHON) & (slices.row >= 0))
    middle = slices.start[python] + slices.duration[python] // 2
    moments = places.timestamps(host.track[slices.row[python]], middle)
    around[python] = moments.row
    for known, at in ((module, places.modules_at), (line, places.lines_at)):
        if (known >= 0).any():
            found = at(moments)
            known[python] = np.where(found >= 0, found, known[python])
    label = lookup(host.name, lookup(host.nearest(host.kind == Kind.LABEL), around))

    group = slices.cause
    for key in (operator, label, module, line):
        group = distinct_pairs(group, key)[2]
    example_of = np.zeros(group.max(initial=0) + 1, np.intp)
    example_of[group] = np.arange(len(group))
    for number, row in _by_group(gaps, group, len(example_of)):
        example = example_of[number]
        source = places.source.lines[line[example]] if line[example] >= 0 else None
        yield {
            "cause": Cause(slices.cause[example]).word,
            **row,
            "op": _name(trace, operator[example]),
            "label": _name(trace, label[example]),
            "module": places.tree.nodes[module[example]].name if module[example] >= 0 else None,
            "file": source and source.file,
            "line": source and source.line,
        }


def _longest(trace: Trace, gaps: Gaps) -> Iterator[Row]:
    slices = gaps.slices
    for gap in np.argsort(gaps.start - gaps.end, kind="stable")[:_LONGEST_GAPS]:
        first, stop = np.searchsorted(slices.start, (gaps.start[gap], gaps.end[gap]))
        own = slices.where(np.arange(first, stop))
        cause = Cause(int(np.bincount(own.cause, own.duration).argmax()))
        own = own.due_to(cause)
        blamed = own.row[own.duration.argmax()]
        yield {
            "start_us": microseconds(gaps.start[gap]),
            "idle_us": microseconds(gaps.end[gap] - gaps.start[gap]),
            "cause": cause.word,
            "op": _name(trace, trace.host.name[blamed]) if blamed >= 0 else None,
            "ended_by": _name(trace, trace.device.name[gaps.ended_by[gap]]),
        }


def _name(trace: Trace, number: int) -> str | None:
    return trace.names[number].removeprefix(BACKWARD_WRAPPER) if number >= 0 else None


def _notes(trace: Trace, host_code: list[Row]) -> Iterator[str]:
    if device_time_is_missing(trace):
        yield (
            "The device's own work was not recorded, so its idle time is unknown. Give torch's "
            "profiler the device among its activities, as `opscope run` does."
        )
    elif not trace.has_device_time:
        yield (
            "No device work was recorded, so there is no idle time to explain. For the time that "
            "a CPU run waits for data or spends in Python, see `opscope summary`."
        )
    elif any(row["op"] for row in host_code) and not any(row.get("file") for row in host_code):
        yield "For files and lines, record with `opscope run --stacks`."
