import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.traces import TraceBuilder


def layers(count=8):
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(count)))


@pytest.mark.parametrize(
    ("context", "frozen", "expected"),
    [
        (contextlib.nullcontext, False, True),
        (contextlib.nullcontext, True, False),
        (torch.no_grad, False, False),
        (torch.inference_mode, False, False),
    ],
)
def test_gradients_in_inference(advice_on, context, frozen, expected):
    model = layers().eval().requires_grad_(not frozen)

    def step():
        with context():
            model(torch.ones(64, 256))

    assert ("gradients_in_inference" in advice_on(step)) == expected


@pytest.mark.parametrize("case", ["teacher", "frozen teacher", "checkpoint", "late backward"])
def test_training_is_faulted_only_for_nodes_that_it_never_runs(advice_on, case):
    teacher, student, x, losses = layers(24), layers(1), torch.ones(256, 256), []

    def step():
        with torch.set_grad_enabled(case != "frozen teacher"):
            target = (
                checkpoint(teacher, x, use_reentrant=False) if case == "checkpoint" else teacher(x)
            )
        losses.append((student(x) - (target.detach() if "teacher" in case else target)).sum())
        if case != "late backward" or len(losses) == 3:
            sum(losses).backward()
            losses.clear()

    assert ("gradients_in_inference" in advice_on(step)) == (case == "teacher")


def test_a_metric_in_compiled_code_is_not_taken_for_the_whole_model(advice_on):
    model, x = layers(), torch.ones(512, 256)
    metric = torch.compiler.disable(lambda output: output[0].neg().exp().sum().div(2))

    @torch.compile(backend="aot_eager")
    def forward():
        output = model(x)
        metric(output)
        return output

    assert "gradients_in_inference" not in advice_on(lambda: forward().sum().backward())


@pytest.mark.parametrize("case", ["on", "off", "own hook"])
def test_anomaly_detection(advice_on, case):
    model = layers()

    def step():
        with torch.autograd.set_detect_anomaly(case == "on"):
            result = model(torch.ones(8, 256))
            if case == "own hook":
                result.register_hook(lambda gradient: gradient * ~gradient.isnan())
            result.sum().backward()

    assert ("anomaly_detection" in advice_on(step)) == (case == "on")


def test_anomaly_detection_counts_a_traceback_for_each_parameter_too(tmp_path, advice):
    """A traceback takes 100 us. layer_norm saves three before its first call, the others one."""
    builder, node = TraceBuilder(), "autograd::engine::evaluate_function: SomeBackward0"
    forward = [("t", 100), ("layer_norm", 300), ("t", 100), ("gelu", None), ("sum", None)]
    for number, (name, lead) in enumerate(forward):
        at = 1000 * number
        builder.op(f"aten::{name}", at, 900, args={"Sequence number": number, "Fwd thread id": 0})
        if lead:
            builder.op("aten::empty", at + lead, 1)
        builder.op(node, 5000 + at, 500).op("aten::isnan", 5400 + at, 10)
    found = advice(builder.step(1, 0, 10_000).load(tmp_path))["anomaly_detection"]
    assert found.at_stake_us == 100 + 300 + 100 + 100 + 5 * 10
