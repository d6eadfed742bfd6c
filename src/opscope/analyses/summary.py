"""One screen: where a step goes, and what to change."""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.analyses import run_words
from opscope.analyses.columns import DEVICE, for_device, hiding, steps_total
from opscope.analyses.critical_path.bound import Bound, what_bounds
from opscope.analyses.critical_path.columns import BOUND_BY
from opscope.analyses.findings.evidence import Evidence
from opscope.analyses.inputs import Source, as_trace
from opscope.analyses.steps import CPU_TIME, DATA_SHARE, LOOP_TIME, PERCENTILES, RUN_STEPS
from opscope.analyses.top_work import blocking_call, labelled_sentence, python_sentence, top_tables
from opscope.analyses.verdict import doubts, findings_of, near_findings, per_step_us, why_cut_short
from opscope.derived.device_time import device_time_is_missing, rows_by_device
from opscope.derived.odd_steps import odd_steps, window_doubt, without_odd_steps
from opscope.derived.phases import Phase, device_phases, phase_times
from opscope.derived.stats import is_within_spread
from opscope.derived.steps import loop_time, step_times, timed_steps
from opscope.derived.whole_run import run_of
from opscope.model.arrays import sum_by
from opscope.model.formatting import counted, format_ns
from opscope.model.kinds import Kind
from opscope.model.report import Chart, Column, Finding, Report, Row, Table, Unit, microseconds
from opscope.model.steps import step_bounds
from opscope.model.trace import Trace

PRODUCT = Column("device_name", "Hardware", "The device's product name.")
STEP_TIME = Column(
    "step_us", "Step time", "The median typical step, until the device had done its work."
)
FASTEST = Column("step_min_us", "Fastest", "The shortest recorded step.")
SLOWEST = Column("step_max_us", "Slowest", "The longest recorded step.")
TYPICAL = Column(
    "typical_steps",
    "Typical",
    "The recorded steps that the tables and step time cover.",
    Unit.COUNT,
)
THREADS = Column("threads", "Threads", "How many threads torch computes with.", Unit.COUNT)
WALL = Column("wall_us", "Recorded time", "All the steps; without steps, all the events.")
BUSY = Column("busy_percent", "Device busy", "The share of that time with work on the device.")
ELSEWHERE = Column(
    "device_elsewhere_us",
    "Other device time",
    "Device time that `ops` counts and `phases` does not: of no typical step, or another device.",
    data_only=True,
)
UNPROFILED = Column(
    "unprofiled_step_us", "Unprofiled step", "The median step with the profiler off."
)
OVERHEAD = Column(
    "overhead_percent",
    "Profiler overhead",
    "How much longer the median recorded step took than the median unprofiled one.",
    signed=True,
)
OVERHEAD_DOUBT = Column(
    "overhead_doubt",
    "Profiler overhead",
    "`within noise` if unprofiled steps were as slow; `not measured` if none had been timed.",
)
PEAK = Column("peak_bytes", "Peak memory", "The most in use on the device at once.")
HEALTH = Column("trace_health", "Trace", "`complete`, or how many warnings there are.")
VERDICT = Column(
    "verdict",
    "Verdict",
    "`healthy`, `improvable` where there are findings, or `unknown` where the trace cannot tell.",
)
PHASE_TIMES = {
    phase: Column(f"{phase.word}_us", phase.word.title(), f"Host time in `{phase.word}`.")
    for phase in Phase
}

OF_PHASES = (
    Column("phase", "Phase", "`data`, `forward`, `backward`, `optimizer` or `other`."),
    Column("cpu_us", "Host time", "The loop's wall time in this phase, waits included."),
    Column("cpu_per_step_us", "Host time", "Host time divided by typical steps."),
    Column("cpu_percent", "Host %", "Its share of the loop's wall time."),
    Column("device_us", "{device} time", "The device work that it launched."),
    Column("device_per_step_us", "{device} time", "Device time divided by typical steps."),
    Column("device_percent", "{device} %", "Its share of device time."),
)
OF_STEPS = (
    Column("step", "Step", "The step's number in the trace.", Unit.INDEX),
    Column("step_us", "Step time", "Its time, until the device had done its work."),
    Column("cpu_us", "Host time", "Its time on the host."),
    Column("typical", "Typical", "Whether the other tables cover it.", Unit.FLAG),
)

