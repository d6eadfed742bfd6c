"""Every analysis in the registry, as the sections of one page."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePath

from opscope.analyses import memory
from opscope.analyses.flops.peaks import Files
from opscope.analyses.inputs import Source, as_trace
from opscope.analyses.lines import LIBRARY
from opscope.analyses.modules import HOW_TO_SHORTEN
from opscope.analyses.ops import ops
from opscope.analyses.page.flame import flame_graphs
from opscope.analyses.page.health import health
from opscope.analyses.page.no_source import blank_source, without_quotes
from opscope.analyses.page.timeline import timeline
from opscope.analyses.registry import ANALYSES
from opscope.derived.device_time import device_time_is_missing
from opscope.model.formatting import counted
from opscope.model.page import Boxes, Page, Section
from opscope.model.report import Place, Report, Table
from opscope.model.trace import Trace

_RUN = "opscope run {}--html train.py"
# The warnings by which an analysis says that it had nothing to work on, and what records it.
_REMEDIES = {
    "no_modules": _RUN.format(""),
    "no_lines": _RUN.format("--stacks "),
    "no_memory": _RUN.format("--memory "),
}
_GRAVEST = ("truncated", "corrupt_compression")
_NO_EVENTS = "There is no event to draw. If the trace was narrowed, widen the filters."


def report(
    trace: Source,
    *,
    ranks: Report | None = None,
    source: bool = True,
    peaks: Files = (),
    peak_flops: float | Mapping[str, float] | None = None,
    peak_bandwidth: float | None = None,
) -> Page:
    """One offline HTML page of every analysis. Write it with ``report(trace).save(path)``.

    Args:
        trace: A :class:`Trace`, the path of a trace or a run folder, or a profiler that has run.
            The path of a memory snapshot gives a page of its memory alone.
        ranks: What :func:`opscope.ranks` gave for the job that the trace is one rank of.
        source: Whether to include the text of source lines.
        peaks: As for :func:`opscope.flops`, to draw the roofline.
        peak_flops: As for :func:`opscope.flops`.
        peak_bandwidth: As for :func:`opscope.flops`.
    """
    if memory.lacks_trace(trace):
        return _memory_alone(str(trace), source)
    trace = as_trace(trace) if source else without_quotes(as_trace(trace))
    options = {
        "flops": {"peaks": peaks, "peak_flops": peak_flops, "peak_bandwidth": peak_bandwidth}
    }
    reports = {
        row.name: row.function(trace, **options.get(row.name, {}))
        for row in ANALYSES.values()
        if row.section
    }
    sections = [*map(_unless_unrecorded, _sections(trace, reports)), _ranks(trace, ranks)]
    if ranks and (first := sections[0].report):
        findings = [*ranks.findings, *first.findings]
        first.findings = sorted(findings, key=lambda finding: -(finding.at_stake_us or 0))
    for shown in (section.report for section in sections if section.report):
        if shown is not ranks:
            shown.warnings = [w for w in shown.warnings if w not in trace.warnings]
        if shown is not sections[0].report:
            shown.notes = [note for note in shown.notes if note not in trace.notes]
        if not source:
            blank_source(shown)
    return Page(
        PurePath(trace.source).name or trace.source,
        [*sections, Section("health", "Trace health", health(trace))],
        subtitle=_subtitle(trace),
        warnings=list(dict.fromkeys([*trace.warnings, *(ranks.warnings if ranks else ())])),
        banner=sorted(trace.warnings, key=lambda warning: warning.code not in _GRAVEST),
    )


def _memory_alone(path: str, source: bool) -> Page:
    """The page of an allocator's snapshot, or of a run that failed before it had a trace."""
    shown = memory.memory(path)
    if not source:
        blank_source(shown)
    sections = [Section("memory", "Memory", shown)]
    return Page(PurePath(path).name, sections, warnings=shown.warnings)


