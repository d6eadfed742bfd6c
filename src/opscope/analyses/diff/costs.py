"""What each operator, module and kernel cost per step on one side."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opscope.derived.module_costs import module_costs
from opscope.derived.operators import NO_OPERATOR, counted_calls, in_operators, owners
from opscope.derived.stalls import stalled_time
from opscope.derived.steps import device_issue_times
from opscope.model.arrays import Integers, Rows, distinct_pairs, lookup, mask_of, sum_by
from opscope.model.kinds import Kind, is_runtime
from opscope.model.steps import step_at
from opscope.model.torch_names import BACKEND_WORDS, COMPILED_GRAPH, STEP_NAME
from opscope.model.trace import Inputs, Trace


class Signature(NamedTuple):
    """The tensors that a call took. Scalars are left out: versions of torch differ in them."""

    shapes: str = ""
    dtypes: str = ""


@dataclass
class PerStep:
    """Calls and nanoseconds, per step."""

    calls: float = 0.0
    time: float = 0.0


@dataclass
class Tally:
    """The cost of one name, and what it is made of."""

    by_signature: dict[Signature, PerStep] = field(default_factory=lambda: defaultdict(PerStep))
    #: The time of the kernels, or of the backend operators, that did its work.
    kernels: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    #: The squared standard error of ``time``; None where one step cannot show it.
    variance: float | None = None
    #: The time of stalls, which ``by_signature`` leaves out so that they blur no other cause.
    stalled: float = 0.0

    @property
    def calls(self) -> float:
        return sum(cost.calls for cost in self.by_signature.values())

    @property
    def steady_time(self) -> float:
        """The time per step, without stalls."""
        return sum(cost.time for cost in self.by_signature.values())

    @property
    def time(self) -> float:
        return self.steady_time + self.stalled


Tallies = dict[Any, Tally]


class Work(NamedTuple):
    """Events that took time, each on behalf of one host row, or of -1."""

    owner: Rows
    time: Integers
    #: When the host started on it, which decides its step.
    issued: Integers
    #: Index into ``Trace.names`` of the kernel or backend operator that did it, or -1.
    kernel: Rows
    #: The part of ``time`` that was a stall.
    stalled: Integers


class Operators:
    """Gives each host row's time to an operator, in the same way on both sides.

    A runtime call counts towards the operator around it. A backend operator that only one side
    has, such as ``aten::cudnn_convolution``, counts towards the operator that called it. Where an
    operator calls itself, as under autocast, only the inner call counts: it has the real inputs.
    """

    def __init__(self, trace: Trace, backend_operators: set[str] | None = None) -> None:
        host = trace.host
        self.trace = trace
        own = ~is_runtime(host.kind)
        is_operator = host.kind == Kind.OPERATOR
        #: The operator that directly called each operator, or -1.
        self.caller = lookup(owners(trace), host.parent)
        self.caller[~(is_operator & lookup(is_operator, self.caller, False))] = -1
        self._is_backends = trace.names_where((backend_operators or set()).__contains__)[host.name]
        self._is_backends &= self.caller >= 0
        self.row = host.nearest(own & ~self._is_backends) if backend_operators else owners(trace)
        again = np.flatnonzero(host.selected & (lookup(host.name, self.caller) == host.name))
        # An operator that calls itself several times really recurses.
        again = again[np.bincount(self.caller[again])[self.caller[again]] == 1]
        self.calls = (counted_calls(trace) | mask_of(again, len(host))) & own & ~self._is_backends
        self.calls[self.caller[again]] = False
        self.calls &= host.kind != Kind.HOST_COLLECTIVE

    @cached_property
    def stalled(self) -> Integers:
        """The part of each host row's self time that was a stall."""
        return stalled_time(self.trace)

    def host_work(self, *, waits: bool = True) -> Work:
        """Self time on the host; without ``waits``, less the waits for a device."""
        host = self.trace.host
        counted = host.selected & (host.kind != Kind.HOST_COLLECTIVE)
        return self._self_times(np.flatnonzero(counted & (waits | (host.kind != Kind.SYNC))))

    def _self_times(self, rows: Rows) -> Work:
        host = self.trace.host
        backend_operator = np.where(self._is_backends[rows], host.name[rows], -1)
        time, issued = host.self_time[rows], host.start[rows]
        return Work(self.row[rows], time, issued, backend_operator, self.stalled[rows])

    def device_work(self) -> Work:
        """The selected kernels, copies and memsets."""
        device, rows = self.trace.device, np.flatnonzero(self.trace.device.selected)
        owner, time = lookup(self.row, device.owner[rows]), device.duration[rows]
        issued = device_issue_times(self.trace)[rows]
        return Work(owner, time, issued, device.name[rows], np.zeros_like(time))

    def names(self) -> set[str]:
        host = self.trace.host
        used = np.unique(host.name[host.selected & (host.kind == Kind.OPERATOR)])
        return {self.trace.names[number] for number in used.tolist()}

    def call_pairs(self) -> set[tuple[str, str]]:
        """Each operator's name, after that of an operator that called it."""
        host, names = self.trace.host, self.trace.names
        rows = np.flatnonzero(host.selected & (self.caller >= 0))
        callers, called, _ = distinct_pairs(host.name[self.caller[rows]], host.name[rows])
        return {(names[a], names[b]) for a, b in _rows(callers, called)}

    def by_operator(self, work: Work) -> Tallies:
        host, labels = self.trace.host, [*self.trace.names, NO_OPERATOR]
        of_work = lookup(host.name, work.owner, len(labels) - 1)
        # Work that has no operator counts as calls of its own.
        unowned = of_work[work.owner < 0]
        calls = np.append(host.name[self.calls], unowned)
        inputs = np.append(host.inputs[self.calls], np.zeros(len(unowned), np.int32))
        return _tally(self.trace, labels, calls, inputs, of_work, work)

    def by_module(self, on_device: bool, *, split: bool) -> Tallies:
        """Keyed by the rows of ``opscope modules``; with ``split``, by row and operator."""
        trace, host, costs = self.trace, self.trace.host, module_costs(self.trace)
        names = [*trace.names, STEP_NAME, NO_OPERATOR]
        if on_device:
            work, bucket = self.device_work(), costs.of_device[trace.device.selected]
            operator = lookup(host.name, work.owner, len(names) - 1)
        else:
            rows, python = np.flatnonzero(host.selected & in_operators(trace)), costs.python
            none = np.full(len(python.row), -1)
            outside = Work(none, python.duration, python.start, none, np.zeros_like(none))
            work = Work(*map(np.append, self._self_times(rows), outside))
            bucket = np.append(costs.of_host[rows], python.bucket)
            # Like a step's own time, Python in a module is no operator's. The rest is its label's.
            label = lookup(host.name, python.row, len(names) - 2)
            label[python.bucket < costs.first_rest] = len(names) - 2
            operator = np.append(lookup(host.name, self.row[rows], len(names) - 1), label)
        called = np.flatnonzero(self.calls & in_operators(trace))
        key, labels = np.append(costs.of_host[called], bucket), list[Hashable](costs.names)
        if split:
            buckets, operators, key = distinct_pairs(key, np.append(host.name[called], operator))
            labels = [(labels[a], names[b]) for a, b in _rows(buckets, operators)]
        calls, of_work = np.split(key, [len(called)])
        return _tally(trace, labels, calls, host.inputs[called], of_work, work)

    def by_kernel(self) -> Tallies:
        """Keyed by the kernel's name. ``Tally.kernels`` then holds its operators."""
        work, trace = self.device_work(), self.trace
        inputs = lookup(trace.host.inputs, work.owner, 0)
        kernels, work = work.kernel, work._replace(kernel=lookup(trace.host.name, work.owner))
        return _tally(trace, trace.names, kernels, inputs, kernels, work)


