import pytest

import opscope
from tests.support.runs import host_ahead, host_trace, run_folder, tensors
from tests.support.traces import TraceBuilder, by_name, codes

MM = ("aten::mm", 100, tensors([8, 4], [4, 4]))
RELU = ("aten::relu", 20, tensors([8, 4]))


@pytest.fixture
def compare(tmp_path):
    def compare(base, new, **options):
        paths = base.write(tmp_path / "base.json"), new.write(tmp_path / "new.json")
        return opscope.diff(*paths, **options)

    return compare


def parts(report):
    return {row["kind"]: row["delta_us"] for row in report.tables["parts"].rows}


def device_trace(kernel, time, *, chosen="aten::cudnn_convolution", step=1000, **header):
    builder = TraceBuilder(**header)
    for number in range(4):
        at = number * step
        builder.step(number, at, step).op("aten::conv2d", at + 10, 50).op(chosen, at + 20, 30)
        builder.kernel(kernel, at + 100, time, launched=at + 25)
    return builder


@pytest.mark.parametrize(
    ("new", "name", "cause", "delta"),
    [
        ([MM, MM, RELU], "aten::mm", "more_calls", 100),
        ([("aten::mm", 180, tensors([16, 4], [4, 4])), RELU], "aten::mm", "other_shapes", 80),
        (
            [("aten::mm", 40, tensors([8, 4], [4, 4], dtype="c10::Half")), RELU],
            *("aten::mm", "other_dtypes", -60),
        ),
        ([("aten::mm", 150, MM[2]), RELU], "aten::mm", "slower_per_call", 50),
        ([("aten::mm", 150), ("aten::relu", 20)], "aten::mm", "slower_per_call", 50),
        ([("aten::mm", 70, MM[2]), RELU], "aten::mm", "faster_per_call", -30),
        ([MM, RELU, ("aten::sort", 60)], "aten::sort", "new", 60),
        ([MM], "aten::relu", "gone", -20),
    ],
)
def test_the_change_is_named_with_its_cause_per_step(compare, new, name, cause, delta):
    report = compare(host_trace([MM, RELU], steps=4), host_trace(new, steps=9))
    first, *others = report.tables["ops"].rows
    assert (first["name"], first["cause"], first["delta_us"]) == (name, cause, delta)
    assert first["share_percent"] == pytest.approx(100)
    assert {row["cause"] for row in others} == {"unchanged"}
    assert report.totals["ratio"] == pytest.approx((130 + delta) / 130)
    assert report.totals["verdict"] == ("slower" if delta > 0 else "faster")
    assert sum(parts(report).values()) == pytest.approx(report.totals["delta_us"])


def test_time_between_operators_is_a_cause_of_its_own(compare):
    report = compare(host_trace([MM]), host_trace([MM], python=60))
    assert report.tables["ops"].rows[0]["cause"] == "outside_operators"
    assert parts(report) == {"operators": 0, "outside_operators": 50}


def with_one_slow_relu(*others):
    return host_trace(lambda step: [*others, ("aten::relu", 2420 if step == 3 else 20, RELU[2])])


def test_a_stall_counts_in_its_row_and_does_not_pass_for_the_real_change(compare):
    report = compare(host_trace([MM, RELU]), with_one_slow_relu(MM, MM))
    rows = [(r["name"], r["delta_us"], r["stall_us"], r["cause"]) for r in report.table("ops").rows]
    assert rows[:2] == [
        ("aten::relu", 400, 400, "occasional_slow_calls"),
        ("aten::mm", 100, 0, "more_calls"),
    ]
    assert report.totals["largest_change"] == "aten::mm, +100.00 us a step (more calls)"
    assert parts(report) == {"operators": 500, "outside_operators": 0, "profiler_and_noise": -400}
    assert any("aten::relu by 2.40 ms" in note for note in report.notes)


def test_a_change_in_the_work_stays_the_headline_when_stalls_add_to_it(compare):
    new = host_trace(lambda step: [MM, ("aten::mm", 2500 if step == 3 else 100, MM[2])], python=160)
    report = compare(host_trace([MM]), new)
    assert report.totals["largest_change"] == "aten::mm, +500.00 us a step (more calls)"


def test_an_occasional_slow_call_is_named_when_it_is_the_only_change(compare):
    report = compare(host_trace([MM, RELU]), with_one_slow_relu(MM))
    assert report.totals["largest_change"].startswith("aten::relu, +400.00 us a step (occasional")


def test_a_step_lasts_until_the_device_has_done_it_as_in_the_summary(compare, tmp_path):
    report = compare(host_ahead(1000), host_ahead(1500))
    assert (report.totals["verdict"], report.totals["ratio"]) == ("slower", 1.5)
    summary = opscope.summary(opscope.load(tmp_path / "new.json"))
    assert report.totals["new_step_us"] == summary.totals["step_us"] == 1500
    assert parts(report) == {"operators": 500, "idle": 0, "profiler_and_noise": 0}


