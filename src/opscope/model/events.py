"""The part of a trace that filters choose from: its tables of events, and its steps."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import methodcaller
from typing import Any, TypeVar

import msgspec
import numpy as np

from opscope.model.arrays import Integers, Mask, Rows
from opscope.model.report import Notice
from opscope.model.spans import DeviceSpans, HostSpans, MemoryEvents, NestedSpans, Spans
from opscope.model.steps import Step, issue_times

EventsT = TypeVar("EventsT", bound="Events")


class Track(msgspec.Struct, frozen=True):
    """A host thread or a device stream."""

    pid: str
    tid: str
    name: str
    #: As torch spells it, such as ``cuda:0``; None for a host thread.
    device: str | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class Events:
    """The base of ``Trace``, which adds what is known of the process that recorded them."""

    source: str
    names: list[str]
    tracks: list[Track]

    host: HostSpans
    #: Kernels, copies and memsets.
    device: DeviceSpans
    #: Annotations on a device's streams, which are no work: mirrored labels, waits and overhead.
    marks: DeviceSpans
    #: Python calls, named ``file.py(first line): function`` or ``nn.Module: Class_0``.
    frames: NestedSpans
    #: Our ``opscope::module NAME`` and ``opscope::line NAME`` labels, each named NAME.
    modules: NestedSpans
    lines: NestedSpans
    memory: MemoryEvents

    #: The steps that analyses count, in order of time.
    steps: list[Step]
    #: The steps that were recorded and are not counted, as after narrowing.
    steps_left_out: list[Step] = field(default_factory=list)
    #: What the steps were found from, where they are not the profiler's own.
    step_label: str | None = None
    #: The start and end of each stretch of recording. Nothing is known between two of them.
    windows: list[tuple[int, int]]

    warnings: list[Notice]
    #: Plain statements of what this trace covers, for a report's notes.
    notes: list[str]

    @property
    def all_steps(self) -> list[Step]:
        """Every recorded step, counted or not, in order of time."""
        return sorted([*self.steps, *self.steps_left_out], key=lambda step: step.start)

    @property
    def memory_on_cpu(self) -> Mask:
        """Which rows of ``memory`` are about the host's memory."""
        on_cpu: Mask = self.memory.device == (
            self.names.index("cpu") if "cpu" in self.names else -1
        )
        return on_cpu

    def with_steps(self: EventsT, kept: list[Step]) -> EventsT:
        """A view that counts only these steps. Its events are selected as before."""
        counted = set(kept)
        left_out = [step for step in self.all_steps if step not in counted]
        return replace(self, steps=kept, steps_left_out=left_out)

    def issue_times(self, table: Spans) -> Integers:
        """The moment that decides each row's step: its start or, on a device, its launch."""
        if isinstance(table, DeviceSpans):
            return issue_times(table, self.host, self.all_steps, self.windows)
        return table.start

    def window_at(self, time: Integers) -> Rows:
        """The index of the window that each moment falls in, or last came after."""
        later_starts = np.array([start for start, _ in self.windows[1:]], np.int64)
        return np.searchsorted(later_starts, time, "right")

    def span_tables(self) -> dict[str, Spans]:
        """Every table of ranges, by field name."""
        return {name: table for name, table in vars(self).items() if isinstance(table, Spans)}

    def names_where(self, test: Callable[[str], Any]) -> Mask:
        """One flag per interned name, to be indexed by a ``name`` column."""
        return np.fromiter(map(bool, map(test, self.names)), bool, len(self.names))

    def names_starting(self, *prefixes: str) -> Mask:
        """``names_where`` for the names that start with any of the prefixes."""
        return self.names_where(methodcaller("startswith", prefixes))
