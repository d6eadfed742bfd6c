"""Each device's peak memory, what was alive then, its use over time, and why it ran out."""

import os
import shlex
from pathlib import Path
from typing import get_args

from opscope.analyses.inputs import Source, as_trace, check_choice
from opscope.analyses.memory.columns import TEXT as TEXT
from opscope.analyses.memory.failure import add_failures
from opscope.analyses.memory.of_trace import memory_of_trace
from opscope.analyses.memory.rows import Grouping
from opscope.analyses.registry import Option
from opscope.derived.remedies import failures_of_run
from opscope.model.failure import SNAPSHOT_FILES, Failure, read_failures
from opscope.model.report import Report
from opscope.readers.files.discover import failed_before_a_trace, is_snapshot

OPTIONS = (
    Option(
        "--by",
        "what tells apart the rows of what was alive (default: all three)",
        choices=get_args(Grouping),
    ),
)


def memory(trace: Source, *, by: Grouping = "all") -> Report:
    """Each device's peak (table ``peaks``) and what was alive then (``kinds`` and ``live``).

    ``steps`` and ``timeline`` give the use over time. Growth from step to step and requests that
    failed are findings. A run that ran out of memory also has ``failures``, ``held`` and
    ``remedies``.

    Args:
        trace: A trace, its path or a profiler, with ``--memory`` or ``profile_memory=True``; the
            folder of a run that ran out of memory; or the path of an allocator's snapshot.
        by: What tells the rows of ``live`` apart: operator, module and line, or one of them.
    """
    check_choice(by, get_args(Grouping), "group by")
    path = Path(trace) if isinstance(trace, str | os.PathLike) else None
    if path and is_snapshot(path):
        from opscope.analyses.memory.of_snapshot import memory_of_snapshot
        from opscope.readers.snapshot.read import read_snapshot

        return memory_of_snapshot(read_snapshot(path), by)
    if path and failed_before_a_trace(path):
        return _with_run(Report(f"Memory in {path}"), path, read_failures(path))
    trace = as_trace(trace)
    report = memory_of_trace(trace, by)
    return (
        _with_run(report, Path(trace.files[0]).parent, failures_of_run(trace))
        if trace.run
        else report
    )


def lacks_trace(source: object) -> bool:
    """Whether this is the path of something that only ``memory`` can read."""
    if not isinstance(source, str | os.PathLike):
        return False
    return is_snapshot(Path(source)) or failed_before_a_trace(Path(source))


def _with_run(report: Report, folder: Path, failures: list[Failure]) -> Report:
    """Add what the run saved beside its traces."""
    add_failures(report, failures)
    if failures:
        report.warnings = [warning for warning in report.warnings if warning.code != "no_memory"]
    if snapshot := min(folder.glob(SNAPSHOT_FILES), default=None):
        command = f"opscope memory {shlex.quote(str(snapshot))}"
        report.notes.append(f"For the allocator's own history, run: {command}")
    return report
