"""What one process has learnt and saved, and writing it where the launcher looks."""

from __future__ import annotations

import itertools
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from opscope.capture import shortfalls
from opscope.capture.journal import JOURNAL_FOLDER, Journal, write_journal
from opscope.capture.options import MOST_STEP_TIMES
from opscope.capture.recording import Recording, distributed_info, kind_in_use
from opscope.model.redirects import Redirect
from opscope.model.report import Notice
from opscope.model.run import ProcessRecord, StepTime


class Ledger:
    """One process's part of the run folder."""

    def __init__(self, folder: Path, redirects: Callable[[], list[Redirect]]) -> None:
        self.record = ProcessRecord(
            pid=os.getpid(),
            python_version=platform.python_version(),
            torch_version=str(torch.__version__),
        )
        self.journal = Journal(record=self.record)
        self._folder = folder
        self._redirects = redirects
        # Process ids repeat across hosts and containers that share the folder.
        self._name = f"{os.getpid()}-{os.urandom(3).hex()}"

    def warn(self, notice: Notice) -> None:
        """Add a warning, once."""
        if notice not in self.record.warnings:
            self.record.warnings.append(notice)

    def add_step(self, number: int, wall_ns: int, phase: str) -> None:
        """Count a step, and keep its time if there is room."""
        self.record.step_count += 1
        room = MOST_STEP_TIMES * (2 if phase == "recorded" else 1)
        if len(self.record.steps) < room:
            self.record.steps.append(StepTime(number, wall_ns, phase))

    @property
    def is_full(self) -> bool:
        """Whether no more unprofiled steps will be kept."""
        return len(self.record.steps) >= MOST_STEP_TIMES

    def save_window(self, recording: Recording, renames: Mapping[str, str]) -> None:
        """Write a window's trace into the run folder."""
        self.describe()
        self.record.traces.append(self._save(recording, self._folder, "window", renames))
        if recording.missed_the_device:
            self.warn(shortfalls.no_device_work(recording.kind.label))

    def save_fallback(self, pieces: Sequence[Recording]) -> None:
        """Write the fallback where the launcher will look if nothing better turns up."""
        self.describe()
        folder = self._folder / JOURNAL_FOLDER
        folder.mkdir(exist_ok=True)
        for piece in pieces:
            self.journal.fallback_traces.append(self._save(piece, folder, "start", {}))
        on_device = [piece for piece in pieces if piece.traces_device]
        if on_device and all(piece.missed_the_device for piece in on_device):
            self.warn(shortfalls.no_device_work(on_device[0].kind.label))

    def forget_steps(self) -> None:
        """Delete what was recorded by a boundary that has been replaced."""
        traces, self.record.traces = self.record.traces, []
        self.record.steps.clear()
        self.record.step_count = 0
        self.journal.has_windows = self.journal.has_step_times = False
        if traces:
            self.write()
        for name in traces:
            (self._folder / name).unlink(missing_ok=True)

    def describe(self) -> None:
        """Note the rank and the device, while the script still has them."""
        record = self.record
        if group := distributed_info():
            record.rank, record.world_size = group["rank"], group["world_size"]
        elif record.rank is None:
            record.rank, record.world_size = _variable("RANK"), _variable("WORLD_SIZE")
        self.journal.local_world_size = _variable("LOCAL_WORLD_SIZE") or record.world_size or 1
        record.threads = torch.get_num_threads()
        with suppress(RuntimeError):  # A device that has failed answers no questions.
            kind = kind_in_use()
            device = kind.device()
            if record.device_name is None or record.device != str(device):
                record.device, record.device_name = str(device), kind.name(device)

    def write(self) -> None:
        """Tell the launcher."""
        self.record.redirects = self._redirects()
        write_journal(self._folder, self._name, self.journal)

    @property
    def has_redirects(self) -> bool:
        """Whether retargeting changed any call."""
        return bool(self._redirects())

    def _save(self, trace: Recording, folder: Path, part: str, renames: Mapping[str, str]) -> str:
        rank = "" if self.record.rank is None else f"rank{self.record.rank}."
        names = (f"{rank}pid{os.getpid()}.{part}{n}.pt.trace.json.gz" for n in itertools.count(1))
        name = next(name for name in names if not (folder / name).exists())
        trace.save(folder / name, renames=renames)
        for warning in trace.warnings:
            self.warn(warning)
        return name


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
