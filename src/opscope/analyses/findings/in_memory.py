"""A finding about the peak of memory. Leaks and failures are the memory analysis's own."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from opscope.analyses.attribution import attribute
from opscope.analyses.findings.evidence import Evidence
from opscope.analyses.memory_holders import holders_of_records
from opscope.analyses.memory_use import NEVER, MemoryUse
from opscope.analyses.phases import Phase
from opscope.model.report import Finding
from opscope.model.units import spell_bytes

_SMALLEST_ON_CPU = 32 * 2**20
# The workspaces of a device's own libraries reach about half of this.
_SMALLEST_ON_DEVICE = 256 * 2**20


def large_temporary(evidence: Evidence, use: MemoryUse) -> Iterator[Finding]:
    """Most of the peak is a few outsized tensors that the backward pass does not need."""
    blocks, peak = use.blocks, use.peak
    alive = blocks.alive(peak)
    alive = alive[(blocks.record[alive] >= 0) & (blocks.freed[alive] != NEVER)]
    backward = evidence.phase_time[Phase.BACKWARD]
    alive = alive[backward.within(use.time[blocks.born[alive]], use.time[blocks.freed[alive]]) == 0]
    largest = int(blocks.size[alive].max(initial=0))
    smallest = _SMALLEST_ON_CPU if use.device == "cpu" else _SMALLEST_ON_DEVICE
    if not use.is_complete or largest < smallest:
        return
    alive = alive[blocks.size[alive] >= largest / 2]
    size, level = int(blocks.size[alive].sum()), int(use.level[peak])
    # A model's own activations come in a range of sizes, of which one has to be the largest.
    has_peers = ((blocks.size >= largest / 4) & (blocks.size < largest / 2)).any()
    if size < level / 2 or has_peers:
        return
    record = blocks.record[alive[np.argsort(-blocks.size[alive], kind="stable")[:1]]]
    (holder,), _ = holders_of_records(attribute(evidence.trace), record)
    maker = f", made by {holder.op}" if holder.op else ""
    yield Finding(
        "large_temporary",
        f"{spell_bytes(size)} of the {spell_bytes(level)} peak on {use.device} is temporary{maker}"
        + (f" in {holder.module}." if holder.module else "."),
        "If memory limits the batch size, compute it in chunks, in place, or under torch.compile.",
        file=holder.line.file if holder.line else None,
        line=holder.line.line if holder.line else None,
        evidence="memory",
    )
