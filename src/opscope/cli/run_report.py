"""The report of ``run`` and ``demo``, printed while the script may still be running."""

from __future__ import annotations

import argparse
import io
import os
import shlex
import shutil
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import TextIO

from opscope.capture.launch.run_folder import RunFolder
from opscope.cli.output import emit, output_format, print_error, print_message, print_warnings
from opscope.model.errors import OpscopeError
from opscope.model.failure import Failure, read_failures
from opscope.model.files import write_output
from opscope.model.formatting import counted
from opscope.model.report import Notice, Report
from opscope.model.run import RunRecord
from opscope.model.verbose import explain

_PAGE = "report.html"
_PROGRESS_SECONDS = 5
#: A script that ends this soon after its window gets one report, of the whole run.
_GRACE_SECONDS = 3
_NOTHING_RECORDED = Notice(
    "nothing_recorded",
    "Nothing was recorded: no Python process of the command ran a torch operator that opscope "
    "could see. Python ignores opscope under -I, -E or -S, and where PYTHONPATH is replaced. "
    "On a machine with a GPU, recording waits for the script to start it or to run a model. "
    "A process that outlives the command, as a daemon does, is not waited for.",
)
_DISK_FULL = Notice(
    "capture_failed",
    "Nothing was saved, because the run folder's disk is full. Choose another with --out.",
)
_FULL_DISK_BYTES = 1 << 16
_KILLED = 128 + 9


def say(message: str) -> None:
    """Print progress on stderr."""
    print_message(message)


def analyse(folder: Path) -> Report:
    """What is printed about a run folder that holds traces."""
    from opscope.analyses.ops import ops
    from opscope.readers.load import load

    trace = load([folder], cache=False)
    try:
        from opscope.analyses.summary import summary

        return summary(trace)
    except Exception as error:  # The run may have taken hours; it still gets its table.
        explain(traceback.format_exc().rstrip())
        report = ops(trace)
        message = f"The summary failed ({error!r}), so this is the operator table alone."
        report.warnings.append(Notice("summary_failed", message))
        return report


def report_comparison(folders: Sequence[RunFolder], args: argparse.Namespace, to: TextIO) -> None:
    """Compare the runs of one command on two devices."""
    from opscope.analyses.diff.report import diff

    base, new = (folder.path for folder in folders)
    with _contained():
        report = diff(base, new, cache=False)
        _add_redirects(report, [folder.run for folder in folders])
        emit(report, args, to)
        if args.html:
            write_output(base.with_name(_PAGE), report.render("html"))
            say(f"wrote {base.with_name(_PAGE)}")
    say(f"saved in {shlex.quote(str(base))} and {shlex.quote(str(new))}")


class Reporter:
    """Reports once the window is saved, and again at the end only if there is more to tell."""

    def __init__(self, folder: RunFolder, args: argparse.Namespace, stream: TextIO) -> None:
        self._folder = folder
        self._args = args
        self._stream = stream
        self._failures: list[Failure] = []
        self._reported: tuple[object, ...] | None = None
        self._ready_at: float | None = None
        #: How many steps there had been at the first report.
        self._steps_reported = 0
        #: The findings that have been printed.
        self._printed: set[str] = set()
        #: When a large recording began to be saved, and when that was last mentioned.
        self._saving: tuple[float, float] | None = None

    def report_if_ready(self) -> None:
        """Called while the command runs."""
        with _contained():
            self._folder.refresh()
            self._show_saving()
            if self._reported is None and self._folder.is_ready_to_report():
                self._ready_at = self._ready_at or time.monotonic()
                if time.monotonic() - self._ready_at >= _GRACE_SECONDS and self._may_report_early():
                    self._report()

    def _may_report_early(self) -> bool:
        """A program that reads a stream gets one document, so that must cover the whole run."""
        return self._has_file(may_be_new=True) or output_format(self._args) not in ("json", "csv")

    def _has_file(self, *, may_be_new: bool = False) -> bool:
        path = Path(self._args.output or "")
        return not path.is_symlink() and (path.is_file() or (may_be_new and not path.exists()))

    def _show_saving(self) -> None:
        events, now = self._folder.saving_events, time.monotonic()
        if not events:
            self._saving = None
        elif self._saving is None:
            self._saving = now, now
            say(f"saving about {events:,} events; the script goes on afterwards")
        elif now - self._saving[1] >= _PROGRESS_SECONDS:
            self._saving = self._saving[0], now
            say(f"still saving, after {now - self._saving[0]:.0f} s")

    def report_at_end(self) -> None:
        """Called once the folder is closed."""
        folder = self._folder
        with _contained():
            self._failures = read_failures(folder.path)
            if self._reported == self._contents():
                self._update()
                self._report_failures()
            elif folder.traces or self._failures or not folder.run.options["profile"]:
                self._report()
            else:
                self._explain_absence()

    def _report_failures(self) -> None:
        """Memory ran out after the report was printed."""
        if not self._failures:
            return
        if self._args.output:
            say(f"memory ran out; to see why, run opscope memory on {self._folder.path}")
        else:
            emit(self._with_failures(Report("Out of memory")), self._args, self._stream)
        self._write_page()

    def _with_failures(self, report: Report) -> Report:
        if self._failures:
            from opscope.analyses.memory.failure import add_failures

            add_failures(report, self._failures)
        return report

    def _update(self) -> None:
        """By the end there are more steps and redirects. A stream gets only what they change."""
        ran_on = self._step_count() > self._steps_reported and not self._failures
        with redirect_stderr(io.StringIO()):  # Its warnings have been shown.
            if self._has_file():
                self._emit()
            if ran_on:
                self._write_page()
        if ran_on and not self._args.output and self._folder.traces:
            emit(_closing(analyse(self._folder.path), self._printed), self._args, self._stream)

    def _step_count(self) -> int:
        return sum(process.step_count for process in self._folder.run.processes)

    def _contents(self) -> tuple[object, ...]:
        processes = self._folder.run.processes
        return (
            self._folder.traces,
            [process.step_on for process in processes],
            [(len(process.redirects), process.warnings) for process in processes],
        )

    def _report(self) -> None:
        self._reported, self._steps_reported = self._contents(), self._step_count()
        self._emit()
        place = shlex.quote(str(self._folder.path))
        if self._folder.traces:
            self._write_page()
            say("for more, give the run's folder to opscope report, steps, ops, modules or lines")
        say(f"saved in {place}")

    def _write_page(self) -> None:
        if self._args.html:
            from opscope.cli.report import write_page

            page = self._folder.path / _PAGE
            write_page(self._folder.path, page, source=not self._args.no_source)
            say(f"wrote {page}")

    def _emit(self) -> None:
        run = self._folder.run
        # A table of times would bury the failure, but a file has room for both.
        if self._folder.traces and (self._args.output or not (self._failures and run.exit_status)):
            report = analyse(self._folder.path)
        elif self._failures:
            report = Report("Out of memory")  # The warnings are about tables that are not shown.
        else:
            notices = [notice for process in run.processes for notice in process.warnings]
            report = Report("Run without profiling", warnings=notices)
        boundary = _boundary_note(run) if self._folder.traces else []
        ending = [] if self._failures else _failure_note(run)
        report.notes = [*boundary, *report.notes, *ending, *_tracer_note(run)]
        _add_redirects(report, [run])
        if self._args.output:
            for note in boundary:
                say(note)
        self._printed = {finding.message for finding in report.findings}
        emit(self._with_failures(report), self._args, self._stream)

    def _explain_absence(self) -> None:
        run = self._folder.run
        notices = [notice for process in run.processes for notice in process.warnings]
        if not notices and shutil.disk_usage(self._folder.path).free < _FULL_DISK_BYTES:
            notices = [_DISK_FULL]
        if any(process.redirects for process in run.processes) or self._args.output:
            report = Report("Nothing was recorded", warnings=notices or [_NOTHING_RECORDED])
            _add_redirects(report, [run])
            emit(report, self._args, self._stream)
        elif notices or run.exit_status == 0:
            print_warnings(notices or [_NOTHING_RECORDED])
        else:
            say(f"nothing was recorded before the command ended with status {run.exit_status}")
        if not run.processes and self._args.out is None:
            self._folder.remove()


