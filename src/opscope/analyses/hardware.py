"""What a trace ran on, as far as it says."""

from opscope.model.kinds import Kind
from opscope.model.trace import Trace

# Operators that exist only for an accelerator's libraries.
_ACCELERATOR_OPERATORS = ("aten::cudnn_", "aten::_cudnn_", "aten::miopen_", "aten::_mps_")


def device_time_is_missing(trace: Trace) -> bool:
    """Whether work went to an accelerator whose own events were not recorded.

    Host time is then the time to launch the work, and says nothing of the time to do it.
    """
    if trace.has_device_time:
        return False
    if trace.process is not None:
        return trace.process.device != "cpu"
    kind = trace.host.kind
    return bool(
        ((kind == Kind.LAUNCH) | (kind == Kind.GRAPH_LAUNCH)).any()
        or any(name.startswith(_ACCELERATOR_OPERATORS) for name in trace.names)
    )
