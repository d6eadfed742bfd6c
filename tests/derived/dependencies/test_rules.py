"""Each rule that adds edges, on a trace whose path and gains are plain to see."""

import pytest

import opscope
from tests.derived.dependencies.support import near, path, predicted
from tests.support.runs import host_ahead
from tests.support.traces import TraceBuilder, codes

BACKWARD = "autograd::engine::evaluate_function: MmBackward0"
WORKERS = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


def test_a_host_that_runs_ahead_is_not_on_the_path(tmp_path):
    trace = host_ahead(1000).load(tmp_path)
    assert path(trace)["gemm"] == 8000
    assert predicted(trace, faster={"gemm": 2}) == near(4010)
    # Past a point it is the host's 100 us a step that bounds it.
    assert predicted(trace, faster={"gemm": 100}) == near(800)


def test_all_kernels_of_a_graph_hang_from_its_launch(tmp_path):
    builder = TraceBuilder().step(0, 0, 1000)
    builder.runtime("cudaGraphLaunch", 10, 50, args={"correlation": 1})
    for start in (20, 320, 700):
        builder.span("kernel", "gemm", start, 300, pid=0, tid=7, args={"correlation": 1})
    found = path(builder.runtime("cudaDeviceSynchronize", 70, 930).load(tmp_path))
    assert (found["gemm"], found["[inside graph replays]"]) == (900, 80)


def test_a_launch_that_blocks_on_a_full_queue_is_no_work_of_the_host(tmp_path):
    builder = TraceBuilder()
    for number in range(1200):
        link, room = {"correlation": number + 1}, 10 + 100 * (number - 999)
        called = 5 * number if number <= 1000 else room - 99
        returns = called + 4 if number < 1000 else room + 1
        builder.runtime("cudaLaunchKernel", called, max(returns - called, 4), args=link)
        builder.span("kernel", "gemm", 10 + 100 * number, 100, pid=0, tid=7, args=link)
    # The first thousand take 5 ms to launch, and the rest were only waiting for room.
    assert predicted(builder.load(tmp_path), faster={"gemm": 20}) < 15_000


def test_a_free_waits_for_the_device_and_then_takes_its_own_time(tmp_path):
    builder = TraceBuilder().kernel("gemm", 10, 1000, launched=0).runtime("cudaFree", 20, 3000)
    found = path(builder.load(tmp_path))
    assert (found["gemm"], found["cudaFree"]) == (1000, near(2010))


def test_removing_a_sync_keeps_the_order_of_devices_and_says_what_else_could_be(tmp_path):
    builder = TraceBuilder()
    for device in range(2):
        at = 1100 * device
        builder.kernel("gemm", at + 5, 1000, launched=at, device=device)
        builder.runtime("cudaDeviceSynchronize", at + 10, 1000)
    totals = opscope.critical_path(builder.load(tmp_path), assume="no-syncs").totals
    assert totals["predicted_us"] == near(2010)
    assert totals["predicted_low_us"] == near(1110)


@pytest.mark.parametrize("cpu_node", [False, True])
def test_the_loop_waits_for_autograds_thread(tmp_path, cpu_node):
    builder = TraceBuilder().step(0, 0, 5000).op("aten::mm", 0, 1000)
    builder.op(BACKWARD, 1000, 1500, tid=2).op(BACKWARD, 2500, 1500, tid=2)
    if cpu_node:
        builder.op("autograd::engine::evaluate_function: ToCopyBackward0", 3900, 10)
    trace = builder.op("aten::add_", 4000, 1000).load(tmp_path)
    assert path(trace)["MmBackward0"] == 3000
    assert predicted(trace, faster={"MmBackward0": 3}) == near(3000)


def test_autograds_threads_take_turns(tmp_path):
    builder = TraceBuilder().step(0, 0, 4000).op("aten::mm", 0, 1000)
    builder.op(BACKWARD, 1000, 1400, tid=2).op("AddBackward0", 2400, 1500, tid=3)
    assert predicted(builder.load(tmp_path), faster={"MmBackward0": 2}) == near(3300)


@pytest.mark.parametrize("add", [TraceBuilder.op, TraceBuilder.label])
def test_the_slower_of_a_pools_threads_bounds_the_wait(tmp_path, add):
    builder = TraceBuilder()
    for step in range(3):
        at = 10_000 * step
        builder.step(step, at, 10_000).op("aten::mm", at, 1000).op("aten::mm", at + 9100, 900)
        add(builder, "sort", at + 1050, 8000, tid=2)
        add(builder, "topk", at + 1050, 5000, tid=3)
    trace = builder.load(tmp_path)
    assert path(trace)["sort"] == 24_000
    assert predicted(trace, faster={"sort": 4}) == near(21_000)
    assert predicted(trace, faster={"topk": 4}) == near(30_000)


def test_a_thread_beside_the_loop_does_not_hold_a_prediction_back(tmp_path):
    builder = TraceBuilder()
    for step in range(4):
        at = 10_000 * step
        builder.step(step, at, 10_000).op("aten::mm", at, 9990)
        builder.kernel("upload", at + 5010, 10, launched=at + 5000, tid=2)
    assert predicted(builder.load(tmp_path), faster={"aten::mm": 2}) == near(20_020)


def loading(wait):
    builder = TraceBuilder()
    for step in range(6):
        at = 20_000 * step
        builder.step(step, at, 20_000).label(WORKERS, at, wait)
        builder.op("aten::mm", at + wait, 20_000 - wait)
    return builder


def test_a_starved_loop_goes_at_its_workers_pace(tmp_path):
    trace = loading(12_000).load(tmp_path)
    assert path(trace)[WORKERS] == 72_000
    # Only the last step's computing is not followed by a wait.
    assert predicted(trace, faster={"aten::mm": 2}) == near(116_000)
    assert predicted(trace, faster={"DataLoader": 2}) == near(64_000)
    assert predicted(trace, assume="data-ready") == near(48_000)


def test_short_waits_for_a_batch_only_widen_the_range(tmp_path):
    totals = opscope.critical_path(loading(2000).load(tmp_path), faster={"aten::mm": 2}).totals
    assert totals["predicted_us"] == near(66_000)
    assert totals["predicted_high_us"] > 110_000


def test_work_queued_behind_what_was_not_recorded_is_called_unknown(tmp_path):
    builder = TraceBuilder().kernel("gemm", 90_000, 10_000, launched=0)
    report = opscope.critical_path(builder.load(tmp_path))
    assert report.totals["bound_by"] == "unknown"
    assert report.totals["inferred_percent"] == pytest.approx(90, abs=0.1)


def test_a_device_clock_that_is_behind_is_put_right(tmp_path):
    builder = TraceBuilder()
    for step in range(5):
        at = 5000 + 1000 * step
        builder.step(step, at, 1000).kernel("gemm", at + 10 - 700, 980, launched=at + 5)
        builder.runtime("cudaDeviceSynchronize", at + 10, 985)
    report = opscope.critical_path(builder.load(tmp_path))
    assert "skewed_clocks" in codes(report)
    assert report.tables["kinds"].rows[0]["kind"] == "device"
    assert report.tables["kinds"].rows[0]["path_us"] == 4900
