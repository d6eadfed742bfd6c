"""Time by line of the user's own source."""

from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from opscope.analyses import columns
from opscope.analyses.columns import DEVICE_TIME, FILE, LINE, steps_total
from opscope.analyses.inputs import Source, as_trace, check_choice
from opscope.analyses.registry import Option
from opscope.derived.attribution import Attribution, attribute
from opscope.derived.graph_calls import graph_calls
from opscope.derived.operators import in_operators
from opscope.derived.phases import Phase, host_phases
from opscope.derived.python_time import python_time
from opscope.derived.source_lines import LibraryLines, Precision
from opscope.derived.source_text import local_texts
from opscope.derived.window_headers import window_headers
from opscope.model.arrays import Integers, lookup, sum_by
from opscope.model.errors import UsageError
from opscope.model.formatting import format_location
from opscope.model.kinds import Kind
from opscope.model.report import Column, Notice, Report, Row, Table, Unit, microseconds
from opscope.model.trace import Trace
from opscope.model.user_code import is_user_file

NO_LINE = "[no line of yours]"
Order = Literal["time", "host", "device", "memory", "source"]
OPTIONS = (
    Option(
        "--sort",
        "the order of the lines (default: device time where there is any, else host time)",
        choices=get_args(Order),
    ),
    Option("--library", "show the lines of libraries too (default: if one of yours has it all)"),
    Option("--own", "show only your own lines, even if they say nothing"),
)

FUNCTION = Column(
    "function", "Function", "The function that the line is in.", Unit.NAME, drop_order=7
)
TEXT = Column("text", "Source", "The line's text.", Unit.CODE)
_OTHER = "For a line that is no part of a pass, such as the optimizer's: its"
OF_LINES = (
    FILE,
    LINE,
    Column(
        "total_percent",
        "Total %",
        "Its share of all device time or, without a device, of all operator and Python time.",
    ),
    Column("device_us", "{device}", "The device work of its operators, backward too."),
    Column("cpu_us", "Op CPU", "The host time of its operators, backward included."),
    Column(
        "python_us",
        "Python",
        "Its host time outside operators: Python, numpy, waiting.",
        drop_order=1,
    ),
    Column(
        "forward_device_us",
        "Fwd {device}",
        "`device_us` outside backward.",
        drop_order=5,
        gives_way_to="other_device_us",
    ),
    Column(
        "forward_cpu_us",
        "Fwd CPU",
        "`cpu_us` outside backward.",
        drop_order=5,
        gives_way_to="other_cpu_us",
    ),
    Column("backward_device_us", "Bwd {device}", "The backward part of `device_us`.", drop_order=3),
    Column("backward_cpu_us", "Bwd CPU", "The backward part of `cpu_us`.", drop_order=4),
    Column("other_device_us", "Other {device}", f"{_OTHER} `forward_device_us`.", drop_order=5),
    Column("other_cpu_us", "Other CPU", f"{_OTHER} `forward_cpu_us`.", drop_order=5),
    Column(
        "operators",
        "Ops",
        "Operator calls, without those made by other operators.",
        Unit.COUNT,
        drop_order=6,
    ),
    Column("allocated_bytes", "Allocated", "All that it allocated, freed or not.", drop_order=2),
    FUNCTION,
    TEXT,
)
ALL_CPU = Column("cpu_us", "Operator CPU time", "The host time of all operators.")
ALL_PYTHON = Column("python_us", "Python time", "All host time between operators.")
ON_LINES = Column(
    "on_lines_percent", "On lines", "The share of operator host time that has a line."
)
PRECISION = Column(
    "precision",
    "Precision",
    "What the trace gives: `exact` lines, the lines of `calls`, whole `functions`, or `none`.",
    data_only=True,
)
LIBRARY = Column(
    "library", "Library lines", "Whether libraries' lines are rows too.", Unit.FLAG, data_only=True
)

