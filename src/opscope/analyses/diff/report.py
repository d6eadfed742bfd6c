"""Whether a change made a script faster, and why."""

import math
import os
import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from opscope.analyses.diff import columns, machine, setups, wording
from opscope.analyses.diff.batches import batches, change_in_work, samples_a_step
from opscope.analyses.diff.benchmarks import compare_results
from opscope.analyses.diff.explanation import Explanation, rounded_us
from opscope.analyses.diff.runs import (
    RECORDED,
    UNPROFILED,
    Run,
    as_runs,
    choose_timing,
    read_run_of,
)
from opscope.analyses.diff.warnings import check_verdict, with_slow_steps
from opscope.analyses.inputs import Source, as_sources, name_of
from opscope.derived.stats import CONFIDENCE, SLOWER, Judgement, judge, level, reason
from opscope.model.errors import UsageError
from opscope.model.formatting import counted
from opscope.model.report import Chart, Column, Notice, Report, Table, microseconds
from opscope.model.results import is_result_file
from opscope.model.trace import Trace
from opscope.readers.files.discover import is_snapshot

#: The verdict on a snapshot that takes more memory.
_LARGER = "larger"
#: More steps than this are drawn as dots.
_MOST_LEVELS = 200
_ONE_RUN_A_SIDE = Notice(
    "run_noise_unmeasured",
    "With one run a side, run-to-run noise was not measured, and runs differ more than steps do. "
    "To measure it, give three runs a side: opscope diff --base A B C --new D E F",
)
_BUSY_MACHINE = Notice(
    "busy_machine",
    "Other processes took the cores. The operators' times include the waits for one. "
    "For a narrower interval and a true explanation, use a quiet machine.",
)
_RECORDED_STEPS_DISAGREE = Notice(
    "recorded_steps_disagree",
    "The recorded steps changed the other way from those that were judged, so the tables may not "
    "explain the verdict. The profiler slows small operators most, and a few steps are noisy: "
    "record more with --steps.",
)


def diff(
    base: Source | Iterable[Source],
    new: Source | Iterable[Source],
    *,
    rank: int | None = None,
    narrow: Mapping[str, Any] | None = None,
    cache: bool = True,
) -> Report:
    """A verdict on step time, and the operators, modules and kernels that explain it.

    Args:
        base: A trace, a profiler that has run, or the path of a trace, a run folder, a
            benchmark result or an allocator snapshot; or several, one for each run.
        new: The same, for the side that is judged against ``base``.
        rank: Which rank to read from a folder of several. The default is the lowest.
        narrow: Arguments for :meth:`Trace.narrow`, applied to every run.
        cache: Whether to use and fill the cache of large files' columns.
    """
    given = as_sources(base, "base profile"), as_sources(new, "new profile")
    title = f"{name_of(given[1])} against {name_of(given[0])}"
    narrowing = {key: value for key, value in (narrow or {}).items() if value is not None}
    is_narrowed = bool(narrowing) or rank is not None
    if any(isinstance(s, Path) and is_snapshot(s) for side in given for s in side):
        from opscope.analyses.memory.compare import compare_snapshots

        return compare_snapshots(title, *given, narrowed=is_narrowed)
    sides = as_runs(given[0]), as_runs(given[1])
    _refuse_repeats(sides)
    results = [[s for s in side if isinstance(s, Path) and is_result_file(s)] for side in sides]
    if any(results):
        report = _of_results(title, sides, results, is_narrowed)
    else:
        before, after = ([read_run_of(s, rank, cache, narrowing) for s in side] for side in sides)
        report = _of_runs(title, before, after)
    if len(sides[0]) == len(sides[1]) == 1:
        report.warnings.append(_ONE_RUN_A_SIDE)
    return report


def slowdowns_over(report: Report, percent: float) -> list[tuple[str, float]]:
    """What is both significantly worse and worse by more than ``percent``, with its ratio."""
    cases = report.tables.get("results")
    whole = "the peak" if report.totals["verdict"] == _LARGER else "a step"
    return [
        (row["name"], row["ratio"])
        for row in (cases.rows if cases is not None else [{"name": whole, **report.totals}])
        if row["verdict"] in (SLOWER, _LARGER)
        and row["ratio"] is not None
        and round(100 * (row["ratio"] - 1), 6) > percent
    ]