def find_backend_operators(base: list[Trace], new: list[Trace], *, other_backend: bool) -> set[str]:
    """The operators that only one side calls, to carry out an operator that both sides have.

    On the same backend, an operator counts only if it took the place of another.
    """
    sides = [[Operators(trace) for trace in side] for side in (base, new)]
    names = [set().union(*(run.names() for run in side)) for side in sides]
    shared = names[0] & names[1]
    pairs = [
        {pair for run in side for pair in run.call_pairs() if pair[1] not in shared}
        for side in sides
    ]
    choosers = shared
    if not other_backend:
        choosers = {caller for caller, _ in pairs[0]} & {caller for caller, _ in pairs[1]}
    found: set[str] = set()
    while more := {b for a, b in pairs[0] | pairs[1] if a in choosers or a in found} - found:
        found |= more
    return found


def _tally(
    trace: Trace,
    labels: Sequence[Hashable],
    call_key: Rows,
    call_inputs: Rows,
    work_key: Rows,
    work: Work,
) -> Tallies:
    steps = max(len(trace.steps), 1)
    found: Tallies = defaultdict(Tally)
    keys, inputs, cell = distinct_pairs(
        np.append(call_key, work_key),
        np.append(call_inputs, lookup(trace.host.inputs, work.owner, 0)),
    )
    calls = np.bincount(cell[: len(call_key)], minlength=len(keys))
    steady = work.time - work.stalled
    times = sum_by(cell[len(call_key) :], steady, len(keys))
    signatures = {number: _signature(trace.inputs[number]) for number in set(inputs.tolist())}
    for key, number, count, time in _rows(keys, inputs, calls, times):
        cost = found[labels[key]].by_signature[signatures[number]]
        cost.calls += count / steps
        cost.time += time / steps
    for row in np.flatnonzero(work.stalled).tolist():
        found[labels[work_key[row]]].stalled += int(work.stalled[row]) / steps

    keys, kernels, cell = distinct_pairs(work_key, work.kernel)
    for key, kernel, time in _rows(keys, kernels, sum_by(cell, steady, len(keys))):
        if kernel >= 0:
            found[labels[key]].kernels[trace.names[kernel]] += time / steps

    if steps > 1:
        keys, _, cell = distinct_pairs(work_key, step_at(trace.steps, work.issued))
        in_step = sum_by(cell, work.time, len(keys)).astype(np.float64)
        sums, squares = (np.bincount(keys, in_step**power, len(labels)) for power in (1, 2))
        variances = np.maximum(squares - sums**2 / steps, 0) / (steps * (steps - 1))
        for key in np.unique(np.append(call_key, work_key)).tolist():
            found[labels[key]].variance = float(variances[key])
    return dict(found)


