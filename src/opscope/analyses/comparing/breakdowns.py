"""The further tables of a comparison: host time, kernels, modules, idle time and memory."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from opscope.analyses.comparing import columns
from opscope.analyses.comparing.explanation import Explanation, Side, ranked, times_row
from opscope.analyses.idle import idle
from opscope.model.report import Table


def breakdown_tables(explanation: Explanation) -> tuple[list[Table], list[str]]:
    """The tables that these sides allow, and notes on those that they do not."""
    tables, notes = [], []
    if explanation.both_on_devices:
        kernels = replace(explanation.kernels_table(), data_only=explanation.other_backend)
        tables += [kernels, _idle_table(explanation), explanation.host_table()]
        if explanation.other_backend:
            notes.append("Vendors name kernels differently, so only --table kernels shows them.")
    return tables, notes


def _idle_table(explanation: Explanation) -> Table:
    before, after = map(_idle_by_cause, (explanation.base, explanation.new))
    rows = [
        {"cause": cause, **times_row(before[cause], after[cause])} for cause in {*before, *after}
    ]
    shown = [columns.IDLE_CAUSE, columns.BASE_TIME, columns.NEW_TIME, columns.DELTA]
    title = "Idle time between device events, per step"
    return Table.from_rows("idle", title, shown, ranked(rows, "cause"))


def _idle_by_cause(side: Side) -> dict[str, float]:
    found: dict[str, float] = defaultdict(float)
    for trace in side.traces:
        for row in idle(trace).tables["causes"].rows:
            found[row["cause"]] += 1000 * row["idle_us"] / max(len(trace.steps), 1) / len(side.runs)
    return found
