"""The collectives of one trace: what each was, in which group, and how large."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opscope.derived.communication import blocked_from
from opscope.derived.messages import Messages, find_messages, listed_groups
from opscope.derived.operators import owners
from opscope.derived.steps import device_issue_times
from opscope.model.arrays import Integers, Mask, Rows, lookup
from opscope.model.dtypes import dtype_of
from opscope.model.kinds import Kind
from opscope.model.steps import Step, step_at
from opscope.model.trace import Details, Inputs, Trace

POINT_TO_POINT = "send_recv"
UNKNOWN = "collective"

# Tried in order on a name without its punctuation, so the longer words come first.
_OPERATIONS = {
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "crossdevicereduce": "all_reduce",
    "quickreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "deepep": "all_to_all",
    "dpskep": "all_to_all",
    "send": POINT_TO_POINT,
    "recv": POINT_TO_POINT,
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}
_ANCESTORS_SEARCHED = 3
_OWN_OPERATOR = re.compile(r"\w+::\w*(all_?reduce|all_?gather|reduce_scatter|all_?to_?all)")


class Channel(NamedTuple):
    """Collectives of one kind in one process group, which every member issues in one order."""

    operation: str
    group: str | None
    #: As the trace spells them. Separate groups can share a name.
    members: str | None
    size: int | None
    on_host: bool


@dataclass
class Collectives:
    """One row for each, in the order in which they were issued."""

    channels: list[Channel]
    channel: Rows
    #: Index into the trace's steps, or -1 outside them. Without steps, all are in step 0.
    step: Rows
    #: Into ``trace.host`` where ``on_host``, and otherwise into ``trace.device``.
    row: Rows
    on_host: Mask
    start: Integers
    duration: Integers
    #: Earlier than ``start`` for a host's send or receive, which starts once its thread waits.
    posted: Integers
    #: The whole buffer that bandwidth is reckoned from, or -1.
    size: Integers
    selected: Mask
    #: False where recording stopped first, so that the duration says nothing of waiting.
    finished: Mask
    #: Whether the job shows signs of groups other than the whole world.
    has_subgroups: bool
    messages: Messages

    @property
    def end(self) -> Integers:
        return self.start + self.duration


def extent(trace: Trace) -> tuple[int, int]:
    """The start of the first event on the host or a device, and the end of the last."""
    tables = [table for table in (trace.host, trace.device) if len(table)]
    first = min((int(table.start.min()) for table in tables), default=0)
    return first, max((int(table.end.max()) for table in tables), default=0)


def steps_or_whole(trace: Trace) -> list[Step]:
    """The counted steps or, where none is marked, one that holds everything."""
    if trace.all_steps:
        return trace.steps
    first, last = extent(trace)
    return [Step(0, first, last + 1)]


def unfinished_details(trace: Trace) -> Mask:
    """Which details are of a collective that outlasted the recording. Index it by ``details``."""
    return np.array([bool(details.unfinished) for details in trace.details])


def find_collectives(trace: Trace, steps: list[Step]) -> Collectives:
    """Those that a device carried out, and those that the host did."""
    host, device = trace.host, trace.device
    on_host = np.flatnonzero(host.kind == Kind.HOST_COLLECTIVE)
    on_device = np.flatnonzero(device.kind == Kind.COLLECTIVE)
    call = trace.device.issuer[on_device]

    def both(field: str) -> Any:
        return np.append(getattr(host, field)[on_host], getattr(device, field)[on_device])

    issued = np.append(host.start[on_host], device_issue_times(trace)[on_device])
    evidence = _evidence(trace, np.append(on_host, call), both("name"), both("details"))
    from_host = np.arange(len(issued)) < len(on_host)
    kinds, number = np.unique(np.column_stack([from_host, evidence]), axis=0, return_inverse=True)
    number = number.reshape(-1)
    described = [_describe(trace, trace.world_size, *kind) for kind in kinds.tolist()]
    in_group = np.array([channel.operation != POINT_TO_POINT for channel, _ in described], bool)
    # Each process group has a stream of its own.
    streams = np.unique(device.track[on_device][in_group[number[len(on_host) :]]])
    if has_subgroups := len(streams) > 1 or _lists_subgroups(trace):
        described = [_describe(trace, None, *kind) for kind in kinds.tolist()]
    channels = list(dict.fromkeys(channel for channel, _ in described))
    step = step_at(steps, issued)
    start, end = both("start"), both("start") + both("duration")
    cut_off = unfinished_details(trace)[both("details")]
    if steps:
        end = np.where(cut_off, np.clip(steps[-1].end, start, end), end)
    posted = start.copy()
    start[: len(on_host)], posted[: len(on_host)] = blocked_from(trace, on_host)
    start = np.minimum(start, end)
    order = np.lexsort((posted, issued))
    number = number[order]
    point_to_point = np.flatnonzero(~in_group[number])
    issuer, details = np.append(on_host, call)[order], evidence[order, 1]
    return Collectives(
        channels=channels,
        channel=np.array([channels.index(channel) for channel, _ in described], np.int32)[number],
        step=step[order].astype(np.int32),
        row=np.append(on_host, on_device)[order].astype(np.int32),
        on_host=from_host[order],
        start=start[order],
        duration=(end - start)[order],
        posted=posted[order],
        size=np.array([size for _, size in described], np.int64)[number],
        selected=both("selected")[order],
        finished=~cut_off[order],
        has_subgroups=has_subgroups,
        messages=find_messages(
            trace, point_to_point, issuer[point_to_point], details[point_to_point]
        ),
    )


def _evidence(trace: Trace, call: Rows, name: Rows, details: Rows) -> Integers:
    """For each: its own name and details, and the name and inputs of the call around it.

    A kernel's name can mislead: all-to-all runs as SendRecv, and a barrier as AllReduce.
    """
    host = trace.host
    is_call = (host.kind == Kind.COLLECTIVE_CALL) | (host.kind == Kind.HOST_COLLECTIVE)
    described = np.array([bool(each.collective) for each in trace.details])
    named_by = np.full(len(call), -1)
    operator = lookup(owners(trace), call)
    for _ in range(_ANCESTORS_SEARCHED + 1):
        named_by = np.where((named_by < 0) & lookup(is_call, call, False), call, named_by)
        details = np.where(described[details], details, lookup(host.details, call, 0))
        call = lookup(host.parent, call)
    # Libraries with kernels of their own make no such call, but name their operator after it.
    names = np.unique(lookup(host.name, operator[named_by < 0])).tolist()
    telling = [n for n in names if n >= 0 and _OWN_OPERATOR.match(trace.names[n])]
    own = (named_by < 0) & np.isin(lookup(host.name, operator), telling)
    named_by = np.where(own, operator, named_by)
    call_name, inputs = lookup(host.name, named_by), lookup(host.inputs, named_by, 0)
    return np.column_stack([name, details, call_name, inputs]).astype(np.int64)


def _describe(
    trace: Trace,
    usual_size: int | None,
    on_host: int,
    name: int,
    details: int,
    call_name: int,
    inputs: int,
) -> tuple[Channel, int]:
    known = trace.details[details]
    names = [known.collective or "", trace.names[call_name] if call_name >= 0 else ""]
    operations = (_operation(text) for text in (*names, trace.names[name]))
    operation = next((found for found in operations if found), UNKNOWN)
    ranks = known.group_size or usual_size
    channel = Channel(operation, known.group_name, known.group_ranks, ranks, bool(on_host))
    if known.elements_in is None:
        given = trace.inputs[inputs]
        if operation == "all_reduce" and _OWN_OPERATOR.match(names[1]):
            given = _first_tensor(given)
        known = _from_inputs(known, given, operation, ranks)
    return channel, _size(known, operation)


def _lists_subgroups(trace: Trace) -> bool:
    """Whether the header lists a process group that is smaller than the world."""
    return any(g.get("pg_size") not in (None, 0, trace.world_size) for g in listed_groups(trace))


def _operation(name: str) -> str | None:
    letters = re.sub(r"[^a-z]", "", name.lower())
    return next((word for part, word in _OPERATIONS.items() if part in letters), None)


def _first_tensor(inputs: Inputs) -> Inputs:
    """An all-reduce operator also takes handles, options and perhaps its output."""
    pairs = zip(inputs.shapes, inputs.dtypes, strict=False)
    return next((Inputs([s], [dtype]) for s, dtype in pairs if s and dtype_of(dtype)), Inputs())


def _from_inputs(known: Details, inputs: Inputs, operation: str, ranks: int | None) -> Details:
    """Backends that write no record still list the tensors that they were given."""
    tensors = [shape for shape in inputs.shapes if all(isinstance(n, int) for n in shape)]
    if not inputs.dtypes or len(tensors) != len(inputs.shapes) or len(set(inputs.dtypes)) > 1:
        return known
    elements = sum(math.prod(shape) for shape in tensors)
    gathered = elements * ranks if ranks else None
    return Details(
        elements_in=elements,
        elements_out=gathered if operation in ("all_gather", "gather") else elements,
        dtype=inputs.dtypes[0],
    )


def _size(known: Details, operation: str) -> int:
    """As nccl-tests counts it: the gathered output, or else the input."""
    dtype = dtype_of(known.dtype)
    elements = known.elements_out if operation in ("all_gather", "gather") else known.elements_in
    if operation in ("broadcast", "scatter", POINT_TO_POINT):
        elements = max(known.elements_in or 0, known.elements_out or 0) or elements
    if operation == "barrier" or elements is None or dtype is None:
        return -1
    size = elements * dtype.size
    return size if 0 <= size < 2**53 else -1


def bus_factor(operation: str, ranks: int | None) -> float | None:
    """What turns algorithm bandwidth into a rate that can be held against a link's."""
    if operation in ("broadcast", "reduce", POINT_TO_POINT):
        return 1.0
    if not ranks or operation in ("barrier", UNKNOWN):
        return None
    return (2 if operation == "all_reduce" else 1) * (ranks - 1) / ranks