_MOST_FINDINGS = 5
_NOTABLE_OVERHEAD_PERCENT = 25
_NOTABLE_SHARE = 0.01
# A step's phases are the host's. They stand for the step only while the device keeps up.
_HOST_TOLERANCE = 0.05


def summary(trace: Source) -> Report:
    """Where the run's time went, a typical step's phases and top operators, and the findings.

    Args:
        trace: A :class:`Trace`, the path of a trace or a run folder, or a profiler that has run.

    Returns:
        A report with up to five findings, and the tables ``phases``, ``ops``, ``kernels`` and
        ``steps``.
    """
    trace = as_trace(trace)
    every, usual = Evidence(trace), without_odd_steps(trace)
    evidence = every if usual is trace else Evidence(usual)
    findings, cut = findings_of(every, evidence), why_cut_short(trace)
    bound, gains = _bound(usual), findings
    caveat = next(doubts(every), None)
    if bound and not bound.is_recorded:
        caveat = caveat or "the work that bounds the step is not in the trace"
        # An idle device whose cause is not in the trace shows nothing to gain.
        gains = [f for f in findings if f.code != "device_idle" or f.at_stake_us]
    verdict = "unknown" if cut else "improvable" if gains else "unknown" if caveat else "healthy"
    phases, steps = _phase_table(evidence), _step_table(trace)
    totals = {VERDICT: verdict, BOUND_BY: bound and bound.word, **_totals(every, evidence, steps)}
    overhead = None if totals[OVERHEAD_DOUBT] else _profiler_overhead(trace)[1]
    return Report(
        f"Summary of {trace.source}",
        lead=_lead(every, cut),
        totals=totals,
        tables=[phases, *top_tables(usual), steps],
        findings=findings[:_MOST_FINDINGS],
        warnings=trace.warnings,
        notes=[
            *([] if cut else _judgement(every, findings, caveat)),
            *([f"{bound.sentence} See `opscope critical-path`."] if bound and not cut else []),
            *_notes(every, evidence, findings, overhead),
            *trace.notes,
        ],
        charts=_charts(steps, phases),
    )


def _bound(trace: Trace) -> Bound | None:
    """With one thread and nothing to wait for, the phases already say it."""
    waits = trace.has_device_time or (trace.host.kind == Kind.HOST_COLLECTIVE).any()
    return what_bounds(trace) if waits else None


def _lead(every: Evidence, cut: str | None) -> Iterator[str]:
    trace = every.trace
    if cut:
        yield (
            f"This trace is cut short: {cut}. The verdict is unknown, and the figures cover only "
            "what is there. Record or copy it again."
        )
    if run := run_of(trace):
        yield run_words.time_sentence(run)
    if doubt := window_doubt(trace):
        yield f"The recorded steps may not stand for the run: {doubt}."
    if odd := odd_steps(trace):
        yield run_words.odd_sentence(odd)
    if (blocking := blocking_call(every)) and blocking[1]:
        yield blocking[0]


def _totals(every: Evidence, evidence: Evidence, steps: Table) -> dict[Column, Any]:
    trace, times = every.trace, steps.values["step_us"]
    usual = list(itertools.compress(times, steps.values["typical"]))
    unprofiled, overhead, doubt = _profiler_overhead(trace)
    use = every.fullest
    device, product = _hardware(evidence)
    busy = evidence.share((evidence.split.busy & evidence.wall).length)
    wall = microseconds(every.wall.length) or None
    return {
        DEVICE: device,
        PRODUCT: product,
        HEALTH: counted(len(trace.warnings), "warning") if trace.warnings else "complete",
        **steps_total(len(trace.steps)),
        replace(TYPICAL, data_only=len(usual) == len(times)): len(usual),
        STEP_TIME: statistics.median(usual) if usual else None,
        replace(FASTEST, data_only=len(times) < 2): min(times, default=None),
        replace(SLOWEST, data_only=len(times) < 2): max(times, default=None),
        replace(WALL, data_only=bool(times)): wall,
        BUSY: 100 * busy if evidence.device and wall else None,
        ELSEWHERE: microseconds(_device_time_elsewhere(every, evidence)) if every.device else None,
        PEAK: use.peak_bytes if use and use.is_complete else None,
        UNPROFILED: unprofiled,
        **_run_totals(trace),
        replace(OVERHEAD, data_only=bool(doubt)): overhead,
        OVERHEAD_DOUBT: doubt,
    }


