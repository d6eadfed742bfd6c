"""What one process has learnt and saved, and writing it where the launcher looks."""

from __future__ import annotations

import itertools
import os
import platform
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import torch

from opscope.capture.journal import JOURNAL_FOLDER, Journal, write_journal
from opscope.capture.kineto.recording import Recording, distributed_info, kind_in_use
from opscope.capture.options import MOST_STEP_TIMES, RunOptions
from opscope.capture.script import messages
from opscope.capture.script.step_log import StepLog
from opscope.devices.table import cpu_multiplies
from opscope.model.redirects import Redirect
from opscope.model.report import Notice
from opscope.model.run import ProcessRecord
from opscope.model.verbose import explain

_MOST_NOTES = 200
#: Stopping and saving this many takes about two seconds.
_MANY_EVENTS = 150_000


class ProcessLog:
    """One process's part of the run folder."""

    def __init__(self, folder: Path, redirects: Callable[[], list[Redirect]]) -> None:
        self.record = ProcessRecord(
            pid=os.getpid(),
            python_version=platform.python_version(),
            torch_version=str(torch.__version__),
        )
        self.journal = Journal(record=self.record)
        #: The steps of the boundary that the record is about.
        self.steps: StepLog | None = None
        #: These matter only if no window is recorded.
        self.startup_warnings: list[Notice] = []
        #: Whether a window has been lost with the thread that began it.
        self.lost_a_thread = False
        #: The record of a boundary that was replaced, until the new one has a window.
        self._superseded: ProcessRecord | None = None
        self._has_finished = False
        self._folder = folder
        self._redirects = redirects
        self._began = time.monotonic()
        # Process ids repeat across hosts and containers that share the folder.
        self._name = f"{os.getpid()}-{os.urandom(3).hex()}"

    @property
    def has_traces(self) -> bool:
        """Whether anything has been saved."""
        return bool(self.record.traces or self.journal.spare_traces)

    def note(self, decision: str) -> None:
        """Keep a decision for a bug report, and print it under ``--verbose``."""
        line = f"{time.monotonic() - self._began:.2f} s: {decision}"
        explain(f"process {self.record.pid}, {line}")
        if len(self.record.decisions) < _MOST_NOTES:
            self.record.decisions.append(line)

    def warn(self, notice: Notice) -> None:
        """Add a warning, once."""
        if notice not in self.record.warnings:
            self.record.warnings.append(notice)

    def fail(self, error: Exception) -> None:
        """Keep the fault that is being handled."""
        self.warn(messages.capture_failed(error))
        self._keep_traceback(traceback.format_exc())

    def _keep_traceback(self, text: str) -> None:
        explain(text.rstrip())
        if text not in self.record.tracebacks:
            self.record.tracebacks.append(text)

    @contextmanager
    def stopping(self, recording: Recording) -> Iterator[None]:
        """Have the launcher show progress, which this process cannot while torch holds the GIL."""
        events = recording.size.events if recording.size else 0
        self.note(f"stopping a recording of about {events:,} events")
        if events < _MANY_EVENTS:
            yield
            return
        self.journal.saving_events = events
        self.write()
        try:
            yield
        finally:
            self.journal.saving_events = 0
            self.write()

    def save_window(self, recording: Recording, renames: Mapping[str, str]) -> None:
        """Write a window's trace into the run folder, and delete what it replaces."""
        self.record.traces.append(self._save(recording, self._folder, "window", renames))
        for warning in _warnings_of(recording):
            self.warn(warning)
        superseded, self._superseded = self._superseded, None
        # A server's own warm-up calls end at the same place as its requests, and need no remark.
        if superseded is not None and superseded.step_on != self._step_on:
            self.warn(messages.boundary_changed(str(superseded.step_on), self._step_on))
        self._delete_spare_traces()

    def save_startup(self, recording: Recording) -> None:
        """Write a start-up recording where the launcher will look if no window turns up."""
        if recording.has_operators:
            name = self._save(recording, self._folder / JOURNAL_FOLDER, "start", {})
            self.journal.spare_traces.append(name)
            self.startup_warnings += _warnings_of(recording)
            self.write()

    def _delete_spare_traces(self) -> None:
        while self.journal.spare_traces:
            (self._folder / JOURNAL_FOLDER / self.journal.spare_traces.pop()).unlink(True)

    def forget_steps(self) -> None:
        """Count afresh for a new boundary. Earlier windows are set aside until it has its own."""
        record = self.record
        self._take_history()
        self.steps = None
        earlier = msgspec.structs.replace(record)
        record.traces, record.steps, record.step_count, record.history = [], [], 0, None
        self.journal.has_windows = self.journal.has_step_times = False
        if earlier.traces:
            self._superseded = earlier
            self.write()
            for name in earlier.traces:
                (self._folder / name).rename(self._folder / JOURNAL_FOLDER / name)
            self.journal.spare_traces += earlier.traces
            self.write()

    def restore_superseded(self) -> None:
        """Go back to the earlier boundary's windows, if the new one never had any."""
        earlier, self._superseded = self._superseded, None
        if earlier is None:
            return
        record = self.record
        self._take_history()
        self.steps, record.history = None, earlier.history
        self.warn(messages.late_boundary(str(earlier.step_on), self._step_on, record.step_count))
        self.journal.spare_traces.clear()
        for name in earlier.traces:
            (self._folder / JOURNAL_FOLDER / name).rename(self._folder / name)
        record.step_on, record.traces = earlier.step_on, earlier.traces
        record.steps, record.step_count = earlier.steps, earlier.step_count

    def explain_no_window(
        self,
        options: RunOptions,
        steps: int | None,
        covered: int | None,
        seen: Mapping[str, int],
        has_optimizer: bool,
    ) -> None:
        """Say what there is instead. ``steps`` is None where no boundary was found."""
        recorded = self.has_traces
        if steps is None:
            if recorded or any(seen.values()):
                self.warn(
                    messages.no_steps(seen, options, has_optimizer=has_optimizer, recorded=recorded)
                )
        elif self.lost_a_thread:
            self.warn(messages.BRIEF_THREADS)
        elif messages.OWN_PROFILER not in self.record.warnings:
            self.warn(messages.too_few_steps(steps, covered, options, recorded=recorded))
        for warning in self.startup_warnings:
            self.warn(warning)

    def _take_history(self) -> None:
        if self.steps is not None and self.steps.count:
            self.record.history, self.record.step_count = self.steps.history(), self.steps.count
            if (start := self.steps.alone_from) is not None and start < MOST_STEP_TIMES:
                added = self.steps.first_times(start, MOST_STEP_TIMES)
                self.record.steps += added
                self.steps.alone_from = start + len(added)
        if self.record.history is not None:
            self.record.history.local_ranks = self.journal.local_world_size
            self.record.history.is_final = self._has_finished

    @property
    def _step_on(self) -> str:
        return str(self.record.step_on)

    def describe(self) -> None:
        """Note the rank and the device, while the script still has them."""
        record = self.record
        if group := distributed_info():
            record.rank, record.world_size = group["rank"], group["world_size"]
        elif record.rank is None:
            record.rank, record.world_size = _variable("RANK"), _variable("WORLD_SIZE")
        self.journal.local_world_size = _variable("LOCAL_WORLD_SIZE") or record.world_size or 1
        record.threads = torch.get_num_threads()
        record.cpu_bfloat16 = cpu_multiplies("bfloat16")
        record.cpu_float16 = cpu_multiplies("float16")
        with suppress(RuntimeError):  # A device that has failed answers no questions.
            kind = kind_in_use()
            device, used = kind.device(), kind.used_devices()
            device = used[0] if used and device not in used else device
            if record.device_name is None or record.device != str(device):
                record.device, record.device_name = str(device), kind.name(device)

    def write(self) -> None:
        """Tell the launcher."""
        self.record.redirects = self._redirects()
        self._take_history()
        write_journal(self._folder, self._name, self.journal)

    def finish(self, *, ran_a_model: bool) -> None:
        """Write for the last time, unless this process has nothing to tell."""
        self.journal.ran_a_model, self._has_finished = ran_a_model, True
        if ran_a_model or self.has_traces or self.record.warnings or self._redirects():
            self.describe()
            self.write()

    def _save(self, trace: Recording, folder: Path, part: str, renames: Mapping[str, str]) -> str:
        self.describe()
        scratch = self._folder / JOURNAL_FOLDER
        scratch.mkdir(exist_ok=True)
        rank = "" if self.record.rank is None else f"rank{self.record.rank}."
        names = (f"{rank}pid{os.getpid()}.{part}{n}.pt.trace.json.gz" for n in itertools.count(1))
        name = next(name for name in names if not (folder / name).exists())
        # The scratch file is beside the result, since /tmp is often small or held in memory.
        trace.save(folder / name, scratch, renames)
        self.note(f"saved {name}")
        for text in trace.instruments.failures:
            self._keep_traceback(text)
        return name


def _warnings_of(recording: Recording) -> list[Notice]:
    missed = [messages.no_device_work(recording.kind.label)] if recording.missed_the_device else []
    return [*recording.warnings, *missed]


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
