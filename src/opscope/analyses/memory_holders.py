"""What a block of memory is, and the operator, module and line that it came from."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from opscope.analyses.attribution import Attribution
from opscope.analyses.memory_use import MemoryUse
from opscope.analyses.phases import Phase
from opscope.analyses.source_lines import SourceLine
from opscope.model.arrays import Rows, lookup

#: The kind of what is older than the window, where no more is known.
BEFORE_WINDOW = "before_window"


class Holder(NamedTuple):
    """Where memory came from. None is unknown."""

    kind: str
    op: str | None = None
    module: str | None = None
    line: SourceLine | None = None


def holders_of_records(attribution: Attribution, records: Rows) -> tuple[list[Holder], Rows]:
    """The distinct holders of some rows of ``trace.memory``, and each row's."""
    trace, host = attribution.trace, attribution.trace.host
    moments = attribution.memory_moments(records)
    phase = lookup(attribution.phase, moments.row, Phase.OTHER)
    module = attribution.modules_at(moments)
    phase[(phase == Phase.OTHER) & (module >= 0)] = Phase.FORWARD
    name = lookup(host.name, lookup(attribution.operator, moments.row))
    keys = np.stack([phase, name, module, attribution.lines_at(moments)], axis=1)
    distinct, numbers = np.unique(keys, axis=0, return_inverse=True)
    nodes, lines = attribution.tree.nodes, attribution.source.lines
    holders = [
        Holder(
            Phase(its_phase).word,
            trace.names[op] if op >= 0 else None,
            nodes[node].name if node >= 0 else None,
            lines[line] if line >= 0 else None,
        )
        for its_phase, op, node, line in distinct.tolist()
    ]
    return holders, numbers.reshape(-1)


def group_blocks(attribution: Attribution, use: MemoryUse, chosen: Rows) -> dict[Holder, Rows]:
    """Some of a device's blocks, by their holder."""
    blocks, tree = use.blocks, attribution.tree
    recorded = chosen[blocks.record[chosen] >= 0]
    groups: dict[Holder, Rows] = {}
    if len(recorded):
        holders, numbers = holders_of_records(attribution, blocks.record[recorded])
        order = np.argsort(numbers, kind="stable")
        parts = np.split(recorded[order], np.flatnonzero(np.diff(numbers[order])) + 1)
        groups.update(zip(holders, parts, strict=True))

    older = defaultdict(list)
    for block in chosen[blocks.resident[chosen] >= 0].tolist():
        resident = use.residents[blocks.resident[block]]
        node = None if resident.module is None else tree.of_label(use.window, resident.module)
        module = None if node is None else tree.nodes[node].name
        older[Holder(resident.kind, None, module)].append(block)
    groups.update({holder: np.array(found) for holder, found in older.items()})
    unknown = chosen[(blocks.record[chosen] < 0) & (blocks.resident[chosen] < 0)]
    return groups | ({Holder(BEFORE_WINDOW): unknown} if len(unknown) else {})
