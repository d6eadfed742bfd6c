"""What bounds the step, and what a change would gain."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opscope.analyses.columns import steps_total
from opscope.analyses.critical_path import columns
from opscope.analyses.critical_path.bound import bound_of
from opscope.analyses.critical_path.job import narrowed, read_job, warnings_of
from opscope.analyses.critical_path.located import Located
from opscope.analyses.critical_path.tables import Sums, segments
from opscope.analyses.critical_path.what_if import (
    Prediction,
    check_speedups,
    largest_gains,
    named_gains,
    parse_speedup,
)
from opscope.analyses.inputs import Source, as_sources, check_choice, name_of
from opscope.analyses.registry import Option
from opscope.derived.dependencies.changes import NAMED
from opscope.derived.dependencies.graph import Graph, graph_of_ranks
from opscope.derived.dependencies.path import CriticalPath, critical_path_of
from opscope.derived.dependencies.pieces import Spent
from opscope.derived.host_activity import Cause
from opscope.model.report import Chart, Column, Notice, Place, Report, Table, microseconds
from opscope.model.trace import Trace

OPTIONS = (
    Option(
        "--faster",
        "predict the time if matching kernels, operators, labels or modules were this many times "
        "as fast, as in aten::mm=2; can be repeated",
        "PATTERN=FACTOR",
        check=lambda texts: check_speedups(dict(map(parse_speedup, texts))),
        gather=lambda texts: dict(map(parse_speedup, texts)),
    ),
    Option(
        "--assume",
        "predict the time after this change; can be repeated",
        choices=tuple(NAMED),
        gather=list,
    ),
)

#: What each assumption would shorten, as the timeline shows it.
_SHORTENED = {
    "no-launch-cost": Place(stretch=Spent.HOST.word),
    "no-syncs": Place(cause=Cause.HOST_SYNC.word),
    "data-ready": Place(stretch=Spent.DATA.word),
    "free-communication": Place(stretch=Spent.COMMUNICATION.word),
}


def critical_path(
    traces: Source | Iterable[Source],
    *,
    faster: Mapping[str, float] | None = None,
    assume: str | Iterable[str] = (),
    rank: int | None = None,
    narrow: Mapping[str, Any] | None = None,
    cache: bool = True,
) -> Report:
    """The chain of work that the steps wait for, and their time after a change.

    Args:
        traces: One trace, or a folder or list that holds one for each rank of a job.
        faster: How many times as fast to make the kernels, operators, labels or modules that
            match each pattern, as in ``{"aten::mm": 2}``.
        assume: Any of ``no-launch-cost``, ``no-syncs``, ``data-ready``, ``free-communication``
            and ``no-straggler``.
        rank: Look at this rank alone.
        narrow: Arguments for :meth:`Trace.narrow`, applied to every rank.
        cache: Whether to use and fill the cache of large files' columns.

    Returns:
        A report with the tables ``path``, ``kinds``, ``operators``, ``modules`` and ``lines``,
        which each add up to ``path_us``; ``ranks`` for a job; and ``gains`` and ``changes``.
    """
    assumed = [assume] if isinstance(assume, str) else list(assume)
    for name in assumed:
        check_choice(name, tuple(NAMED), "assume")
    check_speedups(faster or {})
    given = as_sources(traces)
    job, warnings = read_job(given, rank, cache)
    return report_on(narrowed(job, narrow or {}), name_of(given), warnings, faster or {}, assumed)


def report_on(
    traces: list[Trace],
    source: str,
    warnings: list[Notice],
    faster: Mapping[str, float] | None = None,
    assume: Sequence[str] = (),
) -> Report:
    """``critical_path``, for traces that have been read and narrowed."""
    if len(traces) == 1:
        path = critical_path_of(traces[0])
    else:
        graph = graph_of_ranks(traces)
        path = CriticalPath(graph, _followed(graph))
    trace, ranks = traces[path.part], [Located(path, part) for part in range(len(traces))]
    sums, bound = Sums(path, ranks), bound_of(path)
    totals: dict[Column, Any] = {
        columns.BOUND_BY: bound and bound.word,
        **steps_total(len(trace.steps)),
        columns.TOTAL: microseconds(path.length),
        columns.INFERRED: sums.inferred_percent,
        replace(columns.RANKS, data_only=len(traces) == 1): len(traces),
        replace(columns.ENDS_ON, data_only=len(traces) == 1): trace.rank,
    }
    warnings = [*warnings, *warnings_of(traces), *path.graph.warnings]
    notes = [bound.sentence] if bound else ["The trace holds no time to explain."]
    if changed := bool(faster or assume):
        prediction = Prediction(path, ranks, faster or {}, assume)
        totals |= prediction.totals
        warnings += prediction.warnings
        notes += prediction.notes

    rows, kinds = sums.path_rows(), sums.kinds()
    gains = largest_gains(path, rows)
    changes = sorted(named_gains(path) if path.length else [], key=lambda row: -row["gain_us"])
    tables = [
        Table.from_rows("path", "The path", columns.OF_PATH, rows, default_limit=10),
        kinds,
        *sums.others(),
        Table.from_rows("gains", "If twice as fast", columns.OF_GAINS, gains, data_only=changed),
        Table.from_rows(
            "changes",
            "If assumed",
            columns.OF_CHANGES,
            changes,
            data_only=changed,
            places=[_SHORTENED.get(row["change"], Place()) for row in changes],
        ),
    ]
    drawn = segments(ranks[path.part], path.pieces[path.part], path.times[path.part])
    return Report(
        f"Critical path of {source}",
        totals=totals,
        tables=tables,
        warnings=warnings,
        notes=[*notes, *_notes(path, trace, kinds), *trace.notes],
        charts=[
            Chart("bars", "The path, by kind", kinds, "kind", ["path_us"]),
            Chart("track", drawn.title, drawn, "start_us", ["duration_us"], "name", ["kind"]),
        ],
    )


def _followed(graph: Graph) -> int:
    """The first rank. Where nothing ties another to it, the job lasts as long as the slowest."""
    apart = [part for part, linked in enumerate(graph.linked) if not part or not linked]
    return max(apart, key=lambda part: graph.covered(part).length)


def _notes(path: CriticalPath, trace: Trace, kinds: Table) -> Iterator[str]:
    if len(path.pieces) == 1 and Spent.COMMUNICATION.word in kinds.values["kind"]:
        yield (
            "On one rank alone, communication includes waiting for the others. Name the folder "
            "of all the ranks' traces to follow the path through them."
        )
    if path.length and not trace.all_steps:
        yield "No steps are marked, so the path runs from the first event to the last."
