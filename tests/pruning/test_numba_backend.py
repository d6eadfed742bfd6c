import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from opscope import OpscopeError, pruning
from opscope.pruning.numba_hashmap import home_slots
from opscope.pruning.threads import GRAIN, run_in_parts
from tests.support.pruning import Lookup, fbgemm_operators, murmur, running_totals


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def large():
    """Enough for three threads. The first table is swept, and the last is too large to be."""
    generator = torch.Generator().manual_seed(0)
    sizes, counts = [5000, 0, 1_200_003], [2 * GRAIN + 1, 17, GRAIN + 5]
    parts = [
        torch.randint(size // 2 + 1, (count,), generator=generator, dtype=torch.int32)
        for size, count in zip(sizes, counts, strict=True)
    ]
    table = torch.randint(-1, 99, (sum(sizes),), generator=generator, dtype=torch.int32)
    return Lookup(
        torch.cat(parts), running_totals(counts, torch.int32), table, running_totals(sizes)
    )


@pytest.mark.parametrize("capacity", [1, 3, 49, 133_344, 2**31 - 1, 2**31, 2**33 + 1])
def test_home_slots_are_exact_at_any_capacity(capacity):
    keys = np.random.default_rng(0).integers(-(2**31), 2**31, 3000, dtype=np.int32)
    homes = np.empty(len(keys), np.intp)
    home_slots(keys, capacity, homes)
    assert homes.tolist() == [murmur(key, torch.int32) % capacity for key in keys.tolist()]


@pytest.mark.parametrize("misalignment", [0, 1, 6])
def test_threads_give_fbgemms_results_wherever_the_table_lies(three_threads, large, misalignment):
    fbgemm = fbgemm_operators()
    assert torch.equal(pruning.pruned_array_lookup(*large), fbgemm.pruned_array_lookup(*large))
    cells = torch.full((2 * len(large.table) + misalignment,), -1, dtype=torch.int32)
    ours = cells[misalignment:].view(-1, 2)
    theirs = ours.clone()
    entries = large.indices, large.indices + 1, large.offsets
    pruning.pruned_hashmap_insert(*entries, ours, large.table_offsets)
    fbgemm.pruned_hashmap_insert(*entries, theirs, large.table_offsets)
    assert torch.equal(ours, theirs)
    request = large._replace(indices=large.indices * 3 // 2, table=ours)
    assert torch.equal(
        pruning.pruned_hashmap_lookup(*request), fbgemm.pruned_hashmap_lookup(*request)
    )
    assert torch.get_num_threads() == 3


def test_a_fault_in_one_thread_is_reported_and_undoes_the_others(three_threads, large):
    indices = large.indices.clone()
    indices[-1] = -1
    with pytest.raises(OpscopeError, match="table 2"):
        pruning.pruned_array_lookup(indices, *large[1:])
    table = torch.full((len(large.table), 2), -1, dtype=torch.int32)
    with pytest.raises(OpscopeError, match="table 2"):
        pruning.pruned_hashmap_insert(indices, indices.abs(), large.offsets, table, large[3])
    assert (table == -1).all()


@pytest.mark.parametrize(("threads", "count", "parts"), [(1, 9, 1), (2, 9, 2), (3, 1, 1)])
def test_torchs_thread_count_decides_how_many_work(three_threads, threads, count, parts):
    torch.set_num_threads(threads)
    together, spans = threading.Barrier(parts, timeout=60), {}

    def kernel(first, last):
        together.wait()
        spans[threading.get_ident()] = first, last
        return True

    assert run_in_parts(kernel, count * GRAIN)
    assert len(spans) == parts
    assert sum(last - first for first, last in spans.values()) == count * GRAIN


def test_concurrent_callers_each_get_their_own_result(three_threads, large):
    requests = [large._replace(indices=large.indices // divisor) for divisor in range(1, 9)]
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda request: pruning.pruned_array_lookup(*request), requests))
    for request, rows in zip(requests, results, strict=True):
        assert torch.equal(rows, pruning.pruned_array_lookup(*request, backend="torch"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_use_threads_after_its_parent_has(three_threads, large):
    expected = pruning.pruned_array_lookup(*large).numpy()

    def look_up():
        same = np.array_equal(pruning.pruned_array_lookup(*large).numpy(), expected)
        os._exit(0 if same and threading.active_count() > 1 else 1)

    child = multiprocessing.get_context("fork").Process(target=look_up)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
