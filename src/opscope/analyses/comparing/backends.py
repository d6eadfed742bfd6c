"""One name for backward nodes that each backend names after itself."""

import re
from dataclasses import replace

from opscope.model.trace import Trace

_BACKEND_WORDS = re.compile(
    r"\b(?:Cudnn|Miopen|Mkldnn|Native|Mps)(?=[A-Z]\w*Backward\d*$)"
    r"|(?<=ScaledDotProduct)(?:Flash|Efficient|Cudnn|Fused)(?=Attention\w*Backward\d*$)"
    r"|(?:ForCpu|ForMps|Overrideable|(?<=Rnn)Layer)(?=Backward\d*$)"
)


def with_common_names(base: list[Trace], new: list[Trace]) -> list[list[Trace]]:
    """Call ``CudnnBatchNormBackward0`` and ``MiopenBatchNormBackward0`` ``BatchNormBackward0``.

    A forward operator needs none of this: it runs below one that all backends share.
    """
    before, after = (
        {name for trace in side for name in trace.names if "Backward" in name}
        for side in (base, new)
    )
    common = {name: _BACKEND_WORDS.sub("", name) for name in before | after}
    unlike = {common[name] for name in before ^ after}
    unlike &= {common[name] for name in before} & {common[name] for name in after}
    renamed = {name: plain for name, plain in common.items() if plain in unlike}
    if not renamed:
        return [base, new]
    return [
        [replace(trace, names=[renamed.get(name, name) for name in trace.names]) for trace in side]
        for side in (base, new)
    ]
