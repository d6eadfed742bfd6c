"""What every back end must do. test_triton_backend.py runs this again in Triton's interpreter."""

import os

import pytest
import torch
from hypothesis import given, settings

from opscope import OpscopeError, best_device, pruning
from tests.support.pruning import (
    DTYPES,
    Lookup,
    array_lookups,
    fbgemm_operators,
    hashmap_lookups,
    reference_insert,
    reference_lookup,
)

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
BACKENDS = [
    "numba",
    "torch",
    pytest.param("default on accelerator", marks=pytest.mark.gpu),
    pytest.param("torch on accelerator", marks=pytest.mark.gpu),
]
examples = settings(max_examples=25 if INTERPRETING else 80)


@pytest.fixture(scope="module", params=["triton"] if INTERPRETING else BACKENDS)
def lookup(request):
    """The lookup that suits the table, on one back end. Results come back to the CPU."""
    name, _, place = request.param.partition(" on ")
    device = best_device() if place else torch.device("cpu")
    backend = None if name == "default" else name

    def run(arguments):
        hashed = arguments.table.dim() == 2
        operator = pruning.pruned_hashmap_lookup if hashed else pruning.pruned_array_lookup
        return operator(*arguments.to(device), backend=backend).cpu()

    return run


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def two_arrays():
    return Lookup(
        ints(0, 2, 1, 0), ints(0, 1, 2, 3, 4), ints(5, -1, 6, 7, 8), torch.tensor([0, 3, 5])
    )


def two_maps():
    arguments = two_arrays()._replace(table=torch.full((5, 2), -1, dtype=torch.int32))
    reference_insert(ints(2, 1), ints(6, 8), ints(0, 1, 2), *arguments[2:])
    return arguments


@examples
@given(array_lookups())
def test_array_lookup_equals_the_reference_and_fbgemm(lookup, arguments):
    rows = lookup(arguments)
    assert_same(rows, reference_lookup(*arguments))
    assert_same(rows, fbgemm_operators().pruned_array_lookup(*arguments))


@examples
@given(hashmap_lookups())
def test_hashmap_lookup_equals_the_reference_and_fbgemm(lookup, arguments):
    rows = lookup(arguments)
    assert_same(rows, reference_lookup(*arguments))
    assert_same(rows, fbgemm_operators().pruned_hashmap_lookup(*arguments))


@pytest.mark.parametrize("make", [two_arrays, two_maps])
def test_strided_inputs_give_the_same_rows(lookup, make):
    strided = Lookup(*(torch.stack([t, t + 99], dim=-1)[..., 0] for t in make()))
    assert not any(tensor.is_contiguous() for tensor in strided)
    assert_same(lookup(strided), reference_lookup(*make()))


def test_a_column_major_hash_table_gives_the_same_rows(lookup):
    arguments = two_maps()
    by_column = arguments._replace(table=arguments.table.T.contiguous().T)
    assert lookup(by_column).tolist() == [-1, 6, 8, -1]


@pytest.mark.parametrize("index", [-1, 2, 2**31 - 1, -(2**31)])
def test_an_index_out_of_range_is_named(lookup, index):
    with pytest.raises(OpscopeError, match=rf"indices\[3\] is {index}, .* table 1 with its 2 rows"):
        lookup(two_arrays()._replace(indices=ints(0, 2, 1, index)))


def test_an_index_is_not_cut_to_32_bits(lookup):
    wide = two_arrays()._replace(indices=torch.tensor([0, 2**32, 1, 0]), offsets=torch.arange(5))
    with pytest.raises(OpscopeError, match=r"indices\[1\] is 4294967296"):
        lookup(wide)


@pytest.mark.parametrize("make", [two_arrays, two_maps])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": ints(0, 3, 2, 3, 4)}, "offsets falls from 3 to 2 at entry 2"),
        ({"offsets": ints(0, 1, 2**31 - 1, 3, 4)}, "offsets falls"),
        ({"offsets": ints(0, 1, 2, 3, 10**9)}, "runs from 0 to 1000000000"),
        ({"offsets": ints(0, 1, 2, 3, 3)}, "runs from 0 to 3"),
        ({"offsets": ints(-(10**9), 1, 2, 3, 4)}, "runs from -1000000000"),
        ({"offsets": ints(1, 1, 2, 3, 4)}, "runs from 1 to 4"),
        ({"table_offsets": torch.tensor([0, 3, 2**40])}, "out of range for the 5 rows"),
        ({"table_offsets": torch.tensor([-(2**40), 3, 5])}, "out of range for the 5 rows"),
        ({"table_offsets": torch.tensor([0, 2**40, 5])}, "_offsets falls"),
    ],
)
def test_bad_offsets_are_refused(lookup, make, change, message):
    with pytest.raises(OpscopeError, match=message):
        lookup(make()._replace(**change))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("capacity", [1, 5, 100])
def test_a_full_table_finds_its_keys_and_refuses_others(lookup, dtype, capacity):
    keys, span = torch.arange(capacity, dtype=dtype), torch.tensor([0, capacity])
    full = Lookup(keys, span.to(dtype), torch.full((capacity, 2), -1, dtype=dtype), span)
    reference_insert(keys, keys + 1, *full[1:])
    assert_same(lookup(full), keys + 1)
    with pytest.raises(OpscopeError, match=f"table 0 is full.* key {capacity}"):
        lookup(full._replace(indices=keys + 1))


@pytest.mark.parametrize("make", [two_arrays, two_maps])
def test_a_value_too_wide_for_the_result_is_refused(lookup, make):
    table = make().table.long()
    table[table == 6] = 2**32 + 6
    with pytest.raises(OpscopeError, match="4294967302, which does not fit"):
        lookup(make()._replace(table=table))
