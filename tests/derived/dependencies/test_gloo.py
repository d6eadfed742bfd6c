"""Where a thread is taken to have waited for gloo, which records no wait."""

import pytest

import opscope
from tests.derived.dependencies.support import near, path, predicted
from tests.support.traces import PID, TraceBuilder


def overlapped(transfer):
    """An all-reduce begins at 1 ms, and computing goes on beside it until 5 ms."""
    builder = TraceBuilder().step(0, 0, max(5000, 1020 + transfer) + 500)
    builder.op("aten::mm", 0, 1000).op("c10d::allreduce_", 1000, 20).op("aten::bmm", 1020, 3980)
    builder.label("gloo:all_reduce", 1020, transfer, tid=2)
    return builder.op("aten::add_", max(5000, 1020 + transfer), 500)


def test_a_collective_on_the_host_counts_where_the_loop_waits_for_it(tmp_path):
    trace = overlapped(6000).load(tmp_path)
    assert path(trace)["gloo:all_reduce"] == 6000
    assert predicted(trace, assume="free-communication") == near(5500)
    assert predicted(trace, faster={"bmm": 2}) == near(7520)


def test_a_collective_that_was_hidden_binds_once_the_computing_is_faster(tmp_path):
    trace = overlapped(3000).load(tmp_path)
    assert "gloo:all_reduce" not in path(trace)
    totals = opscope.critical_path(trace, faster={"bmm": 10}).totals
    assert totals["predicted_low_us"] == near(1918)
    assert totals["predicted_us"] == near(4020)


def called(step):
    return TraceBuilder().step(0, 0, step).op("c10d::allreduce_", 0, 20)


def without_transfers(builder, folder):
    return predicted(builder.load(folder), assume="free-communication")


@pytest.mark.parametrize("late", [100, 490, 3000, 12_000])
def test_an_end_that_gloo_noted_late_does_not_move_the_wait(tmp_path, late):
    """The loop is quiet twice more, briefly and then for long, before gloo's thread has a core."""
    builder = called(100_000).label("gloo:all_reduce", 20, 59_980 + late, tid=2)
    builder.op("aten::copy_", 60_000, 40).op("aten::add_", 60_260, 40).label("load", 60_400, 39_600)
    assert without_transfers(builder, tmp_path) == near(40_020)


@pytest.mark.parametrize("name", ["gloo:all_reduce", "gloo:recv"])
def test_python_that_runs_before_the_wait_is_no_part_of_it(tmp_path, name):
    builder = called(130_100).label(name, 20, 129_980, tid=PID if "recv" in name else 2)
    builder.label("decode", 30, 99_970).op("aten::add_", 130_000, 100)
    assert without_transfers(builder, tmp_path) == pytest.approx(100_100, abs=30)


@pytest.mark.parametrize(
    ("name", "end"),
    [("gloo:all_reduce", 60_000), ("gloo:all_reduce", 115_000), ("gloo:recv", 100_010)],
)
def test_labelled_python_beside_a_transfer_is_work(tmp_path, name, end):
    builder = called(130_000).label(name, 20, end - 20, tid=PID if "recv" in name else 2)
    builder.label("decode", 30, 99_970).op("aten::mm", 100_020, 29_980)
    assert path(builder.load(tmp_path))["decode"] == 99_970
    assert without_transfers(builder, tmp_path) == near(130_000)


@pytest.mark.parametrize(
    ("label", "woke"), [("reduce", 20_500), ("FSDP::all_gather_copy_out", 28_000), ("wait", 28_000)]
)
def test_a_label_holds_the_wait_if_it_ends_with_it_or_says_so(tmp_path, label, woke):
    builder = called(woke + 100).label("gloo:all_reduce", 20, 19_980, tid=2)
    builder.label(label, 30, woke - 30).op("aten::add_", woke, 100)
    assert path(builder.load(tmp_path))["gloo:all_reduce"] == 19_980
