"""Real traces that other people recorded, against figures from outside opscope."""

import json
import re

import pytest

import opscope
from tests.support import plain_reading
from tests.support.traces import by_name, codes


@pytest.fixture(scope="module")
def traces(corpus):
    return {
        path.relative_to(corpus).as_posix(): opscope.load(path, cache=False)
        for path in sorted(corpus.rglob("*.json.gz"))
    }


def test_every_trace_has_its_expected_device_time(corpus, traces):
    expected = json.loads((corpus / "expected.json").read_text())
    assert len(expected) > 30
    for name, figures in expected.items():
        report = opscope.ops(traces[name])
        calls = sum(row["calls"] for row in report.tables["kernels"].rows)
        assert (calls, report.totals["device_us"]) == (
            figures["device_events"],
            figures.get("device_us"),
        ), name
        rows = by_name(report)
        for operator, time in figures.get("self_device_us", {}).items():
            assert rows[operator]["self_device_us"] == time, (name, operator)


def test_every_table_adds_up_and_no_self_time_is_negative(traces):
    for name, trace in traces.items():
        for by in ("name", "shape", "stack"):
            report = opscope.ops(trace, by=by)
            values = report.tables["ops"].values
            assert min(values["self_cpu_us"]) >= 0, name
            assert sum(values["self_cpu_us"]) == pytest.approx(report.totals["self_cpu_us"]), name
            if trace.has_device_time:
                total = pytest.approx(report.totals["device_us"])
                assert sum(values["self_device_us"]) == total, name


@pytest.mark.parametrize(
    "name",
    [
        "cuda-a100-nccl-metadata",
        "cuda-v100-ns-epoch-timestamps",
        "old-v100-gpu-metrics-small",
        "rocm-mi300-sglang-decode-graph",
        "nccl-8rank-dlrm/rank1",
        "mtia-inference",
    ],
)
def test_operators_own_the_device_time_that_a_plain_reading_gives_them(corpus, traces, name):
    events = plain_reading.ranges(corpus / f"{name}.json.gz")
    expected = {k: v for k, v in plain_reading.device_time_by_operator(events).items() if v}
    rows = opscope.ops(traces[f"{name}.json.gz"]).tables["ops"].rows
    found = {r["name"]: round(r["self_device_us"] * 1000) for r in rows if r["self_device_us"]}
    assert found == expected


@pytest.mark.parametrize(
    "name",
    [
        "legacy-autograd-array-cuda",
        "old-v100-gpu-metrics-small",
        "cuda-v100-ns-epoch-timestamps",
        "cuda-a100-nccl-metadata",
        "npu-ascend-trace-view",
    ],
)
def test_every_form_of_timestamp_is_exact(corpus, traces, name):
    events = plain_reading.ranges(corpus / f"{name}.json.gz")
    trace = traces[f"{name}.json.gz"]
    found = [
        (start + trace.first_timestamps[0], end + trace.first_timestamps[0])
        for table in trace.span_tables().values()
        for start, end in zip(table.start.tolist(), table.end.tolist(), strict=True)
    ]
    assert sorted(found) == sorted(
        (e["start"], e["end"]) for e in events if e.get("cat") != "Trace"
    )


@pytest.mark.parametrize("name", ["cuda-a100-moe-oracle-tiny", "cuda-rtx3090-vllm-graphs-oracle"])
def test_calls_equal_those_in_the_table_that_torch_printed(corpus, traces, name):
    printed = (corpus / f"{name}.table.txt").read_text().splitlines()
    cells = [re.split(r"\s{2,}", line.strip()) for line in printed]
    expected = {row[0]: int(row[-1]) for row in cells if row[0].startswith("aten::")}
    rows = by_name(opscope.ops(traces[f"{name}.json.gz"]))
    assert len(expected) > 20
    assert {operator: rows[operator]["calls"] for operator in expected} == expected


def test_ascend_counts_the_hardware_and_not_its_derived_tracks(corpus, traces):
    events = plain_reading.ranges(corpus / "npu-ascend-trace-view.json.gz")
    hardware = [event for event in events if event["pid"] == 800]
    report = opscope.ops(traces["npu-ascend-trace-view.json.gz"])
    assert report.totals["device_us"] == sum(e["end"] - e["start"] for e in hardware) / 1000
    rows = by_name(report)
    assert not {"Computing", "Free"} & set(rows)
    assert rows["[no operator]"]["calls"] == 2
    assert rows["aten::mm"]["device_total_us"] > 0


@pytest.mark.parametrize(
    ("name", "label", "devices", "warnings"),
    [
        ("cpu-only-ranked", None, [], []),
        ("legacy-autograd-array-cuda", None, [], []),
        ("cuda-h100-bert-small", "CUDA", ["cuda:0"], []),
        ("cuda-a100-launches-no-kernels", "CUDA", [], ["no_device_events"]),
        ("cuda-a100-cupti-counters", "CUDA", [], ["no_device_events"]),
        ("cuda-a100-triton-compile", "CUDA", ["cuda:0"], ["impossible_durations"]),
        ("cuda-rtx3090-vllm-graphs-oracle", "CUDA", ["cuda:0"], ["graph_replay"]),
        ("old-v100-resnet50-memory", "CUDA", ["cuda:0"], []),
        ("rocm-mi300-bert-small", "ROCm", ["cuda:0"], []),
        ("rocm-mi210-gpu-only", "ROCm", ["cuda:1"], ["kernels_without_operator"]),
        ("npu-ascend-trace-view", "NPU", ["npu:0"], ["kernels_without_launch"]),
    ],
)
def test_vendor_devices_and_warnings(traces, name, label, devices, warnings):
    trace = traces[f"{name}.json.gz"]
    assert trace.device_label == label
    assert sorted({trace.tracks[track].device for track in trace.device.track}) == devices
    assert codes(trace) == warnings


def test_a_header_keeps_only_known_keys(traces):
    assert "metadata" not in traces["rocm-mi300-bert-small.json.gz"].header
    assert "username" not in traces["cpu-only-ranked.json.gz"].header


def test_collectives_carry_their_sizes(traces):
    trace = traces["cuda-a100-nccl-metadata.json.gz"]
    details = {trace.details[number] for number in trace.device.details}
    described = [each for each in details if each.collective == "allreduce"]
    assert 6_637_568 in {each.elements_in for each in described}
    assert {(each.group_size, each.dtype) for each in described} == {(2, "Float")}