#: The user's lines say nothing if one of them has this share of the time that any of them has.
_ONE_LINE_HAS_IT_ALL = 0.9
_LIBRARY_CALLS = (
    "A library's lines are those that call a module, an optimizer or a data loader. "
    "With --stacks, its other work is shown at the first line of its function."
)
_CALLS_ONLY = (
    "These are the lines that call a module, an optimizer or a data loader; any other operator "
    "counts for the module call around it. For the line of every operator, record with --stacks."
)
_WARNINGS = {
    Precision.FUNCTIONS: Notice(
        "lines_by_function",
        "torch's stacks name only a function's first line, so each row is a whole function. "
        "Record with `opscope run --stacks` for the line of each call.",
    ),
    Precision.NONE: Notice(
        "no_lines",
        "The trace names no line outside Python and its installed packages. "
        "Record with `opscope run --stacks`, or with with_stack=True.",
    ),
}


def lines(
    trace: Source, *, sort: Order = "time", library: bool = False, own: bool = False
) -> Report:
    """Each operator's time, given to the innermost line of your own source (table ``lines``).

    Backward work goes to the line whose forward made it. What has no line is in the last row, so
    the rows add up to the whole. Libraries' lines are skipped, unless your own say nothing.

    Args:
        trace: A :class:`Trace`, the path of a trace or a run folder, or a profiler that has run.
        sort: ``time`` is device time where there is any, else host time, Python included;
            ``source`` is by file and line.
        library: Give time to the lines of libraries too, other than torch and Python's own.
        own: Never do so.
    """
    check_choice(sort, get_args(Order), "sort by")
    if library and own:
        raise UsageError("--library and --own contradict each other. Give one of them.")
    trace = as_trace(trace)
    attribution = attribute(trace)
    figures = _figures(attribution)
    notes = [_CALLS_ONLY] * (attribution.source.precision is Precision.CALLS)
    if library or (not own and (why := _why_they_say_nothing(attribution, figures))):
        wider = Attribution(trace, library=True)
        more = _figures(wider)
        is_library = [not is_user_file(place.file) for place in wider.source.lines]
        in_libraries = _time(more)[:-1][np.array(is_library, bool)].sum()
        if library or 2 * in_libraries > _time(more).sum():
            attribution, figures = wider, more
            notes = [] if library else [f"{why}, so libraries' lines are shown; --own hides them."]
            notes += [_LIBRARY_CALLS] * bool(in_libraries and len(trace.modules))
            notes += ["No library's line is known in this trace."] * (not in_libraries)
    precision = attribution.source.precision
    whole = {key: microseconds(int(sums.sum())) for key, sums in figures.items()}
    on_lines = microseconds(int(figures["cpu_us"][:-1].sum()))

    warnings = [*trace.warnings, *window_headers(trace).warnings]
    warnings += [_WARNINGS[precision]] if precision in _WARNINGS else []
    needed = {"device": "device_us", "memory": "allocated_bytes"}.get(sort)
    if needed is not None and needed not in figures:
        warnings.append(columns.cannot_sort(sort, by_memory=sort == "memory"))
    return Report(
        f"Lines in {trace.source}",
        totals={
            **steps_total(len(trace.steps)),
            ALL_CPU: whole["cpu_us"],
            ALL_PYTHON: whole["python_us"],
            DEVICE_TIME.for_device(trace.device_label): whole.get("device_us"),
            ON_LINES: 100 * on_lines / whole["cpu_us"] if whole["cpu_us"] else None,
            PRECISION: precision.value,
            LIBRARY: isinstance(attribution.source, LibraryLines),
        },
        tables=[_table(_rows(attribution, figures, sort), trace)],
        warnings=warnings,
        notes=[*trace.notes, *notes],
    )


def _time(figures: dict[str, Integers]) -> Integers:
    """What lines are ranked by."""
    return figures.get("device_us", figures["cpu_us"] + figures["python_us"])


def _why_they_say_nothing(attribution: Attribution, figures: dict[str, Integers]) -> str | None:
    """As under a trainer, where one line of the user's calls everything."""
    time = _time(figures)
    if not time[:-1].any():
        return "No line of yours ran an operator"
    top = time[:-1].argmax()
    # In a training loop of the user's own, the optimizer has a line to itself.
    updating = attribution.line[host_phases(attribution.trace) == Phase.OPTIMIZER]
    is_own_loop = (updating >= 0).any() and top not in updating
    if is_own_loop or time[top] < _ONE_LINE_HAS_IT_ALL * time[:-1].sum():
        return None
    place = format_location(*attribution.source.lines[top][:2])
    return f"Of your own lines, {place} has {time[top] / time[:-1].sum():.0%} of the time"