def _refuse_repeats(sides: Iterable[list[Trace | Path]]) -> None:
    for side in sides:
        names = [os.path.realpath(run) if isinstance(run, Path) else id(run) for run in side]
        if repeats := [run for at, run in enumerate(side) if names[at] in names[:at]]:
            raise UsageError(
                f"{name_of(repeats[:1])} is given twice on one side, which would hide the noise "
                "between runs. Name each run once."
            )


def _of_results(
    title: str, sides: Iterable[list[Trace | Path]], results: list[list[Path]], narrowed: bool
) -> Report:
    found = [*results[0], *results[1]]
    if other := next((s for side in sides for s in side if s not in found), None):
        if isinstance(other, Path) and not other.exists():
            raise UsageError(f"{other} does not exist. Name a result file of `opscope bench`.")
        raise UsageError(
            f"{found[0]} is a benchmark result and {name_of([other])} is not. "
            "Compare results with results, and traces with traces."
        )
    if narrowed:
        raise UsageError(
            "Benchmark results have no events or ranks to choose from. Drop the filter."
        )
    return compare_results(title, *results)


def _of_runs(title: str, base: list[Run], new: list[Run]) -> Report:
    runs = [*base, *new]
    timing = choose_timing(runs)
    times = [[[time for _, time in run.times(timing)] for run in side] for side in (base, new)]
    clock, uneven = with_slow_steps(judge(times[0], times[1]), times)
    loads = [machine.load_of(run, timing) for run in runs]
    traces = [run.trace for run in runs]
    given = batches(traces)
    counts = samples_a_step(traces, given)
    work = change_in_work(traces, counts, len(base))
    weighed = machine.weigh(clock, times, [loads[: len(base)], loads[len(base) :]], work)
    judgement, warnings = check_verdict(weighed.judgement, weighed.times, runs, timing)
    warnings = [*uneven, *warnings]
    if weighed.doubt:
        warnings.append(_BUSY_MACHINE)
    settings = list(map(setups.setup_of, runs, given))
    differing = setups.differences(settings[: len(base)], settings[len(base) :])
    samples = _samples(counts, len(base))
    several = len(runs) > 2
    each_run, steps = _runs_and_steps(base, new, timing, loads)
    tables = [setups.differences_table(differing)]
    charts = [
        Chart(
            "dots" if len(steps) > _MOST_LEVELS else "levels",
            "Step times",
            steps,
            "step",
            ["step_us"],
            series="source",
        )
    ]
    notes = [_what_was_judged(times, timing)]
    largest = None
    if untraced := [run.source for run in runs if run.trace is None]:
        notes.append(f"{untraced[0]} has no trace, so the change is not explained.")
    else:
        more_tables, more_notes = Explanation(base, new).explain(judgement.base, judgement.new)
        tables += more_tables
        notes += more_notes
        by_name = {table.name: table for table in tables}
        operators = by_name["ops"].head(15)
        caption = "New less base: left of zero is faster."
        charts.insert(
            0, Chart("bars", operators.title, operators, "name", ["delta_us"], caption=caption)
        )
        largest = wording.largest_change(by_name, judgement)
        if wording.recorded_steps_disagree(by_name, judgement):
            warnings.append(_RECORDED_STEPS_DISAGREE)
    return Report(
        title,
        lead=wording.lead(
            judgement, weighed.doubt, samples, differing, {t.name: t for t in tables}
        ),
        totals={
            columns.ALSO_DIFFERS: setups.in_words(differing),
            columns.VERDICT: judgement.verdict,
            columns.RATIO: round(judgement.ratio, 12),
            columns.RATIO_LOW: judgement.low and round(judgement.low, 12),
            columns.RATIO_HIGH: judgement.high and round(judgement.high, 12),
            columns.CONFIDENCE: 100 * CONFIDENCE,
            columns.BASE_STEP: rounded_us(judgement.base),
            columns.NEW_STEP: rounded_us(judgement.new),
            columns.STEP_DELTA: rounded_us(judgement.new - judgement.base),
            columns.CLOCK_RATIO: round(clock.ratio, 12) if weighed.doubt else None,
            columns.CPU_RATIO: _cpu_ratio(loads, len(base)),
            **_throughput(samples, judgement),
            columns.TIMING: timing,
            columns.SAMPLE: "run" if several else "step",
            columns.BASE_RUNS: len(base),
            columns.NEW_RUNS: len(new),
            columns.BASE_STEPS: sum(map(len, times[0])),
            columns.NEW_STEPS: sum(map(len, times[1])),
            columns.REASON: reason(
                judgement, "runs" if several else "steps", is_busy=bool(weighed.doubt)
            ),
            columns.LARGEST: largest,
        },
        tables=[*tables, each_run, steps],
        warnings=[
            *setups.setup_warnings(differing),
            *warnings,
            *(Notice(w.code, f"{run.source}: {w.message}") for run in runs for w in run.warnings),
        ],
        notes=dict.fromkeys([*notes, *(note for run in runs for note in run.notes)]),
        charts=charts,
    )