def _run_totals(trace: Trace) -> dict[Column, Any]:
    """The lead says most of these in words."""
    columns = (RUN_STEPS, LOOP_TIME, DATA_SHARE, *PERCENTILES.values())
    values: dict[Column, Any] = dict.fromkeys(columns)
    cpu = None
    if run := run_of(trace):
        cpu = run.median(run.cpu, run.fair)
        values[RUN_STEPS] = int(run.count.sum())
        times = map(microseconds, run.quantiles(*PERCENTILES))
        values |= dict(zip(PERCENTILES.values(), times, strict=False))
        if not run.history.are_requests:
            values[LOOP_TIME] = microseconds(run.loop_ns)
            values[DATA_SHARE] = (
                100 * run.share(run.data, ~run.cold) if run.history.batches else None
            )
    return {
        **{replace(column, data_only=True): value for column, value in values.items()},
        replace(CPU_TIME, title="Its CPU time"): cpu and microseconds(cpu),
        replace(THREADS, data_only=trace.has_device_time): trace.process and trace.process.threads,
    }


def _device_time_elsewhere(every: Evidence, counted: Evidence) -> int:
    device = every.trace.device
    return int(device.duration[device.selected].sum() - device.duration[counted.device_rows].sum())


def _hardware(evidence: Evidence) -> tuple[str | None, str | None]:
    trace, process = evidence.trace, evidence.trace.process
    if evidence.device:
        return evidence.device, trace.device_names.get(evidence.device) or None
    if process is not None:
        return process.device, process.device_name
    on_cpu = len(trace.host) and not trace.has_device_time and not device_time_is_missing(trace)
    return "cpu" if on_cpu else None, None


def _profiler_overhead(trace: Trace) -> tuple[float | None, float | None, str | None]:
    """The median unprofiled step, the overhead in percent, and any reason to doubt that."""
    odd = odd_steps(trace)
    recorded, unprofiled = (
        [s.wall_ns for s in timed_steps(trace.run, trace.process, phase) if s.number not in odd]
        for phase in ("recorded", "unprofiled")
    )
    if not recorded or not unprofiled:
        return None, None, "not measured" if recorded else None
    plain, profiled = statistics.median(unprofiled), statistics.median(recorded)
    doubt = "within noise" if is_within_spread(profiled, unprofiled) else None
    return microseconds(plain), 100 * (profiled / plain - 1), doubt


def _step_table(trace: Trace) -> Table:
    start, end = step_bounds(trace.steps)
    times = {"step_us": step_times(trace), "cpu_us": end - start}
    for phase, column in PHASE_TIMES.items():
        times[column.key] = phase_times(trace)[phase].within(start, end)
    values = {key: (time / 1000).tolist() for key, time in times.items()}
    values["step"] = [step.number for step in trace.steps]
    values["typical"] = [number not in odd_steps(trace) for number in values["step"]]
    return Table("steps", "Steps", (*OF_STEPS, *PHASE_TIMES.values()), values, data_only=True)


def _phase_table(evidence: Evidence) -> Table:
    trace, launched = evidence.trace, evidence.device_rows
    phases = device_phases(trace)[launched]
    on_device = sum_by(phases.astype(np.intp), trace.device.duration[launched], len(Phase))
    on_host = [phase_times(trace)[phase].length for phase in Phase]
    if (run := run_of(trace)) and run.history.are_requests and trace.steps:  # They may overlap.
        on_host = [phase_times(trace)[p].within(*step_bounds(trace.steps)).sum() for p in Phase]
    rows: list[Row] = [{"phase": phase.word} for phase in Phase]
    for side, times in (("cpu", on_host), ("device", on_device.tolist())):
        for row, time in zip(rows, times, strict=True) if any(times) else ():
            row[f"{side}_us"] = microseconds(time)
            row[f"{side}_per_step_us"] = (
                microseconds(evidence.per_step(time)) if trace.steps else None
            )
            row[f"{side}_percent"] = 100 * time / sum(times)
    shown = for_device(hiding(OF_PHASES, "cpu_us", "device_us", when=bool(trace.steps)), trace)
    title = "Where the mean step goes" if trace.steps else "Where the time goes"
    rows = [row for row in rows if row.get("cpu_us") or row.get("device_us")]
    return Table.from_rows("phases", title, shown, rows)