def _figures(attribution: Attribution) -> dict[str, Integers]:
    """Sums by line and, last, for no line. An absent key was not recorded."""
    trace, source = attribution.trace, attribution.source
    host, device, memory = trace.host, trace.device, trace.memory

    def by_line(line: Any, values: Any) -> Integers:
        known = sum_by(line, values, len(source.lines))
        return np.append(known, values.sum(dtype=np.int64) - known.sum())

    line, is_work = attribution.line, in_operators(trace)
    backward = host_phases(trace) == Phase.BACKWARD
    time = host.self_time * (host.selected & is_work)
    is_call = (host.kind == Kind.OPERATOR) & host.selected
    is_call &= ~lookup(is_work & host.selected, host.parent, False)
    is_call[[row for row, sites in graph_calls(trace).items() if sites and host.selected[row]]] = (
        True
    )
    pieces = python_time(trace, source.delimiters)
    running = source.at(pieces.track, pieces.start, pieces.row)
    figures = {
        "cpu_us": by_line(line, time),
        "backward_cpu_us": by_line(line, time * backward),
        "forward_cpu_us": by_line(line, time * ~backward),
        "other_cpu_us": by_line(line, time * (~backward & (host_phases(trace) != Phase.FORWARD))),
        "operators": by_line(line, is_call),
        "python_us": by_line(running, pieces.duration * ((running >= 0) | (pieces.row >= 0))),
    }
    if trace.has_device_time:
        row, time = device.issuer, device.duration * device.selected
        figures["device_us"] = by_line(lookup(line, row), time)
        figures["backward_device_us"] = by_line(lookup(line, row), time * lookup(backward, row, 0))
        figures["forward_device_us"] = figures["device_us"] - figures["backward_device_us"]
    if len(memory):
        records = np.flatnonzero(memory.selected & ~memory.out_of_memory & (memory.size > 0))
        places = attribution.lines_at(attribution.memory_timestamps(records))
        figures["allocated_bytes"] = by_line(places, memory.size[records])
    return figures


def _rows(attribution: Attribution, figures: dict[str, Integers], sort: str) -> list[Row]:
    places = attribution.source.lines
    host_time = figures["cpu_us"] + figures["python_us"]
    time = _time(figures)
    order = sorted(range(len(places)), key=lambda number: places[number][:2])
    if sort != "source":
        first = {"host": host_time, "memory": figures.get("allocated_bytes", time)}.get(sort, time)
        order.sort(key=lambda number: (-first[number], -host_time[number]))
    is_used = np.any(list(figures.values()), axis=0)
    is_ours = len(attribution.trace.lines) or len(attribution.trace.modules)
    texts = [*([place.text for place in places] if is_ours else local_texts(places)), NO_LINE]
    rows = []
    for number in [number for number in [*order, len(places)] if is_used[number]]:
        row: Row = {
            key: microseconds(sums[number]) if key.endswith("_us") else int(sums[number])
            for key, sums in figures.items()
        }
        is_other = 2 * row.pop("other_cpu_us") > row["forward_cpu_us"]
        for where in ("cpu", "device") if is_other else ():
            row[f"other_{where}_us"] = row.get(f"forward_{where}_us")
        row["total_percent"] = 100 * int(time[number]) / int(time.sum()) if time.any() else None
        if number < len(places):
            row |= places[number]._asdict()
            if not attribution.source.delimiters:  # Only operators have a call stack.
                row["python_us"] = None
        rows.append(row | {"text": texts[number]})
    return rows


def _table(rows: list[Row], trace: Trace) -> Table:
    forward_only = not any(row["backward_cpu_us"] for row in rows)
    parts = [
        column.key for column in OF_LINES if column.key.startswith(("forward", "backward", "other"))
    ]
    shown = columns.hiding(OF_LINES, *parts, when=forward_only)
    if not any(row["text"] for row in rows if "file" in row):
        shown[shown.index(FUNCTION)] = replace(FUNCTION, drop_order=0)
    return Table.from_rows("lines", "Lines", columns.for_device(shown, trace), rows)
