"""Where a thread is taken to have waited for gloo, which records no wait."""

import pytest

import opscope
from tests.derived.dependencies.support import near, path, predicted
from tests.support.traces import PID, TraceBuilder, codes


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


def ends_inside(name, until):
    """An all-reduce ends at 20 ms, inside a range that the loop entered after calling it."""
    builder = called(until + 100).label("gloo:all_reduce", 20, 19_980, tid=2)
    return builder.label(name, 30, until - 30).op("aten::add_", until, 100)


def verdict(builder, folder):
    """Whether the all-reduce was waited for, and whether that is called a guess."""
    trace = builder.load(folder)
    return "gloo:all_reduce" in path(trace), "unclear_waits" in codes(opscope.critical_path(trace))


@pytest.mark.parametrize(
    ("name", "until", "expected"),
    [
        ("reduce", 20_500, (True, False)),
        ("FSDP::all_gather_copy_out", 40_000, (True, False)),
        ("wait", 40_000, (True, False)),
        ("log_metrics", 23_500, (True, True)),
        ("async_prefetch", 40_000, (False, True)),
        ("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 23_500, (False, False)),
    ],
)
def test_a_label_in_which_a_collective_ends_is_judged_or_called_unclear(
    tmp_path, name, until, expected
):
    assert verdict(ends_inside(name, until), tmp_path) == expected


@pytest.mark.parametrize("until", [23_500, 40_000])
@pytest.mark.parametrize("waits_inside", [True, False])
def test_stacks_settle_whether_a_label_waited(tmp_path, until, waits_inside):
    bounds = (40, 19_970) if waits_inside else (until - 20, 10)
    builder = ends_inside("log", until).frame("<built-in method wait of Work at 0x1>", *bounds)
    assert verdict(builder, tmp_path) == (waits_inside, False)


def test_stacks_with_no_wait_at_all_show_work(tmp_path):
    builder = ends_inside("log", 23_500).frame("train.py(3): log", 40, 23_000)
    assert verdict(builder, tmp_path) == (False, False)


def test_stacks_do_not_show_that_a_thread_which_polls_was_working(tmp_path):
    builder = ends_inside("finish", 23_500)
    for at in range(40, 23_500, 5000):
        builder.frame("<built-in method is_completed of Work at 0x1>", at, 5)
    assert verdict(builder, tmp_path) == (True, True)


def test_a_receive_that_ends_inside_a_label_was_waited_for_there(tmp_path):
    builder = called(60_000).label("gloo:recv", 20, 19_980).label("log", 30, 59_970)
    assert without_transfers(builder, tmp_path) == pytest.approx(40_000, abs=40)


@pytest.mark.parametrize("category", ["cpu_op", "user_annotation"])
def test_work_just_before_a_hidden_collectives_end_is_no_wait(tmp_path, category):
    """A wait whose end gloo noted late leaves the same trace, so only stacks remove the warning."""
    builder = called(120_000).label("gloo:all_reduce", 20, 89_980, tid=2)
    builder.span(category, "my::kernel", 30, 79_970).op("aten::mm", 80_000, 40_000)
    assert verdict(builder, tmp_path) == (False, True)
    assert verdict(builder.frame("train.py(3): step", 0, 120_000), tmp_path) == (False, False)
