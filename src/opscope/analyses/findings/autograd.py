"""Findings about work that autograd does and nobody needs."""

from collections.abc import Iterator

import numpy as np

from opscope.analyses.findings.evidence import Evidence
from opscope.analyses.findings.rules import Found, Rule
from opscope.analyses.findings.savings import TUNE, named
from opscope.derived.operators import top_calls
from opscope.derived.phases import Phase, host_phases
from opscope.model.arrays import Mask, lookup, mask_of
from opscope.model.intervals import IntervalSet
from opscope.model.kinds import Kind
from opscope.model.steps import step_bounds
from opscope.model.torch_names import ACCUMULATE_GRAD, BACKWARD_WRAPPER, COMPILED_REGION
from opscope.model.trace import Trace

# About what it takes to make a node, and later to free it.
_NODE_NS = 3_000
# A CPU's operators are slower for writing to fresh memory and missing the fused paths. This is the
# median over six small models, which lost from 3% to 25%.
_OF_CPU_OPERATORS = 0.08


@Rule(shown_by="lines")
def gradients_in_inference(
    evidence: Evidence, *, count: int = 3, share: float = 0.25
) -> Iterator[Found]:
    """In each of two steps or more, autograd records {count} nodes that no backward pass runs. The
    operators that made them take {share} of all operators' time.
    """
    trace, host = evidence.trace, evidence.trace.host
    if len(trace.steps) < 2 or not host.made_node.any():
        return
    in_backward = host_phases(trace) == Phase.BACKWARD
    trains = in_backward.any()
    linked, run = host.forward >= 0, _computing_nodes(trace)
    if trains and not (linked.any() and (linked & run).sum() >= 0.9 * run.sum()):
        return  # The trace has lost events, or does not say which nodes the backward passes ran.
    unused = host.made_node & ~mask_of(host.forward, len(host)) & ~in_backward
    nodes = evidence.of_loop(np.flatnonzero(unused))
    starts = np.sort(host.start[nodes])
    by_step = np.diff(np.searchsorted(starts, step_bounds(trace.steps)), axis=0)
    # The last steps' backward pass may have come after the recording.
    if by_step.min() < count:
        return
    # A compiled region is an operator around a whole model, most of whose nodes may be used.
    is_region = trace.names_starting(COMPILED_REGION)[host.name]
    outermost = host.outermost(((host.kind >= Kind.OPERATOR) & ~is_region) | unused)
    calls = np.unique(host.nearest(outermost)[nodes])
    everything = evidence.of_loop(top_calls(trace))
    if host.duration[calls].sum() < share * host.duration[everything].sum():
        return
    start = host.start[nodes]
    time = evidence.unhidden(IntervalSet.of(start, start + _NODE_NS)).length
    if not evidence.device:
        time += int(_OF_CPU_OPERATORS * host.duration[calls].sum())
    yield Found(
        f"Autograd records {evidence.how_many(len(nodes), 'node')} that no backward pass uses. "
        "That keeps activations in memory and rules out torch's fused paths for inference. It "
        f"costs roughly {evidence.cost(time)}, and more where a fused path would apply.",
        "Run the part that needs no gradients, such as a teacher model, inside torch.no_grad()."
        if trains
        else "If nothing calls backward on these results, run the model inside "
        f"torch.inference_mode(); model.eval() does not stop autograd. {TUNE}",
        time,
        evidence.line_of(calls, host.duration[calls]),
    )


@Rule(shown_by="ops")
def anomaly_detection(evidence: Evidence, *, share: float = 0.5) -> Iterator[Found]:
    """Autograd checks the results of {share} of its backward nodes for NaN."""
    trace, host = evidence.trace, evidence.trace.host
    if "aten::isnan" not in trace.names:
        return
    wrappers = trace.names_starting(BACKWARD_WRAPPER)[host.name]
    beside_node = lookup(wrappers, host.parent, False)
    checked = np.unique(host.parent[beside_node & named(trace, "aten::isnan")])
    checks = ("aten::isnan", "aten::_is_any_true", "aten::any", "aten::item")
    rows = evidence.of_loop(np.flatnonzero(beside_node & named(trace, *checks)))
    # A user's own hook has the same place, but not on most nodes.
    if not len(rows) or len(checked) < max(2, share * _computing_nodes(trace).sum()):
        return
    lost = evidence.unhidden(IntervalSet.of_rows(host, rows) | _tracebacks(evidence)).length
    yield Found(
        "Anomaly detection is on: autograd saves a traceback for each node, and checks each "
        f"gradient for NaN. That takes about {evidence.cost(lost)}.",
        "Remove torch.autograd.set_detect_anomaly(True), or detect_anomaly, once the debugging is "
        f"done. {TUNE}",
        lost,
    )


def _tracebacks(evidence: Evidence) -> IntervalSet:
    """When operators saved a Python traceback for their node, and one for each parameter's.

    They do that first, so it is nearly all the time before their first call. An operator that
    calls nothing is given the time that one traceback takes in the others.
    """
    host = evidence.trace.host
    makers = evidence.of_loop(np.flatnonzero(host.made_node))
    start, calls = host.start[makers], host.subtree_stop[makers] > makers + 1
    if not calls.any():
        return IntervalSet.of_pairs([])
    time = host.duration[makers].copy()
    time[calls] = host.start[makers[calls] + 1] - start[calls]
    time[~calls] = time[~calls].clip(max=int(np.quantile(time[calls], 0.25)))
    return IntervalSet.of(start, start + time)


def _computing_nodes(trace: Trace) -> Mask:
    """The backward nodes that an operator made. The others only store a gradient."""
    return trace.names_where(
        lambda name: name.startswith(BACKWARD_WRAPPER) and not name.endswith(ACCUMULATE_GRAD)
    ).take(trace.host.name)
