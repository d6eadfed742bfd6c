"""Pruned embedding lookups with FBGEMM's arguments, table layout and results, on any device."""

from opscope.pruning.operators import (
    pruned_array_lookup,
    pruned_hashmap_insert,
    pruned_hashmap_lookup,
)

__all__ = ["pruned_array_lookup", "pruned_hashmap_insert", "pruned_hashmap_lookup"]
