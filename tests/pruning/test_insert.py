import pytest
import torch
from hypothesis import given

from opscope import OpscopeError, best_device
from opscope.pruning import pruned_hashmap_insert, pruned_hashmap_lookup
from tests.support.pruning import fbgemm_operators, hashmap_insertions, murmur, reference_insert

pytestmark = pytest.mark.parametrize("backend", ["numba", "torch"])


def test_the_hash_is_murmur3s_finaliser(backend):
    table = torch.full((1000, 2), -1, dtype=torch.int32)
    one, span = torch.tensor([1], dtype=torch.int32), torch.tensor([0, 1], dtype=torch.int32)
    pruned_hashmap_insert(one, one, span, table, torch.tensor([0, 1000]), backend=backend)
    assert murmur(1, torch.int32) == 0x514E28B7
    assert table[0x514E28B7 % 1000].tolist() == [1, 1]


@given(hashmap_insertions())
def test_tables_equal_the_references_and_fbgemms_slot_for_slot(backend, drawn):
    (keys, values, offsets, empty, table_offsets), request = drawn
    ours, plain, theirs = empty.clone(), empty.clone(), empty.clone()
    # The second pass meets keys that are there already, and some that the first skipped.
    for batch in (values, values.flip(0)):
        pruned_hashmap_insert(keys, batch, offsets, ours, table_offsets, backend=backend)
        reference_insert(keys, batch, offsets, plain, table_offsets)
        fbgemm_operators().pruned_hashmap_insert(keys, batch, offsets, theirs, table_offsets)
        assert torch.equal(ours, plain)
        assert torch.equal(ours, theirs)
    assert torch.equal(
        fbgemm_operators().pruned_hashmap_lookup(*request, ours, table_offsets),
        pruned_hashmap_lookup(*request, theirs, table_offsets, backend=backend),
    )


def insert(table, keys, values, backend):
    """The last key goes to a second table, of three slots, and the others to the first."""
    offsets = torch.tensor([0, len(keys) - 1, len(keys)], device=table.device)
    table_offsets = torch.tensor([0, len(table) - 3, len(table)], device=table.device)
    entries = offsets.new_tensor(keys), offsets.new_tensor(values)
    pruned_hashmap_insert(*entries, offsets, table, table_offsets, backend=backend)


@pytest.mark.parametrize(
    ("keys", "values", "message"),
    [
        ([1, 2, 3, 4, 5, 9], [7] * 6, "table 0 is full: 4 new keys do not fit in the 3 empty"),
        ([1, 2, -1], [7, 7, 7], "key -1 is out of range for table 1"),
        ([1, 2, 2**31], [7, 7, 7], "2147483648 is out of range for table 1"),
        ([1, 2, 3], [7, 7, 2**40], "1099511627776 is out of range"),
    ],
)
def test_a_refused_insertion_leaves_the_table_as_it_was(backend, keys, values, message):
    table = torch.full((7, 2), -1, dtype=torch.int32)
    insert(table, [1, 8], [5, 6], backend)
    before = table.clone()
    with pytest.raises(OpscopeError, match=message):
        insert(table, keys, values, backend)
    assert torch.equal(table, before)


def test_a_table_can_be_filled_and_then_updated_but_not_added_to(backend):
    table = torch.full((7, 2), -1)
    insert(table, [1, 2, 3, 4, 9], [0] * 5, backend)
    insert(table, [4, 1, 9], [40, 10, 90], backend)
    assert dict(table[:4].tolist()) == {1: 10, 2: 0, 3: 0, 4: 40}
    with pytest.raises(OpscopeError, match="table 0 is full"):
        insert(table, [5, 9], [0, 0], backend)


def test_a_strided_table_is_written_in_place(backend):
    dense, backing = torch.full((9, 2), -1), torch.full((9, 4), -1)
    for table in (dense, backing[:, ::2]):
        insert(table, [1, 2, 3], [4, 5, 6], backend)
    assert torch.equal(backing[:, ::2], dense)
    assert (backing[:, 1::2] == -1).all()
    with pytest.raises(OpscopeError, match="expanded"):
        insert(torch.full((1, 2), -1).expand(9, 2), [1, 2], [4, 5], backend)


@pytest.mark.gpu
def test_a_table_on_an_accelerator_is_written_in_place(backend):
    tables = [torch.full((9, 2), -1, device=device) for device in ("cpu", best_device())]
    for table in tables:
        insert(table, [1, 2, 3], [4, 5, 6], backend)
    assert torch.equal(tables[0], tables[1].cpu())