def _what_was_judged(times: list[list[list[int]]], timing: str) -> str:
    if timing not in (UNPROFILED, RECORDED):
        return "No steps are marked, so each whole trace counts as one step."
    before, after = (
        counted(sum(map(len, side)), f"{timing} step")
        + (f" in {len(side)} runs" if len(side) > 1 else "")
        for side in times
    )
    caveat = ", which include the profiler's own cost" if timing == RECORDED else ""
    return f"The verdict rests on the base's {before} and the new side's {after}{caveat}."


def _samples(counts: list[int] | None, base_runs: int) -> tuple[float, float] | None:
    """The samples in a step of each side, if the sides differ in that and their runs do not."""
    sides = [set(counts[:base_runs]), set(counts[base_runs:])] if counts else []
    if [len(side) for side in sides] != [1, 1] or sides[0] == sides[1]:
        return None
    return sides[0].pop(), sides[1].pop()


def _cpu_ratio(loads: list[machine.Load | None], base_runs: int) -> float | None:
    times = [load.cpu for load in loads if load and load.cpu]
    if len(times) < len(loads):
        return None
    return statistics.geometric_mean(times[base_runs:]) / statistics.geometric_mean(
        times[:base_runs]
    )


def _throughput(samples: tuple[float, float] | None, judgement: Judgement) -> dict[Column, Any]:
    base = new = ratio = None
    if samples:
        base, new = 1e9 * samples[0] / judgement.base, 1e9 * samples[1] / judgement.new
        ratio = new / base
    return {columns.BASE_RATE: base, columns.NEW_RATE: new, columns.RATE_RATIO: ratio}


def _runs_and_steps(
    base: list[Run], new: list[Run], timing: str, loads: list[machine.Load | None]
) -> tuple[Table, Table]:
    runs, steps = [], []
    sides = ["base"] * len(base) + ["new"] * len(new)
    for side, run, load in zip(sides, [*base, *new], loads, strict=True):
        whose, times = {"side": side, "source": run.source}, run.times(timing)
        typical = math.exp(level([time for _, time in times]).value)
        runs.append({**whose, "steps": len(times), "step_us": rounded_us(typical)})
        if load:
            waiting = None if load.waiting is None else 100 * load.waiting
            runs[-1] |= {
                "cpu_us": rounded_us(load.cpu),
                "waiting_percent": waiting,
                "other_cores": load.other_cores,
            }
        steps += [{**whose, "step": step, "step_us": microseconds(time)} for step, time in times]
    return (
        Table.from_rows("runs", "Runs", columns.OF_RUNS, runs, data_only=len(runs) == 2),
        Table.from_rows("steps", "Steps that were judged", columns.OF_STEPS, steps, data_only=True),
    )
