"""The lookups on CUDA, ROCm and XPU.

Each program takes a block of positions, so tables of any sizes share the device evenly. The
kernels trust no value that they load: whatever the offsets hold, every access is in bounds and
every loop ends. A fault sets ``fault[0]``.
"""

# mypy: ignore-errors
import triton
import triton.language as tl

from opscope.pruning import layout

_EMPTY = tl.constexpr(layout.EMPTY)
_SHIFT_32_A, _SHIFT_32_B, _SHIFT_32_C = map(tl.constexpr, layout.SHIFTS_32)
_SHIFT_64_A, _SHIFT_64_B, _SHIFT_64_C = map(tl.constexpr, layout.SHIFTS_64)
_TIMES_32_A, _TIMES_32_B = map(tl.constexpr, layout.MULTIPLIERS_32)
_TIMES_64_A, _TIMES_64_B = map(tl.constexpr, layout.MULTIPLIERS_64)

# Triton would compile again for each size that is 1 or a multiple of 16.
_SIZES = ["count", "tables", "bags", "rows"]


@triton.jit
def _report(fault, wrong):
    tl.store(fault, 1, mask=tl.max(wrong.to(tl.int32), axis=0) > 0)


@triton.jit(do_not_specialize=_SIZES)
def check_offsets(offsets, table_offsets, fault, count, tables, bags, rows, block: tl.constexpr):
    """Launched over ``tables * bags`` positions."""
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    all_bags = tables.to(tl.int64) * bags
    start = tl.load(offsets + at, mask=at < all_bags, other=0)
    end = tl.load(offsets + at + 1, mask=at < all_bags, other=0)
    wrong = (end < start) | ((at == 0) & (start != 0)) | ((at == all_bags - 1) & (end != count))
    low = tl.load(table_offsets + at, mask=at < tables, other=0)
    high = tl.load(table_offsets + at + 1, mask=at < tables, other=0)
    _report(fault, wrong | (low < 0) | (high < low) | (high > rows))


@triton.jit
def _table_at(offsets, tables, bags, position):
    """The last table that starts at or before the position."""
    low = tl.zeros((), tl.int64)
    high = tables.to(tl.int64)
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(offsets + middle * bags) <= position
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def _home_slots(keys, capacity):
    if keys.dtype == tl.int32:
        mixed = keys.to(tl.uint32, bitcast=True)
        mixed = (mixed ^ (mixed >> _SHIFT_32_A)) * _TIMES_32_A
        mixed = (mixed ^ (mixed >> _SHIFT_32_B)) * _TIMES_32_B
        wide = (mixed ^ (mixed >> _SHIFT_32_C)).to(tl.uint64)
    else:
        wide = keys.to(tl.uint64, bitcast=True)
        wide = (wide ^ (wide >> _SHIFT_64_A)) * _TIMES_64_A
        wide = (wide ^ (wide >> _SHIFT_64_B)) * _TIMES_64_B
        wide = wide ^ (wide >> _SHIFT_64_C)
    return (wide % capacity.to(tl.uint64)).to(tl.int64)


@triton.jit
def _gather(entries, size, keys, mine):
    """Each key's entry, and where a key is out of range."""
    inside = (keys >= 0) & (keys < size)
    return tl.load(entries + keys, mask=mine & inside, other=0).to(tl.int64), mine & ~inside


@triton.jit
def _search(cells, capacity, keys, mine):
    """Each key's value, and where a search went round a full table."""
    slots = _home_slots(keys, capacity)
    searching = mine
    found = tl.zeros_like(mine)
    probes = tl.zeros((), tl.int64)
    while (probes < capacity) & (tl.max(searching.to(tl.int32), axis=0) > 0):
        # Asking whether any lane still searches costs a barrier, so it is done every few probes.
        for _ in tl.static_range(4):
            stored = tl.load(cells + 2 * slots, mask=searching, other=_EMPTY)
            occupied = stored != _EMPTY
            found = found | (occupied & (stored == keys))
            searching = occupied & (stored != keys)
            slots = tl.where(searching, tl.where(slots + 1 < capacity, slots + 1, 0), slots)
        probes += 4
    return tl.load(cells + 2 * slots + 1, mask=found, other=_EMPTY).to(tl.int64), searching


@triton.jit(do_not_specialize=_SIZES)
def lookup(
    indices,
    offsets,
    table,
    table_offsets,
    out,
    fault,
    count,
    tables,
    bags,
    rows,
    hashed: tl.constexpr,
    block: tl.constexpr,
):
    """Launched over ``count`` positions."""
    first = tl.program_id(0).to(tl.int64) * block
    last = tl.minimum(first + block, count)
    at = first + tl.arange(0, block)
    keys = tl.load(indices + at, mask=at < last, other=0)
    results = keys.to(tl.int64)
    wrong = at < 0
    t = _table_at(offsets, tables, bags, first)
    start = first
    while (t < tables) & (start < last):
        end = tl.load(offsets + (t + 1) * bags).to(tl.int64)
        low = tl.load(table_offsets + t)
        high = tl.load(table_offsets + t + 1)
        if (low >= 0) & (low < high) & (high <= rows):
            mine = (at >= start) & (at < tl.minimum(end, last))
            if hashed:
                values, failed = _search(table + 2 * low, high - low, keys, mine)
            else:
                values, failed = _gather(table + low, high - low, keys, mine)
            results = tl.where(mine, values, results)
            wrong = wrong | failed
        start = end
        t += 1
    narrow = results.to(keys.dtype)
    tl.store(out + at, narrow, mask=at < last)
    _report(fault, wrong | (narrow != results))