def _closing(summary: Report, printed: set[str]) -> Report:
    """What the later steps can change: the verdict and its grounds, but not the tables."""
    totals = {c: summary.totals[c.key] for c in summary.total_columns if c.key == "verdict"}
    notes = [] if summary.findings else summary.notes[:1]
    new = [finding for finding in summary.findings if finding.message not in printed]
    if old := [finding.code for finding in summary.findings if finding.message in printed]:
        notes = [f"These findings stand as above: {', '.join(old)}."]
    return Report("The whole run", lead=summary.lead, totals=totals, findings=new, notes=notes)


@contextmanager
def _contained() -> Iterator[None]:
    """A report that fails must change neither the script's run nor its exit status."""
    try:
        yield
    except BrokenPipeError:
        pass
    except Exception as error:
        explain(traceback.format_exc().rstrip())
        print_error(str(error) if isinstance(error, OpscopeError) else f"No report: {error!r}")


def _failure_note(run: RunRecord) -> list[str]:
    if not run.exit_status:
        return []
    note = f"The command ended with status {run.exit_status}, so this covers what ran until then."
    if run.exit_status == _KILLED:
        note += (
            " It was killed, as the system does when memory runs out. To learn what held the "
            "memory, run it under `ulimit -v KIB`, so that the request fails instead."
        )
    elif run.options["device"] is None and not any(process.step_on for process in run.processes):
        note += " If it names a device that is not here, give --device auto."
    return [note]


def _tracer_note(run: RunRecord) -> list[str]:
    """Detaching CUPTI can crash or hang the script, so that is left to the user to choose."""
    on_cuda = any(process.device.startswith("cuda") and process.traces for process in run.processes)
    if not on_cuda or run.options["exit_after"] or os.environ.get("TEARDOWN_CUPTI") == "1":
        return []
    return [
        "torch leaves the GPU's tracer attached after a recording, which can slow each later "
        "launch, in the unprofiled steps too. opscope doctor measures by how much. Before a long "
        "job, profile with --exit-after instead."
    ]


def _boundary_note(run: RunRecord) -> list[str]:
    boundaries = list(dict.fromkeys(p.step_on for p in run.processes if p.step_on))
    if not boundaries:
        return []
    chosen = run.options["step_on"] == "auto"
    processes = len(run.processes)
    serves = any(process.history and process.history.are_requests for process in run.processes)
    return [
        f"A step {'is a call of' if serves else 'ends at'} {' or '.join(boundaries)}"
        + (f", in each of {counted(processes, 'process', 'processes')}" if processes > 1 else "")
        + ("; to choose another boundary, give --step-on." if chosen else ".")
    ]


def _add_redirects(report: Report, runs: Sequence[RunRecord]) -> None:
    if runs[0].options["device"] is None:
        return
    from opscope.cli.redirect_report import redirect_table, redirect_warnings

    redirects = [each for run in runs for process in run.processes for each in process.redirects]
    table = redirect_table(redirects)
    report.tables[table.name] = table
    report.warnings += redirect_warnings(redirects)