def test_work_queued_before_the_recording_is_in_no_step(compare):
    def one_step(queued):
        builder = TraceBuilder().step(1, 0, 100).op("aten::mm", 0, 50)
        builder.kernel("earlier", 2, queued)
        return builder.kernel("gemm", 2 + queued, 1000, launched=5)

    totals = compare(one_step(500), one_step(3000)).totals
    assert totals["base_step_us"] == totals["new_step_us"] == 1000


def test_the_empty_step_that_a_profiler_opens_as_it_stops_thins_no_figure(compare):
    report = compare(host_trace([MM], steps=3), host_trace([MM], steps=3).step(4, 330, 5))
    assert (report.totals["ratio"], by_name(report)["aten::mm"]["delta_us"]) == (1, 0)


@pytest.mark.parametrize(
    ("on_cpu", "on_device", "common"),
    [
        ("NativeBatchNorm", "CudnnBatchNorm", "BatchNorm"),
        ("MkldnnRnnLayer", "MiopenRnn", "Rnn"),
        (
            "ScaledDotProductFlashAttentionForCpu",
            *("ScaledDotProductEfficientAttention", "ScaledDotProductAttention"),
        ),
    ],
)
def test_backward_nodes_of_two_backends_are_one_row(compare, on_cpu, on_device, common):
    cpu = TraceBuilder().op(f"{on_cpu}Backward0", 0, 900).op("aten::cpu_backward", 10, 800)
    device = TraceBuilder().op(f"{on_device}Backward0", 0, 50).op("aten::gpu_backward", 10, 30)
    [row] = compare(cpu, device.kernel("k", 30, 200, launched=20)).tables["ops"].rows
    assert (row["name"], row["delta_us"]) == (f"{common}Backward0", -700)


def test_a_cost_paid_every_tenth_step_is_not_called_unchanged(compare):
    periodic = host_trace(lambda step: [MM, *[("save", 400)] * (step % 10 == 5)], steps=200)
    report = compare(host_trace([MM], steps=200), periodic)
    assert report.totals["verdict"] == "slower"
    assert report.totals["ratio"] == pytest.approx(150 / 110)
    assert "uneven_steps" in codes(report)


def test_a_slow_first_step_is_left_out_of_verdict_and_explanation(compare):
    cold = host_trace(lambda step: [MM, *[("compile", 9000)] * (step == 0)], steps=4)
    report = compare(host_trace([MM]), cold)
    assert (report.totals["verdict"], report.totals["new_steps"]) == ("unchanged", 3)
    assert "compile" not in by_name(report)


def test_unprofiled_steps_are_judged_only_where_both_runs_have_them(tmp_path):
    trace = host_trace([MM])
    base = run_folder(tmp_path / "base", trace, unprofiled=[50] * 5, warmup=[900] * 9)
    new = run_folder(tmp_path / "new", trace, unprofiled=[900] * 6 + [75] * 8, skip_first=6)
    short = run_folder(tmp_path / "short", trace, unprofiled=[75])
    report = opscope.diff(base, new)
    assert (report.totals["timing"], report.totals["ratio"]) == ("unprofiled", 1.5)
    assert parts(report)["profiler_and_noise"] == 25
    assert "run_noise_unmeasured" in codes(report)
    assert opscope.diff(base, short).totals["timing"] == "recorded"
    assert opscope.diff(base, new, narrow={"steps": [1, 2, 3]}).totals["timing"] == "recorded"


def test_runs_without_traces_still_get_a_verdict(tmp_path):
    for side, time in (("base", 100), ("new", 130)):
        for run in range(3):
            run_folder(tmp_path / side / str(run), None, unprofiled=[time + run] * 5)
    report = opscope.diff(tmp_path / "base", tmp_path / "new")
    assert (report.totals["verdict"], report.totals["sample"]) == ("slower", "run")
    assert [row["step_us"] for row in report.tables["runs"].rows] == [100, 101, 102, 130, 131, 132]
    assert codes(report) == []
    with pytest.raises(opscope.OpscopeError, match="no steps are alike"):
        opscope.diff(tmp_path / "base", host_trace([MM]).write(tmp_path / "trace.json"))


def test_a_run_given_twice_is_refused(tmp_path):
    trace = host_trace([MM]).write(tmp_path / "trace.json")
    with pytest.raises(opscope.OpscopeError, match="given twice"):
        opscope.diff([trace, trace], trace)
    assert "same_recording" in codes(opscope.diff(trace, opscope.load(trace)))


def test_what_else_differs_is_listed(tmp_path):
    larger = host_trace([("aten::mm", 100, tensors([16, 4], [4, 4]))]).memory(5, 64)
    base = run_folder(tmp_path / "a", host_trace([MM]), torch_version="2.9", device_name="Xeon")
    new = run_folder(tmp_path / "b", larger, torch_version="2.13", device_name="M4", world_size=2)
    report = opscope.diff(base, new)
    assert {row["kind"]: (row["base"], row["new"]) for row in report.table("differences").rows} == {
        "hardware": ("Xeon", "M4"),
        "torch_version": ("2.9", "2.13"),
        "world_size": ("1", "2"),
        "batch_shape": ("[8, 4]", "[16, 4]"),
        "profiler_options": ("shapes", "shapes, memory"),
    }
    assert next(iter(report.tables)) == "differences"
    assert {"setups_differ", "profiler_options_differ"} <= set(codes(report))


