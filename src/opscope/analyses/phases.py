"""Which part of a training step each host event belongs to."""

import re
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from opscope.model.arrays import Mask, lookup
from opscope.model.kinds import Kind
from opscope.model.trace import Trace


class Phase(IntEnum):
    """The parts of a step, in the order in which they run."""

    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    OTHER = 4

    @property
    def word(self) -> str:
        """As reports spell it."""
        return self.name.lower()


# What torch itself names. Before 2022 a backward node had no wrapper, only its own name.
_TORCH_NAMES = {
    Phase.DATA: r"enumerate\((DataLoader|DataPipe)\)#.*",
    Phase.BACKWARD: r"autograd::engine::evaluate_function: .*|torch::autograd::\w+"
    r"|[A-Z]\w*Backward\d*",
    Phase.OPTIMIZER: r"Optimizer\.(step|zero_grad)#.*",
}
# What people and frameworks call their own labels, once punctuation is taken out.
_LABEL_WORDS = {
    Phase.DATA: r"(.* )?(data ?load(er|ing)?( next)?|load (data|batch)|(get|next|fetch) batch"
    r"|wait for (training )?batch)|data",
    Phase.FORWARD: r"(.* )?(forward|fwd)( pass)?",
    Phase.BACKWARD: r"(.* )?(backward|bwd)( pass)?",
    Phase.OPTIMIZER: r"optim(izer)?( step)?|zero grad",
}
_NONE = len(Phase)


def host_phases(trace: Trace) -> NDArray[np.uint8]:
    """The ``Phase`` of every row of ``trace.host``.

    The innermost of torch's own ranges around a row decides, so a forward pass that is run again
    for a checkpoint is backward. Failing that, the innermost label with a telling name decides.
    Any other operator is forward, with all that it calls; the rest is other.
    """
    host = trace.host
    phases = _inherited(trace, _by_name(trace.names, _TORCH_NAMES)[host.name])
    is_label = host.kind == Kind.LABEL
    labels = np.unique(host.name[is_label])
    words = [re.sub(r"[\W_]+", " ", trace.names[name]).strip().lower() for name in labels]
    of_label = np.full(len(trace.names), _NONE, np.uint8)
    of_label[labels] = _by_name(words, _LABEL_WORDS)
    if (of_label != _NONE).any():
        own = np.where(is_label, of_label[host.name], np.uint8(_NONE))
        phases = np.where(phases == _NONE, _inherited(trace, own), phases)
    undecided = phases == _NONE
    phases[undecided] = Phase.OTHER
    phases[undecided & in_subtrees(trace, host.kind == Kind.OPERATOR)] = Phase.FORWARD
    return phases


def device_phases(trace: Trace, of_host: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The ``Phase`` of every row of ``trace.device``: that of the host code that launched it."""
    device = trace.device
    return lookup(of_host, np.where(device.launch >= 0, device.launch, device.owner), Phase.OTHER)


def in_subtrees(trace: Trace, roots: Mask) -> Mask:
    """Whether each host row is one of ``roots`` or lies below one."""
    host = trace.host
    reach = np.maximum.accumulate(np.where(roots, host.subtree_stop, 0))
    return reach > np.arange(len(host), dtype=reach.dtype)


def outermost(trace: Trace, marked: Mask) -> Mask:
    """The marked host rows that lie below no other marked row."""
    return marked & ~lookup(in_subtrees(trace, marked), trace.host.parent, False)


def _by_name(names: list[str], patterns: dict[Phase, str]) -> NDArray[np.uint8]:
    either = re.compile("|".join(f"(?P<{phase.name}>{text})" for phase, text in patterns.items()))
    matches = map(either.fullmatch, names)
    return np.array([Phase[m.lastgroup] if m and m.lastgroup else _NONE for m in matches], np.uint8)


def _inherited(trace: Trace, own: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return lookup(own, trace.host.nearest(own != _NONE), _NONE)