def _charts(steps: Table, phases: Table) -> Iterator[Chart]:
    pairs = zip(steps.values["step_us"], steps.values["cpu_us"], strict=True)
    parts = [column.key for column in PHASE_TIMES.values() if any(steps.values[column.key])]
    if parts and all(abs(whole - host) <= _HOST_TOLERANCE * whole for whole, host in pairs):
        yield Chart("columns", "Step times", steps, "step", parts, details=["step_us"])
    else:
        yield Chart("columns", "Step times", steps, "step", ["step_us"], details=["cpu_us"])
    suffix = "per_step_us" if len(steps) else "us"
    yield Chart("bars", phases.title, phases, "phase", [f"cpu_{suffix}", f"device_{suffix}"])


def _judgement(evidence: Evidence, findings: list[Finding], caveat: str | None) -> Iterator[str]:
    if findings:
        return
    if caveat:
        yield f"Nothing was found to change, but {caveat}."
        return
    alone = "" if run_of(evidence.trace) else " It holds only the steps that were recorded."
    yield (
        f"This run looks healthy: the trace shows no common way of losing time.{alone} "
        "`opscope tune` tries what a trace cannot judge, such as compiling, and `opscope modules` "
        "gives the heaviest parts of the model."
    )


def _notes(
    every: Evidence, evidence: Evidence, findings: list[Finding], overhead: float | None
) -> Iterator[str]:
    trace, run = every.trace, run_of(every.trace)
    is_named = any(finding.code == "python_stalls" for finding in findings)
    if not is_named and (python := python_sentence(evidence)):
        yield python
    if run and (busy := run_words.machine_sentence(run)):
        yield busy
    if lesser := findings[_MOST_FINDINGS:]:
        yield f"Also found, with less at stake: {_with_stakes(lesser)}."
    if near := near_findings(every, evidence):
        yield f"Seen, but under a threshold for a finding: {_with_stakes(near)}."
    yield from _device_notes(every, evidence)
    if (overhead or 0) >= _NOTABLE_OVERHEAD_PERCENT:
        yield "The profiler slows every operator, so small ones look costlier than they are."
    if not trace.steps and evidence.wall.length:
        yield "No steps are marked, so the figures cover the whole trace."


def _with_stakes(findings: list[Finding]) -> str:
    def stake(finding: Finding) -> str:
        time = format_ns(1000 * per_step_us(finding))
        return f" ({time}{' a step' if finding.steps else ''})" if finding.at_stake_us else ""

    return ", ".join(finding.code + stake(finding) for finding in findings)


def _device_notes(every: Evidence, evidence: Evidence) -> Iterator[str]:
    trace = every.trace
    if (blocking := blocking_call(every)) and not blocking[1]:
        yield blocking[0]
    if labelled := labelled_sentence(evidence):
        yield labelled
    if len(rows_by_device(trace)) > 1:
        yield (
            f"Of {len(rows_by_device(trace))} devices, this describes the busiest. "
            "`opscope idle` shows each."
        )
    elif evidence.device:
        outside = _device_time_elsewhere(every, every)
        if outside > _NOTABLE_SHARE * trace.device.duration[evidence.device_rows].sum():
            yield (
                f"{format_ns(outside)} of device work was launched outside the "
                "steps. It counts for the operators, and for no phase."
            )
    host_time = loop_time(evidence.trace).length
    if evidence.device and trace.steps and evidence.wall.length > 1.1 * host_time:
        ahead = format_ns(evidence.per_step(host_time))
        yield f"The host runs ahead of the device: it issues a step in {ahead}."