def test_another_kernel_is_found_and_idle_time_makes_up_the_rest(compare):
    report = compare(device_trace("fft", 300), device_trace("winograd", 500, step=1100))
    [row] = report.tables["ops"].rows
    assert (row["cause"], row["detail"], row["delta_us"]) == (
        "other_kernel",
        "fft to winograd",
        200,
    )
    assert parts(report) == {"operators": 200, "idle": -100}
    kernels = [(row["name"], row["cause"]) for row in report.tables["kernels"].rows]
    assert kernels == [("winograd", "other_kernel"), ("fft", "other_kernel")]


def test_a_backends_own_operator_counts_towards_the_one_that_chose_it(compare):
    cpu = TraceBuilder()
    for step in range(4):
        at = step * 3000
        cpu.step(step, at, 3000).op("aten::conv2d", at, 2000)
        cpu.op("aten::mkldnn_convolution", at + 10, 1900)
    rows = by_name(compare(cpu, device_trace("fft", 300)))
    assert set(rows) == {"aten::conv2d", "ProfilerStep*"}
    row = rows["aten::conv2d"]
    assert (row["base_us"], row["new_us"], row["cause"]) == (2000, 300, "other_kernel")


def test_work_on_two_streams_counts_once_in_the_parts(compare):
    both = device_trace("fft", 300)
    for step in range(4):
        both.kernel("side", step * 1000 + 300, 200, launched=step * 1000 + 30, stream=8)
    assert parts(compare(device_trace("fft", 300), both)) == {
        "operators": 200,
        "idle": -100,
        "overlap": -100,
    }


def test_unprofiled_steps_of_a_host_that_runs_far_ahead_are_warned_of(tmp_path):
    runs = [run_folder(tmp_path / side, host_ahead(1000), unprofiled=[99] * 4) for side in "ab"]
    assert "device_behind_host" in codes(opscope.diff(*runs))


def test_a_filter_narrows_the_explanation_and_leaves_a_remainder(compare):
    report = compare(host_trace([MM, RELU]), host_trace([MM, MM]), narrow={"name": "relu"})
    assert list(by_name(report)) == ["aten::relu"]
    assert parts(report) == {"operators": -20, "remainder": 100}


def test_traces_without_steps_are_inconclusive_with_their_figures(compare):
    report = compare(TraceBuilder().op("aten::mm", 0, 100), TraceBuilder().op("aten::mm", 0, 300))
    assert (report.totals["verdict"], report.totals["ratio"]) == ("inconclusive", 3)
    assert by_name(report)["aten::mm"]["delta_us"] == 200


def test_two_vendors_compare_operator_by_operator(corpus):
    paths = corpus / "cuda-h100-bert-small.json.gz", corpus / "rocm-mi300-bert-small.json.gz"
    report = opscope.diff(*paths)
    base, new = (by_name(opscope.ops(opscope.load(path))) for path in paths)
    rows = by_name(report)
    for name in ("aten::addmm", "aten::gelu", "aten::native_layer_norm"):
        expected = new[name]["self_device_us"] - base[name]["self_device_us"]
        assert rows[name]["delta_us"] == pytest.approx(expected)
    assert not {row["cause"] for row in rows.values()} & {"new", "gone"}
    assert sum(row["delta_us"] for row in rows.values()) == pytest.approx(
        parts(report)["operators"]
    )
    assert report.totals["verdict"] == "inconclusive"
    hardware = report.tables["differences"].rows[0]
    assert "H100" in hardware["base"]
    assert "MI300" in hardware["new"]
    assert {"modules", "memory", "idle", "host_ops"} <= set(report.tables)


@pytest.mark.parametrize("backwards", [False, True])
def test_autocast_changes_an_operators_dtypes_and_not_its_calls(backwards):
    import torch

    x, sides = torch.ones(256, 256), []
    for enabled in (False, True):
        with (
            opscope.profile(record_shapes=True) as profiler,
            torch.autocast("cpu", enabled=enabled),
        ):
            # The first product casts its inputs, and the second has none to cast.
            square = torch.mm(x, x)
            torch.mm(square, square)
        sides.append(profiler)
    rows = opscope.diff(*sides[:: -1 if backwards else 1]).tables["ops"].rows
    (row,) = (row for row in rows if row["name"] == "aten::mm")
    assert (row["base_calls"], row["new_calls"], row["cause"]) == (2, 2, "other_dtypes")


def test_every_call_of_an_operator_that_really_recurses_counts(tmp_path):
    paths = []
    for splits in (False, True):
        built = TraceBuilder().op("my::halve", 0, 300 if splits else 100)
        for at in (10, 150) if splits else ():
            built.op("my::halve", at, 100)
        paths.append(built.write(tmp_path / f"{splits}.json"))
    (row,) = opscope.diff(*paths).tables["ops"].rows
    assert (row["base_calls"], row["new_calls"]) == (1, 3)
