"""The report of ``opscope tune``."""

from __future__ import annotations

import math
import shlex
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opscope.derived.stats import CONFIDENCE, INCONCLUSIVE, UNCHANGED, Judgement
from opscope.model.formatting import counted, format_location, format_ns
from opscope.model.report import (
    Chart,
    Column,
    Finding,
    Notice,
    Report,
    Row,
    Table,
    Unit,
    microseconds,
)
from opscope.tuning.changes import row_of
from opscope.tuning.edits import Edit
from opscope.tuning.numerics import IDENTICAL, Agreement, percent
from opscope.tuning.profile import Profile
from opscope.tuning.runs import Timing, discounts_queueing
from opscope.tuning.search import FAILED, KEPT, NO_GAIN, REJECTED, SKIPPED, Attempt, Search

_BUSY_SHARE = 0.1
_UNEVEN = 1.3
_ORDER = (KEPT, REJECTED, FAILED, NO_GAIN, SKIPPED)
_INTERVAL = f"end of the ratio's {CONFIDENCE:.0%} interval"

VERDICT = Column(
    "verdict",
    "Verdict",
    "`faster`; with no changes, `unchanged`, or `inconclusive` if a doubt is left.",
)
CHANGES = Column("changes", "Changes", "The changes to make, as `run --with` takes them.")
SPEEDUP = Column("speedup", "Speed-up", "The inverse of the ratio.", Unit.RATIO)
RATIO = Column(
    "ratio",
    "Ratio",
    "A step's time with the change, over its time without.",
    Unit.RATIO,
    data_only=True,
)
LOW = Column("ratio_low", "Low", f"The lower {_INTERVAL}.", Unit.RATIO, data_only=True)
HIGH = Column("ratio_high", "High", f"The upper {_INTERVAL}.", Unit.RATIO, data_only=True)
INTERVAL = Column("interval", f"{CONFIDENCE:.0%} interval", "The speed-up's interval, for people.")
BASE_STEP = Column("base_step_us", "Step as it is", "A step's time with no change.")
TUNED_STEP = Column("tuned_step_us", "Step, tuned", "A step's time with the changes.")
NUMERICS = Column(
    "numerics", "Numbers", "`identical`, `close` or `different`. Only a faster change is checked."
)
CONFIRMED = Column(
    "confirmed", "Confirmed", "Whether fresh runs confirmed the gain.", Unit.FLAG, data_only=True
)
BREAK_EVEN = Column(
    "break_even_steps", "Compiling pays after step", "When its gain repays its time.", Unit.COUNT
)
CHANGE = Column("change", "Change", "Its name, and its value if it has one.")
OUTCOME = Column("outcome", "Outcome", "`kept`, `no_gain`, `rejected`, `failed` or `skipped`.")
_TRIALS = (
    CHANGE,
    OUTCOME,
    Column("speedup", "Speed-up", "What it adds to the changes kept before it.", Unit.RATIO),
    RATIO,
    LOW,
    HIGH,
    Column("share_percent", "Share", "Its part of the whole gain, on a logarithmic scale."),
    NUMERICS,
    *(
        Column(f"{key}_error", title, f"The relative error of {what}.", Unit.NUMBER, data_only=True)
        for key, title, what in (
            ("outputs", "Outputs", "the models' outputs"),
            ("loss", "Loss", "the first step's loss"),
            ("gradients", "Gradients", "the first step's gradients"),
            ("updates", "Updates", "what three steps add to the weights"),
        )
    ),
    Column("on_top_of", "On top of", "The changes kept before it.", data_only=True),
    Column("risk", "Risk", "What a few steps cannot rule out.", data_only=True),
    Column("detail", "Why", "The reason for the outcome."),
)
_EDITS = (
    CHANGE,
    Column(
        "action",
        "Action",
        "`add_after`, `wrap`, `set_argument`, `remove`, `replace` or `set_variables`.",
    ),
    Column("file", "File", "The file to edit.", Unit.PATH),
    Column("line", "Line", "The line, before any edit is made.", Unit.INDEX),
    Column("code", "Code", "What to write.", Unit.CODE),
)


