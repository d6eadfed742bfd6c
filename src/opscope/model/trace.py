"""What one process recorded, in vendor-neutral columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from opscope.model.arrays import Mask
from opscope.model.report import Notice
from opscope.model.run import ProcessRecord, RunRecord
from opscope.model.spans import DeviceSpans, HostSpans, MemoryEvents, NestedSpans, Spans

STEP_NAME = "ProfilerStep*"


class Track(msgspec.Struct, frozen=True):
    """A host thread or a device stream."""

    pid: str
    tid: str
    name: str
    #: As torch spells it, such as ``cuda:0``; None for a host thread.
    device: str | None = None


class Inputs(msgspec.Struct, frozen=True):
    """An operator's arguments as torch recorded them."""

    #: One list of sizes per argument: empty for a scalar, a list of lists for a tensor list.
    shapes: list[Any] = []
    #: torch's C++ names, such as ``float``, ``c10::BFloat16`` and ``Scalar``.
    dtypes: list[str] = []


class Details(msgspec.Struct, frozen=True, omit_defaults=True):
    """What only some events carry. None means not recorded."""

    #: Convolutions and attention: each non-tensor argument as text, such as ``[1, 1]``.
    arguments: tuple[str, ...] | None = None
    #: Before 2022, in place of frames; outermost first.
    call_stack: tuple[str, ...] | None = None
    #: A copy to or from host memory that is not pinned.
    pageable: bool | None = None
    #: The ``tid`` of the stream that a DEVICE_WAIT waits for.
    waits_for_stream: int | None = None
    collective: str | None = None
    elements_in: int | None = None
    elements_out: int | None = None
    dtype: str | None = None
    group_name: str | None = None
    group_size: int | None = None
    group_ranks: str | None = None


class Step(msgspec.Struct, frozen=True):
    """One recorded step, as long as the host took over it."""

    number: int
    start: int
    end: int


@dataclass(eq=False, repr=False, kw_only=True)
class Trace:
    """What one process recorded. Get one from :func:`opscope.load` and pass it to an analysis.

    ``source``, ``rank``, ``world_size``, ``warnings`` and :meth:`narrow` are public. The columns
    are not: for events, use ``opscope export`` to Parquet.
    """

    source: str
    #: The files that were read, one for each window.
    files: list[str]
    #: The time of each window's first event as its file has it.
    first_timestamps: list[int]

    names: list[str]
    tracks: list[Track]
    inputs: list[Inputs]
    details: list[Details]

    host: HostSpans
    #: Kernels, copies and memsets.
    device: DeviceSpans
    #: What is drawn beside device work but is none: mirrored labels, waits, profiler overhead.
    marks: DeviceSpans
    #: Python calls, named ``file.py(first line): function`` or ``nn.Module: Class_0``.
    frames: NestedSpans
    #: Our ``opscope::module NAME`` and ``opscope::line NAME`` labels, each named NAME.
    modules: NestedSpans
    lines: NestedSpans
    memory: MemoryEvents

    #: In order of time; after ``narrow``, those that remain.
    steps: list[Step]
    #: The start and end of each stretch of recording. Nothing is known between two of them.
    windows: list[tuple[int, int]]
    #: Times count from the first event. This is that moment by the recording host's clock.
    origin: int

    rank: int | None
    world_size: int | None
    host_name: str | None
    #: ``CUDA``, ``ROCm``, ``XPU`` and so on; None where only the CPU was recorded.
    device_label: str | None
    #: Product names by device, such as ``{"cuda:0": "NVIDIA H100"}``.
    device_names: dict[str, str]
    #: Only the header keys that we know: other people's headers can hold secrets.
    header: dict[str, Any]

    warnings: list[Notice]
    #: Plain statements of what this trace covers, for a report's notes.
    notes: list[str]
    run: RunRecord | None = None
    process: ProcessRecord | None = None

    @property
    def has_device_time(self) -> bool:
        """Whether any device work was recorded. Without it device time is unknown, not zero."""
        return len(self.device) > 0

    def span_tables(self) -> dict[str, Spans]:
        """Every table of ranges, by field name."""
        return {name: table for name, table in vars(self).items() if isinstance(table, Spans)}

    def names_where(self, test: Callable[[str], Any]) -> Mask:
        """One flag per interned name, to be indexed by a ``name`` column."""
        return np.fromiter((bool(test(name)) for name in self.names), bool, len(self.names))

    def narrow(
        self,
        *,
        steps: Iterable[int] | None = None,
        start_us: float | None = None,
        end_us: float | None = None,
        thread: str | int | None = None,
        name: str | None = None,
        within: str | None = None,
    ) -> Trace:
        """A view in which every analysis counts only the events that meet all the conditions.

        Args:
            steps: Step numbers. Device work belongs to the step that launched it.
            start_us: Events that start at or after this time, counted from the first event.
            end_us: Events that start before this time.
            thread: The id, or a pattern for the name, of a thread or a stream.
            name: A pattern for the names of operators, labels and kernels.
            within: A pattern for the labels, operators or modules to look inside.

        A pattern is part of a name in any case, or a whole name with ``*`` and ``?``.
        """
        from opscope.model.narrowing import narrow

        return narrow(self, steps, start_us, end_us, thread, name, within)

    def __repr__(self) -> str:
        return (
            f"<Trace of {self.source}: {len(self.host):,} host events, "
            f"{len(self.device):,} device events, {len(self.steps):,} steps>"
        )