def _subtitle(trace: Trace) -> str:
    hardware = dict.fromkeys(filter(None, trace.device_names.values()))
    is_narrowed = not all(table.selected.all() for table in trace.span_tables().values())
    facts = [
        ", ".join(hardware) or (trace.process.device_name if trace.process else None),
        f"rank {trace.rank}" if trace.rank is not None and trace.world_size != 1 else None,
        counted(len(trace.steps), "step") if trace.steps else None,
        "narrowed by filters" if is_narrowed else None,
    ]
    return " · ".join(filter(None, facts))


def _sections(trace: Trace, reports: dict[str, Report]) -> Iterator[Section]:
    """A section for each report, with the kernels and the pictures at their places among them."""
    top, tree, by_line = reports["summary"].tables, reports["modules"], reports["lines"].tables
    top["ops"] = top["ops"].head(top["ops"].default_limit)
    # The page folds the tree itself.
    tree.notes = [note for note in tree.notes if note != HOW_TO_SHORTEN]
    by_line["lines"] = _leading_with(by_line["lines"], "file", "line", "text")
    tables = reports["ops"].tables
    kernels = replace(tables.pop("kernels"), title="Kernels, copies and memsets")
    tables["ops"] = replace(tables["ops"], title="By name")
    if any(inputs.shapes for inputs in trace.inputs):
        by_shape = _leading_with(ops(trace, by="shape").tables["ops"], "name", "shapes")
        tables["shapes"] = replace(by_shape, name="shapes", title="By input shapes")

    tree.tables = {name: _located_by_module(table) for name, table in tree.tables.items()}
    tracks = [c for shown in reports.values() for c in shown.charts if c.kind == "track"]
    drawn = timeline(trace, tracks, library_lines=reports["lines"].totals[LIBRARY.key])

    for name, shown in reports.items():
        section = Section(name, ANALYSES[name].section or name, shown)
        yield _needs_device(trace, section) if name == "idle" else section
        if name == "ops":
            listed = Report(kernels.title, tables=[kernels])
            yield _needs_device(trace, Section("kernels", "Kernels", listed))
        elif name == "lines":
            yield _picture("flame", "Flame graph", flame_graphs(trace))
            yield _picture("timeline", "Timeline", [drawn] if drawn else [])


def _picture(name: str, title: str, boxes: list[Boxes]) -> Section:
    return Section(name, title, boxes=boxes, missing=None if boxes else _NO_EVENTS)


def _needs_device(trace: Trace, section: Section) -> Section:
    if trace.has_device_time:
        return section
    if device_time_is_missing(trace):
        why = (
            "Work went to a device, but the device's own events were not recorded. Give torch's "
            "profiler the device among its activities, or let opscope choose them:"
        )
        return replace(section, report=None, missing=why, remedy=_RUN.format(""))
    why = "This trace has no device work. On a machine with an accelerator, record it with:"
    return replace(section, report=None, missing=why, remedy=_RUN.format("--device cuda "))


def _leading_with(table: Table, *keys: str) -> Table:
    """Put what tells the rows apart first, where it shows without scrolling."""
    return replace(table, columns=sorted(table.columns, key=lambda c: c.key not in keys))


def _located_by_module(table: Table) -> Table:
    """The timeline knows the main model by its class, since its path is empty."""
    pairs = zip(table.values["module"], table.values["name"], strict=True)
    return replace(table, places=[Place(module=path or name) for path, name in pairs])


def _unless_unrecorded(section: Section) -> Section:
    for warning in section.report.warnings if section.report else ():
        if remedy := _REMEDIES.get(warning.code):
            return Section(section.name, section.title, missing=warning.message, remedy=remedy)
    return section


def _ranks(trace: Trace, ranks: Report | None) -> Section:
    section = Section("ranks", "Ranks", ranks)
    if ranks:
        return section
    if (trace.world_size or 1) > 1:
        why = f"This is one of {trace.world_size} ranks. To compare them, name their folder:"
        return replace(section, missing=why, remedy="opscope report FOLDER -o report.html")
    why = "This trace is of one process. To record every rank of a distributed job:"
    remedy = "opscope run --html -- torchrun --nproc-per-node 2 train.py"
    return replace(section, missing=why, remedy=remedy)