def tune_report(search: Search, command: Sequence[str], flags: Sequence[str] = ()) -> Report:
    """What the search has found.

    Args:
        search: One that has ended.
        command: What followed the options.
        flags: The options that a further search would need too.
    """
    profile = search.profile
    assert profile is not None
    base, new = search.confirming
    if not search.is_confirmed:
        base, new = base + search.timings[()], new + search.timings[search.kept]
    result = search.judge(base, new) if search.kept else None
    kept = [each for change in search.kept for each in search.attempts if each.change == change]
    gains = {each.change: -math.log(each.speed.ratio) for each in kept if each.speed}
    shares = {change: 100 * gain / sum(gains.values()) for change, gain in gains.items()}
    edits = {each.change: _edits(each.change, profile) for each in kept}
    attempts = sorted(
        search.attempts, key=lambda a: (_ORDER.index(a.outcome), -shares.get(a.change, 0))
    )
    rows = [_row(attempt, shares.get(attempt.change)) for attempt in attempts]
    tried = [row for row in rows if row["outcome"] != SKIPPED]
    edit_rows = ({"change": name, **e._asdict()} for name, some in edits.items() for e in some)
    chart = Chart(
        "bars",
        "Step time with each change, against the changes kept before it",
        Table.from_rows("tried", "Trials", _TRIALS, tried),
        "change",
        ["ratio"],
        series="outcome",
        details=["numerics"],
        interval=("ratio_low", "ratio_high"),
        baseline=1.0,
        caption=f"Left of 1 is faster. Whiskers are {CONFIDENCE:.0%} intervals.",
    )
    return Report(
        f"Tuning {shlex.join(command)}",
        totals=_totals(search, result, base),
        tables=[
            Table.from_rows("trials", "Trials", _TRIALS, rows, default_limit=None),
            Table.from_rows("edits", "Edits", _EDITS, edit_rows, data_only=True),
        ],
        findings=[_finding(each, shares[each.change], edits[each.change]) for each in kept],
        warnings=_warnings(search, base),
        notes=[*_notes(search, profile, command, base, new), *_sequel(search, [*flags, *command])],
        charts=[chart] if any(row["ratio"] for row in tried) else [],
    )


def _totals(search: Search, result: Judgement | None, base: list[Timing]) -> dict[Column, object]:
    if result is None:
        doubts = (attempt.may_hide_a_gain for attempt in search.attempts)
        is_unfinished = search.cut_short or search.is_confirmed is False
        verdict = INCONCLUSIVE if is_unfinished or any(doubts) else UNCHANGED
        step_us = microseconds(search.judge(base, base).base) if base else None
        speed = {VERDICT: verdict, RATIO: 1.0, BASE_STEP: step_us}
    else:
        speed = {
            VERDICT: result.verdict,
            SPEEDUP: 1 / result.ratio,
            INTERVAL: result.low
            and result.high
            and f"{1 / result.high:.2f}x to {1 / result.low:.2f}x",
            RATIO: result.ratio,
            LOW: result.low,
            HIGH: result.high,
            BASE_STEP: microseconds(result.base),
            TUNED_STEP: microseconds(result.new),
            NUMERICS: search.agreement and search.agreement.verdict,
            BREAK_EVEN: _break_even(search),
            CONFIRMED: bool(search.is_confirmed),
        }
    columns = (VERDICT, SPEEDUP, INTERVAL, RATIO, LOW, HIGH, BASE_STEP, TUNED_STEP, NUMERICS)
    totals = {column: speed.get(column) for column in (*columns, BREAK_EVEN, CONFIRMED)}
    return {**totals, replace(CHANGES, data_only=not search.kept): list(search.kept)}


def _compile_ns(search: Search) -> float:
    """The longest that any run took, since later ones find their kernels in the cache."""
    runs = (r for key, runs in search.timings.items() for r in runs if _compiling(search) in key)
    plain = statistics.median(run.startup_ns for run in search.timings[()])
    return max(max(run.startup_ns for run in runs) - plain, 0.0)


def _compiling(search: Search) -> str | None:
    return next((change for change in search.kept if row_of(change).name == "compile"), None)


def _break_even(search: Search) -> int | None:
    speed = next(
        (each.speed for each in search.attempts if each.change == _compiling(search)), None
    )
    if speed is None:
        return None
    tuned = search.judge(search.timings[()], search.timings[search.kept]).new
    return math.ceil(_compile_ns(search) / (tuned / speed.ratio - tuned))


def _row(attempt: Attempt, share: float | None) -> Row:
    speed, numbers = attempt.speed, attempt.numbers
    return {
        "change": attempt.change,
        "outcome": attempt.outcome,
        "speedup": speed and 1 / speed.ratio,
        "ratio": speed and speed.ratio,
        "ratio_low": speed and speed.low,
        "ratio_high": speed and speed.high,
        "share_percent": share,
        "numerics": numbers and numbers.verdict,
        **{f"{part}_error": error for part, error in (numbers.errors if numbers else {}).items()},
        "on_top_of": list(attempt.on_top_of),
        "risk": row_of(attempt.change).risk,
        "detail": attempt.detail or None,
    }


