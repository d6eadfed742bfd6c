import pytest

import opscope
from opscope.model.run import ProcessRecord, RunRecord, StepTime
from tests.support.commands import opscope as command
from tests.support.traces import TraceBuilder, by_name

NODE = "autograd::engine::evaluate_function: MmBackward0"
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def training(lengths=(1000, 1200, 1100)):
    builder, at = TraceBuilder(), 0
    for number, length in enumerate(lengths):
        builder.step(number, at, length)
        builder.label(LOADER, at, 100)
        builder.op("aten::mm", at + 110, 90).op("aten::relu", at + 250, 60)
        builder.op(NODE, at + 320, 100, tid=2).op(NODE, at + 520, 200, tid=2)
        builder.label("Optimizer.step#SGD.step", at + 800, 150)
        at += length
    return builder


def test_step_time_and_its_split(tmp_path):
    report = opscope.summary(training().load(tmp_path))
    totals = report.totals
    assert (totals["step_min_us"], totals["step_us"], totals["step_max_us"]) == (1000, 1100, 1200)
    phases = by_name(report, "phases", "phase")
    assert {phase: row["cpu_per_step_us"] for phase, row in phases.items()} == {
        "data": 100,
        "forward": 200,
        "backward": 400,
        "optimizer": 150,
        "other": 250,
    }
    assert report.tables["steps"].values["other_us"] == [150, 350, 250]
    assert (totals["device"], totals["verdict"]) == ("cpu", "healthy")
    assert totals["overhead_percent"] is totals["busy_percent"] is None


def test_a_step_lasts_until_the_device_has_done_it(tmp_path):
    builder = TraceBuilder()
    for number in range(3):
        builder.step(number, number * 10, 10).op("aten::mm", number * 10, 5)
        builder.kernel("gemm", 5 + number * 1000, 1000, launched=number * 10 + 1)
    report = opscope.summary(builder.load(tmp_path))
    assert report.tables["steps"].values["step_us"] == [1005, 1000, 1000]
    assert any("runs ahead" in note for note in report.notes)


def test_the_empty_step_that_a_profiler_opens_last_is_left_out(tmp_path):
    totals = opscope.summary(training().step(3, 3300, 5).load(tmp_path)).totals
    assert (totals["steps"], totals["step_min_us"]) == (3, 1000)


def test_profiler_overhead_ignores_warm_up(tmp_path):
    trace = training().load(tmp_path)
    times = {"warmup": [9000], "recorded": [1400, 1500, 7000], "unprofiled": [900, 1000, 1100]}
    steps = [StepTime(0, time * 1000, phase) for phase in times for time in times[phase]]
    trace.process = ProcessRecord(pid=1, steps=steps)
    totals = opscope.summary(trace).totals
    assert (totals["unprofiled_step_us"], totals["overhead_percent"]) == (1000, 50)
    trace.process.steps += [StepTime(0, 2_000_000, "unprofiled")] * 3
    assert "within noise" in opscope.summary(trace).render()


def test_narrowing_to_a_step(tmp_path):
    report = opscope.summary(training().load(tmp_path).narrow(steps=[1]))
    assert (report.totals["steps"], report.totals["wall_us"]) == (1, 1200)
    assert sum(report.tables["phases"].values["cpu_us"]) == 1200
    assert by_name(report)["aten::mm"]["calls"] == 1


def test_a_run_whose_kernels_are_missing_is_not_called_healthy(tmp_path):
    report = opscope.summary(training().runtime("cudaLaunchKernel", 120, 5).load(tmp_path))
    assert (report.totals["verdict"], report.totals["trace_health"]) == ("unknown", "1 warning")
    assert "healthy" not in report.render()


@pytest.mark.parametrize("analysis", ["summary", "idle", "flops"])
@pytest.mark.parametrize(
    "trace",
    [
        lambda folder: TraceBuilder().load(folder),
        lambda folder: TraceBuilder().kernel("k", 0, 0).load(folder),
        lambda folder: TraceBuilder().kernel("k", 0, 5).kernel("k", 9, 5).load(folder),
        lambda folder: TraceBuilder().step(0, 0, 0).load(folder),
        lambda folder: training().kernel("k", 130, 5, launched=120).load(folder).narrow(name="no"),
    ],
)
def test_traces_with_next_to_nothing_render_in_every_format(tmp_path, analysis, trace):
    report = getattr(opscope, analysis)(trace(tmp_path))
    assert report.totals.get("verdict") != "healthy"
    for format in ("text", "markdown", "csv", "json"):
        assert "nan" not in report.render(format).lower().split()


def test_it_fits_one_screen(tmp_path):
    done = command("summary", training().write(tmp_path / "t.json"), env={"COLUMNS": "80"})
    lines = done.stdout.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 80
    assert "looks healthy" in done.stdout
    assert "aten::mm" in done.stdout


