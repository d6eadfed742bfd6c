import pytest

import opscope
from tests.support.traces import TraceBuilder, by_name, codes


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    built = TraceBuilder()
    for step, at in ((5, 0), (6, 1000)):
        numbered = {"Sequence number": step, "Fwd thread id": 0}
        built.step(step, at, 1000).op("opscope::module encoder.0", at + 5, 200)
        built.op("aten::linear", at + 10, 100).op("aten::mm", at + 20, 60, args=numbered)
        # Each step's last kernel runs during the next step.
        built.kernel("gemm", at + 1100, 10 * step, launched=at + 30)
        built.op("aten::relu", at + 300, 20).kernel("relu[0]", at + 400, 3, launched=at + 305)
        built.op("MmBackward0", at + 500, 40, tid=2, args={**numbered, "Fwd thread id": 1})
    return built.load(tmp_path_factory.mktemp("narrowing"))


def names_and_device_time(trace, **conditions):
    report = opscope.ops(trace.narrow(**conditions))
    return set(by_name(report)) - {"cudaLaunchKernel"}, report.totals["device_us"]


def test_a_step_has_the_kernels_that_it_launched(trace):
    report = opscope.ops(trace.narrow(steps=[5]))
    assert (report.totals["steps"], report.totals["device_us"]) == (1, 53)
    assert by_name(report)["MmBackward0"]["calls"] == 1
    assert report.notes == ["Narrowed to step 5."]


def test_a_name_keeps_its_rows_whole(trace):
    (row,) = opscope.ops(trace.narrow(name="LINEAR")).tables["ops"].rows
    assert row | {"self_device_percent": 0, "self_cpu_percent": 0} == by_name(opscope.ops(trace))[
        "aten::linear"
    ] | {"self_device_percent": 0, "self_cpu_percent": 0}


@pytest.mark.parametrize(
    ("conditions", "names", "device_us"),
    [
        ({"start_us": 250, "end_us": 1000}, {"aten::relu", "MmBackward0"}, 3),
        ({"thread": 2}, {"MmBackward0"}, 0),
        ({"thread": "stream"}, set(), 116),
        ({"name": "aten::m?"}, {"aten::mm"}, 110),
        ({"name": "relu[*"}, set(), 6),
        ({"within": "encoder.*"}, {"aten::linear", "aten::mm", "MmBackward0"}, 110),
        ({"within": "aten::linear", "steps": [6], "thread": 100}, {"aten::linear", "aten::mm"}, 60),
    ],
)
def test_each_condition(trace, conditions, names, device_us):
    assert names_and_device_time(trace, **conditions) == (names, device_us)


def test_narrowing_leaves_the_original_alone(trace):
    assert codes(trace.narrow(name="absent")) == ["nothing_selected"]
    assert (codes(trace), opscope.ops(trace).totals["device_us"]) == ([], 116)


@pytest.mark.parametrize(
    ("conditions", "said"),
    [
        ({"steps": range(5, 10**12)}, "Step 7 is not in .* step 5-6"),
        ({"thread": 999}, r"has: 2 \(thread 2\)"),
        ({"start_us": 5, "end_us": 5}, "empty"),
    ],
)
def test_an_impossible_condition_says_what_there_is(trace, conditions, said):
    with pytest.raises(opscope.OpscopeError, match=said):
        trace.narrow(**conditions)


def test_device_time_whose_operators_are_left_out_is_explained(trace):
    assert "116.00 us of the device time" in opscope.ops(trace.narrow(thread=7)).notes[-1]
    assert len(opscope.ops(trace.narrow(name="linear")).notes) == 1


@pytest.mark.parametrize("pattern", ["block", "Block_?"])
def test_within_finds_modules_that_are_only_frames(tmp_path, pattern):
    built = TraceBuilder().frame("nn.Module: Block_0", 0, 50).frame("net.py(3): forward", 1, 40)
    built.op("aten::mm", 5, 10).frame("block.py(1): load", 60, 20).op("aten::add", 65, 5)
    assert names_and_device_time(built.load(tmp_path), within=pattern) == ({"aten::mm"}, None)
