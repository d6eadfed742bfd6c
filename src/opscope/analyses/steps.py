"""Every step of the run, recorded or not."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.analyses import run_words
from opscope.analyses.columns import FILE, LINE, steps_total
from opscope.analyses.findings.evidence import Evidence
from opscope.analyses.findings.whole_run import slow_steps, too_many_threads
from opscope.analyses.inputs import Source, as_trace
from opscope.derived.odd_steps import odd_steps, window_doubt
from opscope.derived.phases import Phase, phase_times
from opscope.derived.steps import step_times
from opscope.derived.whole_run import Times, WholeRun, is_narrowed, run_of
from opscope.model.formatting import counted, format_ns
from opscope.model.history import COLD_STEPS, PHASES, StepHistory
from opscope.model.report import Chart, Column, Place, Report, Row, Table, Unit, microseconds
from opscope.model.steps import step_bounds
from opscope.model.trace import Trace

RUN_STEPS = Column("run_steps", "Steps in the run", "Every step that was timed.", Unit.COUNT)
SLOW_STEPS = Column("slow_steps", "Slow steps", "Those far longer than the median.", Unit.COUNT)
LOOP_TIME = Column("loop_us", "Loop time", "All the steps after start-up.")
PERCENTILES = {
    0.5: Column("p50_us", "Median", "The median step or request, with the profiler off."),
    0.9: Column("p90_us", "90th percentile", "Nine in ten took no longer."),
    0.99: Column("p99_us", "99th percentile", "99 in 100 took no longer."),
}
LONGEST = Column("max_us", "Longest", "The longest step after start-up.")
CPU_TIME = Column(
    "cpu_time_us",
    "CPU time",
    "Of all the process's threads in a step, or of a request's own. A total is the median.",
)
DATA_SHARE = Column("data_percent", "Data wait", "The share of the loop spent in DataLoaders.")
GC_SHARE = Column("gc_percent", "Garbage collection", "The share spent in Python's collector.")
CORE_SHARE = Column(
    "core_wait_percent", "Core wait", "The share in which the loop was ready, but had no core."
)
DRIFT = Column(
    "drift_percent",
    "Drift",
    "How much longer the median step is in the last fifth of the run than in the first.",
    signed=True,
)
PERIOD = Column("period", "Every", "How many steps apart the slow ones come.", Unit.COUNT)

CAUSE = Column("cause", "Cause", "What most of the delay went to.", data_only=True)
DOING = Column("doing", "Doing", "The same in words.")
OF_STEPS = (
    Column("step", "Step", "The step's number.", Unit.INDEX),
    Column("count", "Steps", "How many like steps the row is the mean of.", Unit.COUNT),
    Column("step_us", "Step time", "Its wall time."),
    CPU_TIME,
    Column("data_us", "Data wait", "Its time in DataLoaders.", drop_order=1),
    Column("gc_us", "GC", "Its pauses for garbage collection.", drop_order=2),
    Column("core_wait_us", "Core wait", "Ready to run, but with no core.", drop_order=3),
    Column("recorded", "Recorded", "Whether it is in the trace.", Unit.FLAG, data_only=True),
    Column("typical", "Typical", "Neither start-up, slow nor odd.", Unit.FLAG, data_only=True),
    Column("kind", "Kind", "`start_up`, `slow`, `recorded` or `typical`."),
    CAUSE,
    *(replace(column, data_only=True) for column in (DOING, FILE, LINE)),
)
OF_TIME = (
    Column(
        "part", "Part", "A cause, `start_up`, `steps`, `after_steps` or `opscope`.", data_only=True
    ),
    replace(DOING, title="Part"),
    Column("time_us", "Time", "Its wall time."),
    Column("time_percent", "Time %", "Its share of the run, from `import torch` on."),
)
OF_SLOW = (
    CAUSE,
    DOING,
    Column("count", "Steps", "How many slow steps did it.", Unit.COUNT),
    Column("step", "First", "The first of them.", Unit.INDEX, drop_order=2),
    replace(PERIOD, drop_order=1),
    Column("lost_us", "Lost", "The time that it added to them."),
    FILE,
    LINE,
    Column(
        "stack", "Stack", "Your calls that led there, outermost first.", Unit.CODE, data_only=True
    ),
)

_STEPS_SHOWN = 10
_CAUSES_SHOWN = 6
_NOTABLE_DRIFT = 1.25


def steps(trace: Source) -> Report:
    """Every step's time, with percentiles, drift, and what the slow ones did.

    A run folder has all of the run's steps. Any other trace has those that were recorded.

    Args:
        trace: A :class:`Trace`, the path of a trace or a run folder, or a profiler that has run.

    Returns:
        A report with the tables ``time``, ``slow``, ``longest`` and ``steps``.
    """
    trace = as_trace(trace)
    is_whole = run_of(trace) is not None
    run, evidence = run_of(trace) or _timed_steps(trace), Evidence(trace)
    table = _step_table(trace, run, is_whole)
    tables = [_time_table(run), _slow_table(run)] if is_whole else []
    charts = [
        Chart(
            "dots",
            "Every step",
            table,
            "step",
            ["step_us"],
            series="kind",
            details=["cpu_time_us", "data_us", "gc_us", "doing"],
            baseline=run.typical_ns and microseconds(run.typical_ns),
        )
    ]
    return Report(
        f"Steps of {trace.source}",
        lead=[run_words.time_sentence(run)] if is_whole else [],
        totals=_totals(trace, run, table, is_whole),
        tables=[*tables, _longest(table), table],
        findings=[f for rule in (slow_steps, too_many_threads) for f in rule.findings(evidence)],
        warnings=trace.warnings,
        notes=[*_notes(trace, run, is_whole), *trace.notes],
        charts=charts if len(table) else [],
    )


def _timed_steps(trace: Trace) -> WholeRun:
    """The steps of a trace that has no history: those that an older run timed, or its own."""
    timed = trace.process.steps if trace.process and not is_narrowed(trace) else []
    rows = [(s.number, s.wall_ns, s.phase) for s in timed if s.phase in PHASES] or [
        (step.number, time, "recorded")
        for step, time in zip(trace.steps, step_times(trace).tolist(), strict=True)
    ]
    history = StepHistory()
    for number, time, phase in rows:
        row = number, 1, PHASES.index(phase), min(max(time, 0), 2**62), 0, 0, 0, 0
        for column, value in zip(history.columns, row, strict=True):
            column.append(value)
    return WholeRun(history, cold_steps=COLD_STEPS if timed else min(history.number, default=0))


def _step_table(trace: Trace, run: WholeRun, is_whole: bool) -> Table:
    def known(times: Times, is_known: object) -> list[Any]:
        return list((times / 1000).tolist()) if is_whole and is_known else [None] * len(times)

    history, numbers, odd = run.history, run.number.tolist(), odd_steps(trace)
    is_loop = not history.are_requests
    recorded = np.isin(run.number, [step.number for step in trace.steps])
    typical = np.where(recorded, ~np.isin(run.number, list(odd)), ~run.cold & ~run.slow)
    did = {numbers[row]: next(iter(parts)) for row, parts in run.parts.items() if not typical[row]}
    did = (did if is_whole and is_loop else {}) | {n: step.activity for n, step in odd.items()}
    activities = [None if typical[row] else did.get(n) for row, n in enumerate(numbers)]
    kinds = np.select(
        [run.cold & ~recorded, ~typical, recorded], ["start_up", "slow", "recorded"], "typical"
    )
    data = known(run.data, history.batches and is_loop)
    if not is_whole and (waits := phase_times(trace)[Phase.DATA]).length:
        times = (waits.within(*step_bounds(trace.steps)) / 1000).tolist()
        by_number = dict(zip((step.number for step in trace.steps), times, strict=True))
        data = list(map(by_number.get, numbers))
    values = {
        "step": numbers,
        "count": run.count.tolist(),
        "step_us": (run.wall / 1000).tolist(),
        "cpu_time_us": known(run.cpu, True),
        "data_us": data,
        "gc_us": known(run.gc, True),
        "core_wait_us": known(np.minimum(run.queued, run.wall), history.knows_queueing and is_loop),
        "recorded": recorded.tolist(),
        "typical": typical.tolist(),
        "kind": kinds.tolist(),
        "doing": [found and run_words.doing(found) for found in activities],
        **{
            key: [found and getattr(found, key) for found in activities]
            for key in ("cause", "file", "line")
        },
    }
    located_by = dict.fromkeys(("cause", "file", "line"))
    return Table("steps", "Steps", OF_STEPS, values, data_only=True, located_by=located_by)


def _longest(table: Table) -> Table:
    """What people see of the steps: all of a few, or else the longest."""
    times, kinds = table.values["step_us"], table.values["kind"]
    rows, title = list(range(len(table))), "Steps"
    if len(table) > 2 * _STEPS_SHOWN:
        rows = [row for row in rows if kinds[row] != "start_up"]
        rows, title = sorted(rows, key=lambda row: -times[row])[:_STEPS_SHOWN], "Longest steps"
    values = {key: [cells[row] for row in rows] for key, cells in table.values.items()}
    is_shared = max(values["count"], default=1) > 1
    columns = [replace(c, data_only=not is_shared) if c.key == "count" else c for c in OF_STEPS]
    return Table("longest", title, columns, values, located_by=table.located_by)


def _time_table(run: WholeRun) -> Table:
    parts = [] if run.history.are_requests else [p for p in run.where_time_went() if p[1] > 0]
    whole = sum(time for _, time in parts)
    rows = [
        {
            "part": part,
            "doing": run_words.DOING.get(part, part),
            "time_us": microseconds(time),
            "time_percent": 100 * time / whole,
        }
        for part, time in parts
    ]
    return Table.from_rows("time", "Where the run's time went", OF_TIME, rows)


def _slow_table(run: WholeRun) -> Table:
    slowdowns = [] if run.history.are_requests else run.slowdowns
    rows: list[Row] = [
        {
            "cause": found.activity.cause,
            "doing": run_words.doing(found.activity),
            "count": found.count,
            "step": int(run.number[found.rows[0]]),
            "period": found.period,
            "lost_us": microseconds(found.lost_ns),
            "file": found.activity.file,
            "line": found.activity.line,
            "stack": list(found.activity.stack) or None,
        }
        for found in slowdowns
    ]
    places = [Place(step=run.first_recorded(found.rows)) for found in slowdowns]
    return Table.from_rows(
        "slow", "What the slow steps did", OF_SLOW, rows, default_limit=_CAUSES_SHOWN, places=places
    )


def _totals(trace: Trace, run: WholeRun, table: Table, is_whole: bool) -> dict[Column, Any]:
    warm, is_loop = ~run.cold, is_whole and not run.history.are_requests
    slow = [kind == "slow" for kind in table.values["kind"]]
    times = map(microseconds, run.quantiles(*PERCENTILES))
    cpu = run.median(run.cpu, run.usual) if is_whole else None
    periods = (found.period for found in run.slowdowns[:1])
    return {
        RUN_STEPS: int(run.count.sum()),
        **{replace(c, title="Recorded"): n for c, n in steps_total(len(trace.steps)).items()},
        SLOW_STEPS: run.steps(np.array(slow, bool)),
        replace(PERIOD, data_only=True): next(periods, None),
        LOOP_TIME: None if run.history.are_requests else microseconds(run.loop_ns) or None,
        **dict.fromkeys(PERCENTILES.values()),
        **dict(zip(PERCENTILES.values(), times, strict=False)),
        LONGEST: microseconds(run.wall[warm].max()) if warm.any() else None,
        CPU_TIME: None if cpu is None else microseconds(cpu),
        DATA_SHARE: 100 * run.share(run.data, warm) if is_loop and run.history.batches else None,
        GC_SHARE: 100 * run.share(run.gc, warm) if is_whole and warm.any() else None,
        CORE_SHARE: None if run.queued_share is None else 100 * run.queued_share,
        DRIFT: run.drift and 100 * (run.drift[1] / run.drift[0] - 1),
    }


def _notes(trace: Trace, run: WholeRun, is_whole: bool) -> Iterator[str]:
    if not len(run.number):
        yield "No steps are marked. If a label marks them, name it with --step-label."
    elif not is_whole and run.fair.any():
        yield "This run was stored with only its first steps' wall times. Run it again for all."
    elif not is_whole:
        yield "These are the recorded steps alone. `opscope run` also times all the others."
    if odd := odd_steps(trace):
        yield run_words.odd_sentence(odd)
    if doubt := window_doubt(trace):
        yield f"The recorded steps do not stand for the run: {doubt}."
    if run.drift and max(run.drift) > (2 if run.is_busy else _NOTABLE_DRIFT) * min(run.drift):
        first, last = map(format_ns, run.drift)
        yield f"Steps drift, from {first} in the first fifth of the run to {last} in the last."
    if busy := run_words.machine_sentence(run):
        yield busy
    if run.history.runs_ahead:
        yield (
            "The host runs ahead of the device, so most steps show only the time to launch them. "
            f"With the device's work, a step takes {format_ns(run.typical_ns or 0)}."
        )
    if (shared := run.count > 1).any():
        yield (
            f"To bound memory, {counted(run.steps(shared), 'step')} share rows with like steps "
            "near them. Percentiles are within 1%."
        )
    if len(run.number) > 2 * _STEPS_SHOWN:
        yield "For every step, give --table steps."
