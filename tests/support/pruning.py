"""A plain reference for the pruned lookups, and random inputs for them."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from tests.support.environment import skip_outside_ci

DTYPES = (torch.int32, torch.int64)


def development_dependency(module):
    try:
        return __import__(module)
    except ModuleNotFoundError:
        skip_outside_ci(f"{module} is not installed")


def fbgemm_operators():
    development_dependency("fbgemm_gpu")
    return torch.ops.fbgemm


def murmur(key, dtype):
    if dtype == torch.int32:
        key %= 2**32
        key = (key ^ key >> 16) * 0x85EBCA6B % 2**32
        key = (key ^ key >> 13) * 0xC2B2AE35 % 2**32
        return key ^ key >> 16
    key %= 2**64
    key = (key ^ key >> 33) * 0xFF51AFD7ED558CCD % 2**64
    key = (key ^ key >> 33) * 0xC4CEB9FE1A85EC53 % 2**64
    return key ^ key >> 33


class Lookup(NamedTuple):
    indices: torch.Tensor
    offsets: torch.Tensor
    table: torch.Tensor
    table_offsets: torch.Tensor

    def to(self, device):
        return Lookup(*(tensor.to(device) for tensor in self))


def running_totals(lengths, dtype=torch.int64):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype)


def by_table(offsets, table_offsets):
    """The positions and the rows of each table."""
    bags = (len(offsets) - 1) // (len(table_offsets) - 1)
    spans = zip(pairwise(offsets[::bags].tolist()), pairwise(table_offsets.tolist()), strict=True)
    return [(slice(*positions), slice(*rows)) for positions, rows in spans]


def reference_lookup(indices, offsets, table, table_offsets):
    """A hash table is read as the dict of its entries, so no hash function is involved."""
    out = []
    for positions, rows in by_table(offsets, table_offsets):
        entries = table[rows].tolist()
        known = dict(enumerate(entries)) if table.dim() == 1 else dict(entries) | {-1: -1}
        out += [known.get(key, -1) if entries else key for key in indices[positions].tolist()]
    return torch.tensor(out, dtype=indices.dtype)


def reference_insert(keys, values, offsets, table, table_offsets):
    for positions, rows in by_table(offsets, table_offsets):
        slots = table[rows].tolist()
        for key, value in zip(keys[positions].tolist(), values[positions].tolist(), strict=True):
            if slots and value != -1:
                slot = murmur(key, keys.dtype) % len(slots)
                while slots[slot][0] not in (-1, key):
                    slot = (slot + 1) % len(slots)
                slots[slot] = [key, value]
        table[rows] = torch.tensor(slots, dtype=table.dtype).reshape(-1, 2)


def _in_bags(random, per_table, dtype):
    """Each table's indices, cut at random into the same number of bags."""
    bags, lengths = random.randint(1, 3), []
    for indices in per_table:
        cuts = sorted(random.randint(0, len(indices)) for _ in range(bags - 1))
        lengths += [end - start for start, end in pairwise([0, *cuts, len(indices)])]
    flat = [index for indices in per_table for index in indices]
    return torch.tensor(flat, dtype=dtype), running_totals(lengths, dtype)


_COUNTS = (0, 1, 5, 40, 1500)
_SIZES = st.lists(st.sampled_from([0, 1, 2, 7, 8, 9, 33, 300, 2000]), min_size=1, max_size=4)


@st.composite
def array_lookups(draw):
    dtype, table_dtype = draw(st.sampled_from(DTYPES)), draw(st.sampled_from(DTYPES))
    sizes, random = draw(_SIZES), draw(st.randoms(use_true_random=True))
    largest = 2**63 - 1 if dtype == table_dtype == torch.int64 else 2**31 - 1
    entries = [random.choice([-1, random.randint(0, largest)]) for _ in range(sum(sizes))]
    wanted = [[random.randrange(n or 99) for _ in range(random.choice(_COUNTS))] for n in sizes]
    table = torch.tensor(entries, dtype=table_dtype)
    return Lookup(*_in_bags(random, wanted, dtype), table, running_totals(sizes))


@st.composite
def hashmap_insertions(draw):
    """Arguments of an insertion into empty tables, and a request for present and absent keys."""
    dtype, table_dtype = draw(st.sampled_from(DTYPES)), draw(st.sampled_from(DTYPES))
    sizes, random = draw(_SIZES), draw(st.randoms(use_true_random=True))
    fill = draw(st.sampled_from([0.1, 0.5, 0.8, 0.95]))
    bound = 2**63 if dtype == table_dtype == torch.int64 else 2**31
    widest = torch.iinfo(dtype).max
    inserted, wanted = [], []
    for size in sizes:
        limit = random.choice([2 * size + 2, bound])
        keys = [random.randrange(-limit, limit) for _ in range(int(size * fill))]
        keys = [key for key in keys if key != -1]
        inserted.append(keys + random.sample(keys, len(keys) // 4))
        # Among the absent keys are some that equal a present one in their low 32 bits.
        pool = [*keys, *(random.randrange(-limit, limit) for _ in keys), -1, widest]
        pool += [key + 2**32 for key in keys[:9] if key + 2**32 <= widest]
        wanted.append(random.choices(pool, k=random.choice(_COUNTS)))
    keys, offsets = _in_bags(random, inserted, dtype)
    values = [-1 if random.random() < 0.1 else random.randrange(bound) for _ in range(len(keys))]
    # The value of an empty slot means nothing, so it is not -1 here.
    table = torch.tensor([-1, 7], dtype=table_dtype).repeat(sum(sizes), 1)
    insertion = keys, torch.tensor(values, dtype=dtype), offsets, table, running_totals(sizes)
    return insertion, _in_bags(random, wanted, dtype)


@st.composite
def hashmap_lookups(draw):
    insertion, request = draw(hashmap_insertions())
    reference_insert(*insertion)
    return Lookup(*request, *insertion[3:])
