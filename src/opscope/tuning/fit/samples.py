"""One trial: every block of a few steps, named so that those of other trials can be matched."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from opscope.capture.launch.run_folder import RunFolder
from opscope.capture.options import RunOptions, Schedule, StepOn
from opscope.derived.allocations import (
    BEFORE_WINDOW,
    NEVER,
    Blocks,
    Holder,
    MemoryUse,
    fullest_uses,
    group_blocks,
)
from opscope.model.arrays import Rows
from opscope.model.failure import FAILURE_FILES
from opscope.model.machine import free_host_bytes
from opscope.model.process_memory import memory_caps, process_memory
from opscope.model.report import Notice
from opscope.model.trace import Trace
from opscope.readers.load import load
from opscope.tuning.trials import run_trial

PLACEHOLDER = "{}"
# The first step makes the optimizer's state. The next two begin with what a step leaves behind.
_SCHEDULE = Schedule(wait=0, warmup=1, active=2)
#: A trial is ended once less than this share is left of the memory that was free before it.
_LAST_SHARE = 0.15
_SAFE_SHARE = 0.8
#: What Python and torch are taken to need, where the system does not tell.
_PROCESS_BYTES = 1 << 30


class TrialError(Exception):
    """A trial gave no sample. Its arguments are the reason in a line, and in full."""


@dataclass(frozen=True)
class Sample:
    """The memory of the fullest device at one value."""

    value: int
    device: str
    blocks: Blocks
    states: int
    #: For each block: its holder, its step, how many such blocks there are, and which it is.
    keys: list[tuple[Holder, int, int, int]]
    peak_bytes: int
    step_seconds: float
    #: How much more was in use after the last step than after the one before.
    growth_bytes: int = 0
    warnings: Sequence[Notice] = ()
    #: How much more this machine could safely have given the trial, if that is known.
    room: int | None = None


@dataclass(frozen=True)
class Script:
    """A command with a place for the value."""

    command: Sequence[str]
    device: str | None
    step_on: StepOn
    seconds: float
    writable: Sequence[str] = ()
    step_every: int = 1

    def sample(self, value: int) -> Sample:
        """Run it for a few steps, with the user's files protected."""
        command = with_value(self.command, value)
        options = RunOptions(
            schedule=_SCHEDULE,
            step_on=self.step_on,
            step_every=self.step_every,
            memory=True,
            exit_after=True,
            device=self.device,
        )
        with tempfile.TemporaryDirectory(prefix="opscope-fit-") as made:
            folder, guard = RunFolder(Path(made), command, options), _MemoryGuard()
            trial = run_trial(
                command,
                entry="opscope.tuning.fit.entry:begin",
                settings={"folder": made, "options": msgspec.to_builtins(options)},
                seconds=self.seconds,
                writable=[made, *self.writable],
                until=guard.is_short,
            )
            if guard.has_stopped:
                raise TrialError(*["It was stopped, since this machine was short of memory."] * 2)
            folder.close(trial.status or 0)
            # What fails after the window, such as a step that needs the whole run, does not matter.
            has_window = any(".window" in name for name in folder.traces)
            ran_out = any(Path(made).glob(FAILURE_FILES))
            if trial.failure and (ran_out or not has_window):
                raise TrialError(trial.failure, trial.explain())
            trace = load(made, cache=False) if folder.traces else None
        uses = list(fullest_uses(trace).values()) if trace else []
        if trace is None or not uses:
            raise TrialError("It made no tensor.", f"It made no tensor. {trial.explain()}")
        use = max(uses, key=lambda use: (use.device != "cpu", use.peak_bytes))
        return replace(_sample_of(trace, use, value), room=guard.room(use.peak_bytes))


def with_value(command: Sequence[str], value: int) -> list[str]:
    """Fill in the places. Braces in the code after ``-c`` are Python's, if there are others."""
    places = [at for at, word in enumerate(command) if PLACEHOLDER in word]
    places = [at for at in places if command[at - 1] != "-c"] or places
    return [
        word.replace(PLACEHOLDER, str(value)) if at in places else word
        for at, word in enumerate(command)
    ]


class _MemoryGuard:
    """Watches a trial, since a prediction can be wrong and the first trial has none."""

    def __init__(self) -> None:
        self.has_stopped = False
        self._free = free_host_bytes()
        self._limits = memory_caps()
        self._most: dict[str, int] = {}
        with suppress(AttributeError, ValueError, OSError):
            # Where the free memory is not known, half of it all is taken to be.
            whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            self._limits["resident"] = self._free or whole // 2

    def is_short(self, pid: int) -> bool:
        if used := process_memory(pid):
            self._most = {k: max(size, self._most.get(k, 0)) for k, size in used._asdict().items()}
        self.has_stopped = (free_host_bytes() or 0) < _LAST_SHARE * (self._free or 0)
        return self.has_stopped

    def room(self, peak: int) -> int | None:
        """How much more than this trial one could safely take."""
        rooms = (
            int(_SAFE_SHARE * (limit - max(self._most.get(name, _PROCESS_BYTES + peak), peak)))
            for name, limit in self._limits.items()
        )
        return min(rooms, default=None)


def _sample_of(trace: Trace, use: MemoryUse, value: int) -> Sample:
    blocks = use.blocks
    steps, _, ends = use.step_states(trace)
    groups: dict[Holder, Rows] = group_blocks(trace, use, np.arange(len(blocks.size)))
    rows: list[tuple[Any, ...]] = []
    for holder, found in groups.items():
        size, born, freed = blocks.size[found], blocks.born[found], blocks.freed[found]
        if holder.kind in ("tensor", BEFORE_WINDOW):
            # Older tensors come in no order. Those that stay matter only by their sum.
            stays = freed == NEVER
            rows += [(holder._replace(op=""), 0, 0, NEVER, int(size[stays].sum()))]
            size, born, freed = size[~stays], born[~stays], freed[~stays]
        order = np.lexsort((size, freed, born))
        step = np.searchsorted(ends, born[order])
        columns = (step, born[order], freed[order], size[order])
        rows += ((holder, *row) for row in zip(*(c.tolist() for c in columns), strict=True))
    # A device's allocator also counts what no tensor holds, such as a library's workspace.
    unlisted = int(use.level[0] - blocks.size[blocks.alive(0)].sum())
    rows.append((Holder(BEFORE_WINDOW, "workspace"), 0, 0, NEVER, max(unlisted, 0)))

    counts, seen = Counter(row[:2] for row in rows), Counter[tuple[Any, ...]]()
    keys = []
    for holder, step, *_ in rows:
        keys.append((holder, step, counts[holder, step], seen[holder, step]))
        seen[holder, step] += 1
    born, freed, size = np.array([row[2:] for row in rows], np.int64).T
    none = np.full(len(rows), -1)
    span = use.time[-1] - use.time[0]
    return Sample(
        value=value,
        device=use.device,
        blocks=Blocks(size, born, freed, none, none),
        states=len(use.level),
        keys=keys,
        peak_bytes=use.peak_bytes,
        step_seconds=float(span) / 1e9 / max(len(steps), 1),
        growth_bytes=int(np.diff(use.level[ends])[-1]) if len(steps) == _SCHEDULE.active else 0,
        warnings=trace.process.warnings if trace.process else (),
    )
