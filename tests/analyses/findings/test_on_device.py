"""Each constructed loop has one fault, and a twin without it."""

import pytest

import opscope
from tests.support.traces import TraceBuilder

STEP = 10_000
LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


@pytest.fixture
def findings(tmp_path):
    def of(one_step):
        builder = TraceBuilder()
        for number in range(4):
            one_step(builder.step(number, number * STEP, STEP), number * STEP)
        return opscope.summary(builder.load(tmp_path)).findings

    return of


def launch(builder, at, duration, *, begins=None, op="aten::mm", name="gemm", **options):
    builder.op(op, at, 5).kernel(name, begins or at + 5, duration, launched=at + 4, **options)


def only(found):
    assert len(found) == 1, found
    return found[0]


def test_a_busy_device_is_healthy(findings):
    assert findings(lambda builder, at: launch(builder, at, 9_900)) == []


def test_loading_counts_only_while_the_device_has_nothing_to_do(findings):
    def starved(builder, at):
        launch(builder.label(LOADER, at, 6_000), at + 6_000, 3_990)

    def hidden(builder, at):
        launch(builder.label(LOADER, at + 10, 6_000), at, 9_990)

    found = only(findings(starved))
    assert (found.code, found.at_stake_us) == ("input_starvation", 4 * 6_000)
    assert "raise num_workers" in found.advice
    assert findings(hidden) == []


def test_syncs_count_only_when_the_device_then_idles(findings):
    def syncing(resume):
        def one_step(builder, at):
            for half in (at, at + 5_000):
                launch(builder, half, 4_990 - resume)
                builder.op("aten::item", half + 10, 4_985 - resume)
                builder.runtime("cudaStreamSynchronize", half + 10, 4_985 - resume)

        return one_step

    found = only(findings(syncing(900)))
    assert (found.code, found.at_stake_us) == ("host_syncs", 7 * 910)
    assert "2 times a step, chiefly in aten::item" in found.message
    assert findings(syncing(20)) == []


def test_tiny_kernels_count_only_when_launches_hold_them_up(findings):
    def eager(builder, at):
        for offset in range(0, STEP, 50):
            launch(builder, at + offset, 3)

    def queued_behind_long_work(builder, at):
        launch(builder, at, 9_400)
        for number in range(190):
            launch(builder, at + 10 + 40 * number, 3, begins=at + 9_405 + 3 * number)

    found = only(findings(eager))
    assert (found.code, found.at_stake_us) == ("tiny_kernels", 799 * 47)
    assert findings(queued_behind_long_work) == []


def test_pageable_copies(findings):
    def copying(memory):
        def one_step(builder, at):
            name, size = f"Memcpy HtoD ({memory} -> Device)", {"bytes": 2**24}
            launch(builder, at, 2_000, op="aten::to", name=name, category="gpu_memcpy", args=size)
            launch(builder, at + 2_000, 7_990)

        return one_step

    found = only(findings(copying("Pageable")))
    assert (found.code, found.at_stake_us) == ("pageable_copies", 4 * 2_001)
    assert "16.00 MiB" in found.message
    assert findings(copying("Pinned")) == []


def test_an_unfused_optimizer(findings):
    def updating(op):
        def one_step(builder, at):
            launch(builder.label("Optimizer.step#AdamW.step", at + 8_000, 2_000), at, 7_990)
            for offset in range(8_000, STEP, 20):
                launch(builder, at + offset, 15, op=op)

        return one_step

    found = only(findings(updating("aten::addcdiv_")))
    assert (found.code, found.at_stake_us) == ("unfused_optimizer", 4 * 2_000)
    assert findings(updating("aten::_foreach_addcdiv_")) == []


def test_communication_counts_only_when_exposed(findings):
    def reducing(compute):
        def one_step(builder, at):
            launch(builder, at, compute)
            launch(builder, at + 6_000, 3_990, name="ncclKernel_AllReduce_RING_LL", stream=9)

        return one_step

    found = only(findings(reducing(6_000)))
    assert (found.code, found.at_stake_us) == ("exposed_communication", 4 * 3_990)
    assert findings(reducing(9_990)) == []


@pytest.mark.parametrize(
    ("add", "name", "code"),
    [
        (TraceBuilder.runtime, "cudaMalloc", "allocator_stalls"),
        (TraceBuilder.runtime, "cudaFuncGetAttributes", "driver_stalls"),
        (TraceBuilder.op, "aten::sort", "cpu_operators"),
    ],
)
def test_host_work_that_holds_the_device_up(findings, add, name, code):
    def one_step(builder, at):
        launch(builder, at, 3_000)
        launch(add(builder, name, at + 3_005, 3_000), at + 6_005, 3_990)

    found = only(findings(one_step))
    assert (found.code, found.at_stake_us) == (code, 4 * 3_000)


def test_a_device_that_idles_for_no_known_reason_is_not_healthy(findings):
    found = only(findings(lambda builder, at: launch(builder, at, 1_000, begins=at + 9_000)))
    assert found.code == "device_idle"
    assert "`unknown`" in found.message


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("old-v100-resnet50-memory.json.gz", ["input_starvation"]),
        ("cuda-h100-bert-small.json.gz", ["tiny_kernels"]),
        ("cuda-a100-nccl-metadata.json.gz", ["launch_bound"]),
        ("cuda-rtx3090-vllm-graphs-oracle.json.gz", ["host_syncs"]),
        ("rocm-mi300-resnet18-train.json.gz", ["allocator_stalls"]),
        ("nccl-8rank-dlrm", ["exposed_communication", "tiny_kernels", "host_syncs"]),
        ("cpu-only-ranked.json.gz", ["collective_waits"]),
        ("cuda-v100-ns-epoch-timestamps.json.gz", []),
        ("cuda-v100-async-cpu-to-gpu.json.gz", ["exposed_communication"]),
    ],
)
def test_public_traces(corpus, name, expected):
    """The expectations are model-labelled, from each trace's idle report."""
    assert [f.code for f in opscope.summary(opscope.load(corpus / name)).findings] == expected