def _rows(*columns: Rows) -> Any:
    return zip(*(column.tolist() for column in columns), strict=True)


def _signature(inputs: Inputs) -> Signature:
    tensors = [position for position, shape in enumerate(inputs.shapes) if shape]
    return Signature(
        ", ".join(str(inputs.shapes[position]) for position in tensors),
        ", ".join(inputs.dtypes[position] for position in tensors if position < len(inputs.dtypes)),
    )


def averaged(runs: list[Tallies]) -> Tallies:
    """The mean over runs. Each run has the same weight, as it does in the verdict."""
    if len(runs) == 1:
        return runs[0]
    merged: Tallies = defaultdict(Tally)
    for run in runs:
        for key, tally in run.items():
            merged[key].stalled += tally.stalled / len(runs)
            for signature, cost in tally.by_signature.items():
                merged[key].by_signature[signature].calls += cost.calls / len(runs)
                merged[key].by_signature[signature].time += cost.time / len(runs)
            for kernel, time in tally.kernels.items():
                merged[key].kernels[kernel] += time / len(runs)
    for key, tally in merged.items():
        times = [run[key].time if key in run else 0.0 for run in runs]
        tally.variance = statistics.variance(times) / len(runs)
    return dict(merged)


def with_common_names(base: list[Trace], new: list[Trace]) -> list[list[Trace]]:
    """Call ``CudnnBatchNormBackward0`` and ``MiopenBatchNormBackward0`` ``BatchNormBackward0``.

    A forward operator needs none of this: it runs below one that all backends share.
    """
    before, after = (
        {name for trace in side for name in trace.names if "Backward" in name}
        for side in (base, new)
    )
    common = {name: BACKEND_WORDS.sub("", name) for name in before | after}
    unlike = {common[name] for name in before ^ after}
    unlike &= {common[name] for name in before} & {common[name] for name in after}
    renamed = {name: plain for name, plain in common.items() if plain in unlike}
    if not renamed:
        return [base, new]
    return [
        [replace(trace, names=[renamed.get(name, name) for name in trace.names]) for trace in side]
        for side in (base, new)
    ]


def without_graph_keys(trace: Trace) -> Trace:
    """Any change to a compiled graph changes the key in its label, which would make it new."""
    matches = list(map(COMPILED_GRAPH.fullmatch, trace.names))
    if not any(matches):
        return trace
    pairs = zip(trace.names, matches, strict=True)
    return replace(trace, names=[name.replace(m[1], "*") if m else name for name, m in pairs])