@pytest.mark.gpu
def test_a_real_device(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch\n"
        "device = torch.accelerator.current_accelerator()\n"
        "layers = [torch.nn.Linear(8, 8) for _ in range(100)]\n"
        "model = torch.nn.Sequential(*layers).to(device)\n"
        "for _ in range(12):\n"
        "    model(torch.ones(4, 8, device=device)).sum().backward()\n"
    )
    assert command("run", "--out", tmp_path / "run", script).returncode == 0
    trace = opscope.load(tmp_path / "run")
    if opscope.best_device().type == "mps":
        pytest.skip("torch's profiler cannot trace MPS")
    assert trace.has_device_time
    assert opscope.summary(trace).findings[0].code == "tiny_kernels"
    assert opscope.idle(trace).tables["causes"].rows[0]["cause"] == "launch_bound"
    assert opscope.flops(trace).tables["flops"].rows[0]["device"] != "cpu"


def test_a_first_step_is_not_lengthened_by_the_queue_that_it_found(corpus):
    report = opscope.summary(opscope.load(corpus / "cuda-a100-graphs-nccl-triton.json.gz"))
    # The host takes 210 to 217 ms over each step, and the device is 155 ms behind it throughout.
    assert report.tables["steps"].values["step_us"] == pytest.approx([215_000] * 5, rel=0.02)


def test_summary_and_diff_both_leave_out_skipped_steps(tmp_path):
    trace = training().load(tmp_path)
    times = [("unprofiled", 9000)] * 4 + [("recorded", 1500)] * 3 + [("unprofiled", 1000)] * 3
    steps = [StepTime(number, us * 1000, phase) for number, (phase, us) in enumerate(times)]
    trace.process = ProcessRecord(pid=1, steps=steps)
    trace.run = RunRecord(options={"schedule": {"skip_first": 4}})
    totals = opscope.summary(trace).totals
    assert (totals["unprofiled_step_us"], totals["overhead_percent"]) == (1000, 50)
    assert opscope.diff(trace, trace).totals["base_step_us"] == 1000


def test_a_trace_that_is_cut_short_is_unknown_and_says_so_first(tmp_path):
    builder = training((30_000,) * 3).kernel("gemm", 130, 5, launched=None)
    path = builder.write(tmp_path / "cut.json")
    path.write_text(path.read_text().partition('"gemm"')[0])
    report = opscope.summary(path)
    assert report.findings
    assert report.totals["verdict"] == "unknown"
    assert report.render().split("\n\n")[1].startswith("This trace is cut short")


def test_steps_and_labels_are_not_operators(tmp_path):
    builder = TraceBuilder()
    for at in (0, 1000, 2000):
        builder.step(at, at, 1000).label("tokenize", at, 700).op("aten::mm", at + 700, 100)
    report = opscope.summary(builder.load(tmp_path))
    assert list(by_name(report)) == ["aten::mm"]
    assert any("(90%), most of it within tokenize: that is Python" in n for n in report.notes)


def test_an_optimizer_in_a_gradient_hook_has_its_phase(tmp_path):
    builder = TraceBuilder().step(0, 0, 1000).op(NODE, 0, 200).op(NODE, 200, 800)
    builder.label("Optimizer.step#Adam.step", 300, 450).op("aten::add_", 310, 400)
    phases = by_name(opscope.summary(builder.load(tmp_path)), "phases", "phase")
    assert (phases["backward"]["cpu_us"], phases["optimizer"]["cpu_us"]) == (550, 450)


def test_a_gpu_summary_has_its_top_kernels_and_a_long_blocking_call(corpus):
    trace = opscope.load(corpus / "rocm-mi300-resnet18-train.json.gz")
    report = opscope.summary(trace)
    assert report.lead[0].startswith("The host is held in hipFree")
    assert report.tables["kernels"].rows == opscope.ops(trace).tables["kernels"].rows
    assert "Top kernels" in report.render()


def test_idle_time_behind_unrecorded_work_is_no_ground_for_a_verdict(corpus):
    report = opscope.summary(corpus / "rocm-mi300-sglang-decode-graph.json.gz")
    assert report.totals["verdict"] == "unknown"


@pytest.mark.parametrize(
    ("stall_us", "found", "noted"), [(110, True, False), (90, False, True), (40, False, False)]
)
def test_a_loss_just_under_its_threshold_is_still_given(tmp_path, stall_us, found, noted):
    builder = TraceBuilder()
    for number in range(3):
        at = number * 100_000
        builder.step(number, at, 100_000)
        builder.label(LOADER, at, stall_us * 100).op("aten::mm", at + stall_us * 100, 88_000)
    report = opscope.summary(builder.load(tmp_path))
    assert ("input_starvation" in [finding.code for finding in report.findings]) is found
    assert any("input_starvation (9.00 ms a step)" in note for note in report.notes) is noted


def test_a_loss_under_one_of_its_thresholds_is_not_called_small(corpus):
    # Its launches idle the device for a tenth of the time, but curing them could gain a third.
    report = opscope.summary(corpus / "old-v100-resnet50-memory.json.gz")
    assert "tiny_kernels" not in [finding.code for finding in report.findings]
    assert any("under a threshold for a finding: tiny_kernels" in note for note in report.notes)