def _edits(change: str, profile: Profile) -> list[Edit]:
    return list(dict.fromkeys(row_of(change).edits(profile, change.partition("=")[2])))


def _errors(numbers: Agreement | None) -> str:
    if numbers is None or numbers.verdict == IDENTICAL:
        return "The numbers are identical."
    errors = ", ".join(f"{part} {percent(error)}" for part, error in numbers.errors.items())
    return f"Relative errors: {errors}."


def _finding(attempt: Attempt, share: float, edits: list[Edit]) -> Finding:
    row = row_of(attempt.change)
    lines = []
    for edit in edits:
        place = format_location(edit.file, edit.line)
        several = place and len(edits) > 1
        lines += [f"{edit.words}{f' ({place})' if several else ''}:", edit.code]
    return Finding(
        row.name,
        f"{attempt.change} gives {share:.0f}% of the gain. {_errors(attempt.numbers)} "
        f"Risk: {row.risk[0].lower()}{row.risk[1:]}",
        "\n".join(lines),
        file=edits[0].file if edits else None,
        line=edits[0].line if edits else None,
    )


def _notes(
    search: Search, profile: Profile, command: Sequence[str], base: list[Timing], new: list[Timing]
) -> Iterator[str]:
    step = f"A step ends at {profile.process.step_on}."
    if not search.kept:
        yield f"{step} No change was shown to be both faster and sound."
        if not search.cut_short:
            yield f"To find what needs a rewrite, run: opscope run {_to_paste(command)}"
        return
    fresh = "fresh " if search.is_confirmed else ""
    yield f"{step} The result is from {len(base)} and {counted(len(new), fresh + 'run')}, in turns."
    if _compiling(search):
        yield f"Compiling took up to {format_ns(_compile_ns(search))}, with the cache as it was."
    if search.agreement and search.agreement.verdict != IDENTICAL and profile.process.trains:
        yield "Numbers were compared for 3 steps, without dropout. That does not prove convergence."
    yield f"With no edit: opscope run --with {','.join(search.kept)} {_to_paste(command)}"


def _sequel(search: Search, words: Sequence[str]) -> Iterator[str]:
    """The search that would settle what this one left open."""
    changes = [each.change for each in search.attempts if each.outcome == KEPT or each.is_open]
    if search.cut_short in ("budget", "interrupted") and changes:
        options = ["--only", ",".join(changes), "--budget", str(search.ample_budget(changes))]
        yield f"To finish the search, run: opscope tune {_to_paste([*options, *words])}"


def _warnings(search: Search, base: list[Timing]) -> Iterator[Notice]:
    unconfirmed = (
        " The gain was not confirmed in fresh runs."
        if search.kept and not search.is_confirmed
        else ""
    )
    if search.cut_short == "interrupted":
        yield Notice("interrupted", f"The search was interrupted.{unconfirmed}")
    elif search.cut_short == "failure":
        yield Notice("script_failed", f"The search ended early.{unconfirmed} {search.failure}")
    elif search.cut_short:
        yield Notice(
            "out_of_budget",
            f"The budget of {search.budget:g} s ran out before the search was done.{unconfirmed}",
        )
    if failure := search.script.late_failure:
        yield Notice(
            "script_failed",
            f"The script fails after {counted(search.script.length or 0, 'step')} with no change "
            f"made, so trials stopped there: {failure}",
        )
    if not base:
        return
    busy = 1 - statistics.median(run.unqueued.sum() / run.wall.sum() for run in base)
    if busy > _BUSY_SHARE:
        runs = [run for each in search.timings.values() for run in each]
        effect = (
            "That wait is left out of the times"
            if discounts_queueing(runs)
            else "Gains may be missed"
        )
        yield Notice(
            "machine_busy",
            f"The script waited for a core for {busy:.0%} of its time. {effect}. "
            "A quiet machine gives narrower intervals.",
        )
    uneven = statistics.median(run.unqueued.mean() for run in base) / search.judge(base, base).base
    if search.kept and uneven > _UNEVEN:
        yield Notice(
            "uneven_steps",
            f"The mean step is {uneven:.1f} times the typical one that was tuned, so the whole run "
            "may gain less. To see the slow steps, profile it and run: opscope steps",
        )


def _to_paste(words: Sequence[str]) -> str:
    """A note that ends in a full stop is wrapped as prose, so a last word like ``..`` is quoted."""
    *first, last = map(shlex.quote, words)
    return " ".join([*first, f"'{last}'" if last.endswith(".") else last])
