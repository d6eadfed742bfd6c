"""Findings about dtypes and memory layouts that the hardware is slow with."""

import math
import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from opscope.analyses.findings.evidence import Evidence
from opscope.analyses.findings.rules import Found, Needs, Rule
from opscope.analyses.findings.savings import (
    DIFF,
    TUNE,
    Saving,
    named,
    tensor_dtypes,
    with_backward,
)
from opscope.analyses.flops.calls import arithmetic_calls, uses_tensor_cores
from opscope.analyses.flops.formulas import CallCost
from opscope.analyses.flops.published import Product, published
from opscope.model.arrays import Mask, Rows, lookup, mask_of, sum_by
from opscope.model.kinds import Kind
from opscope.model.torch_names import ATEN

_FLOAT64_KERNEL = re.compile(r"(?<![a-z])dgemm|d884gemm|f64f64|Cijk_\w{4}_\w{4}_DB?_")
# An sgemm that names a 16-bit type only accumulates in float32.
_FLOAT32_KERNEL = re.compile(
    r"^(?!.*(?:fp?16|[Hh]alf|bfloat|BFloat)).*"
    r"(?:(?<![a-z])sgemm|scudnn|s1688gemm_\d|_tf32|f32f32_f32f32|_engine<float"
    r"|Cijk_\w{4}_\w{4}_SB?_)"
)
# Products with tensor or matrix cores, and those among them that lack bfloat16.
_HAS_16_BITS = re.compile(r"RTX|Instinct|Max \d|Arc|\b(?:V100S?|T4|G?[ABH]\d+G?|L\d+S?)\b")
_FLOAT16_ONLY = re.compile(r"V100|\bT4\b|RTX 20\d\d|Quadro RTX|TITAN RTX|MI50|MI60")
_TRANSPOSING_KERNEL = re.compile(r"nchwToNhwc|nhwcToNchw|^batched_transpose_\d")
# A briefer kernel spends most of its time starting and draining, whatever its dtype.
_BRIEF_KERNEL_NS = 20_000
# On a CPU, casting the operands of a smaller call costs about what bfloat16 would save.
_FEWEST_CPU_FLOPS = 10**8
# Any recent CPU multiplies float32 faster than this, on each thread and from memory.
_FLOAT32_FLOPS_PER_NS, _BYTES_PER_NS, _CALL_NS = 25, 10, 20_000
# With less arithmetic for each byte, as in decoding, 16 bits can win with no units for them.
_FEWEST_FLOPS_PER_BYTE = 8
# The shares that channels_last saves on a CPU, as measured on ResNets and plain conv nets.
_OF_CONVOLUTION, _OF_POOLING = 0.15, 0.75


@Rule(needs=Needs.ALL_WORK, shown_by="ops", explains_idle=False)
def float64(evidence: Evidence, *, share: float = 0.1, step_ns: int = 500_000) -> Iterator[Found]:
    """Operators on float64 take so long that float32 would save {share} of the time, and {step_ns}
    a step.
    """
    trace, host = evidence.trace, evidence.trace.host
    # Twice the bytes take twice the time. Where a device has few float64 units it is far more.
    product = published(trace.device_names.get(evidence.device or ""))
    saved = 0.9 if product and 0 < _time_left(product, "float64", "float32") < 0.1 else 0.5
    doubles = np.array(["float64" in tensor_dtypes(inputs) for inputs in trace.inputs])
    if doubles.any():
        rows = host.outermost(doubles[host.inputs] & trace.names_starting(ATEN)[host.name])
        saving = Saving.of_calls(evidence, np.flatnonzero(rows), saved)
    elif evidence.device:
        saving = Saving.of_kernels(evidence, _kernels(evidence, _FLOAT64_KERNEL), saved)
    else:
        return
    if saving.reaches(share, step_ns):
        yield saving.found(
            "Operators on float64 take",
            "Unless the work needs that precision, call .float() on the model and its inputs. "
            f"numpy's arrays are float64 by default, and torch.from_numpy keeps that. {DIFF}",
        )


@Rule(needs=Needs.ALL_WORK, shown_by="flops", explains_idle=False)
def float32_matmuls(
    evidence: Evidence, *, share: float = 0.15, cpu_step_ns: int = 2_000_000
) -> Iterator[Found]:
    """The hardware has a faster type than float32 for large matmuls, convolutions and attention,
    which would save {share} of the time and, on a CPU, {cpu_step_ns} a step.
    """
    trace = evidence.trace
    name = trace.device_names.get(evidence.device or "", "")
    if not (_HAS_16_BITS.search(name) if evidence.device else _cpu_has_bfloat16(evidence)):
        return
    calls = arithmetic_calls(trace)
    what = "Matmuls, convolutions and attention in float32 take"
    if not evidence.device:
        large = calls.where(
            lambda cost: cost.dtype == "float32" and cost.flops >= _FEWEST_CPU_FLOPS
        )
        saving = Saving.of_calls(evidence, large, 0.5)
        if saving.reaches(share, cpu_step_ns):
            yield saving.found(
                what,
                "This CPU has bfloat16 units: run the forward pass inside "
                f'torch.autocast("cpu", torch.bfloat16). {TUNE}',
            )
        return

    device = trace.device
    kernels = _launched_by(evidence, calls.where(lambda cost: cost.dtype == "float32"))
    kernels |= _kernels(evidence, _FLOAT32_KERNEL)
    kernels &= (device.kind == Kind.KERNEL) & (device.duration >= _BRIEF_KERNEL_NS)
    reduced = uses_tensor_cores(trace)
    # Half the bytes and twice the rate is the least that 16 bits offer, and all that TF32 leaves.
    saved = np.full(len(device), 0.5)
    if product := published(name):
        bound = _launched_by(evidence, calls.where(partial(_is_compute_bound, product)))
        saved[bound & ~reduced] = 1 - _time_left(product, "float32", "float16")
    saving = Saving.of_kernels(evidence, kernels, saved)
    if not saving.reaches(share):
        return
    device_type = evidence.device.partition(":")[0]
    if _FLOAT16_ONLY.search(name):
        advice = f'torch.autocast("{device_type}", torch.float16), with a GradScaler in training.'
    else:
        advice = f'torch.autocast("{device_type}", torch.bfloat16).'
        full, tf32 = sum_by(reduced[kernels].astype(np.int8), device.duration[kernels], 2)
        if full > tf32 and trace.device_label == "CUDA":
            advice += ' Or allow TF32: torch.set_float32_matmul_precision("high").'
    yield saving.found(what, f"Run the forward pass inside {advice} {TUNE}")


@Rule(needs=Needs.CPU_ONLY, shown_by="flops", explains_idle=False)
def emulated_precision(
    evidence: Evidence, *, share: float = 0.2, step_ns: int = 2_000_000
) -> Iterator[Found]:
    """Matmuls, convolutions and attention in a 16-bit type that the CPU has no units for are so
    slow that float32 would save {share} of the time, and {step_ns} a step.
    """
    trace, process = evidence.trace, evidence.trace.process
    if process is None:
        return
    units = {"bfloat16": process.cpu_bfloat16, "float16": process.cpu_float16}
    calls = arithmetic_calls(trace)
    costs = [c if c and units.get(c.dtype or "") is False else None for c in calls.costs]
    if not any(costs):
        return
    in_float32 = np.array([_float32_ns(cost, process.threads or 1) for cost in costs])
    saved = 1 - in_float32[calls.signature] / np.maximum(trace.host.duration[calls.rows], 1)
    is_slow = saved >= 0.5
    saving = Saving.of_calls(evidence, calls.rows[is_slow], saved[is_slow])
    if saving.reaches(share, step_ns):
        types = " and ".join(sorted({cost.dtype for cost in costs if cost and cost.dtype}))
        yield saving.found(
            f"This CPU emulates {types}. Matmuls, convolutions and attention in 16 bits take",
            "Use float32 here: switch off autocast, or the trainer's bf16 or fp16, which "
            "`opscope tune` tries. If the weights have 16 bits, call .float() on the model.",
        )


def _float32_ns(cost: CallCost | None, threads: int) -> float:
    """An ample time for a call in float32; NaN where float32 may be no faster."""
    # Grouped convolutions fall far short of the usual rate in any type.
    if not cost or not cost.bytes or cost.is_grouped:
        return math.nan
    if cost.flops < _FEWEST_FLOPS_PER_BYTE * cost.bytes:
        return math.nan
    computing = cost.flops / (_FLOAT32_FLOPS_PER_NS * threads)
    return _CALL_NS + max(computing, 2 * cost.bytes / _BYTES_PER_NS)


@Rule(needs=Needs.ALL_WORK, shown_by="ops", explains_idle=False)
def layout_conversions(
    evidence: Evidence,
    *,
    share: float = 0.1,
    step_ns: int = 2_000_000,
    device_share: float = 0.04,
) -> Iterator[Found]:
    """Convolutions convert their tensors from NCHW and back. channels_last would save {share} of
    the time and {step_ns} a step or, with a device, {device_share}.
    """
    trace, host = evidence.trace, evidence.trace.host
    advice = (
        "Call .to(memory_format=torch.channels_last) on the model and on its input, and use "
        f".reshape where .view then fails. {TUNE}"
    )
    if evidence.device:
        saving = Saving.of_kernels(evidence, _kernels(evidence, _TRANSPOSING_KERNEL), 1)
        if saving.reaches(device_share):
            yield saving.found("Kernels that convert between NCHW and NHWC take", advice)
        return
    # oneDNN writes channels_last in place. Any other result is copied out and given its strides.
    copied_out = mask_of(host.parent[named(trace, "aten::as_strided_")], len(host))
    forward = np.flatnonzero(copied_out & named(trace, "aten::mkldnn_convolution"))
    # The layout is for images, and torch runs a 1-D convolution as one of height 1.
    forward = forward[~host.in_subtrees(named(trace, "aten::conv1d", "aten::conv3d"))[forward]]
    if not len(forward):
        return
    around = lookup(host.nearest(named(trace, "aten::convolution")), forward)
    convolutions = with_backward(trace, np.where(around >= 0, around, forward))
    pooling = np.flatnonzero(named(trace, "aten::max_pool2d_with_indices"))
    saved = np.repeat([_OF_CONVOLUTION, _OF_POOLING], [len(convolutions), len(pooling)])
    saving = Saving.of_calls(evidence, np.append(convolutions, pooling), saved)
    if saving.reaches(share, step_ns):
        yield saving.found(
            "Convolutions convert each NCHW tensor to a layout of their own, and back. With any "
            "pooling, they take",
            advice,
        )


def _kernels(evidence: Evidence, pattern: re.Pattern[str]) -> Mask:
    return evidence.trace.names_where(pattern.search).take(evidence.trace.device.name)


def _cpu_has_bfloat16(evidence: Evidence) -> bool:
    return bool(evidence.trace.process and evidence.trace.process.cpu_bfloat16)


def _launched_by(evidence: Evidence, rows: Rows) -> Mask:
    host = evidence.trace.host
    return lookup(host.in_subtrees(mask_of(rows, len(host))), evidence.trace.device.owner, False)


def _time_left(product: Product, now: str, instead: str) -> float:
    """The share of the time that another dtype's arithmetic takes, by the published peaks."""
    return (product.flops(now) or 0) / (product.flops(instead) or math.inf)


def _is_compute_bound(product: Product, cost: CallCost) -> bool:
    """Whether arithmetic would still limit a call in 16 bits, with half the bytes."""
    ridge = (product.flops("float16") or 0) / (product.gigabytes_per_second * 1e9)
    return bool(cost.bytes and 2 * cost.flops / cost.bytes >= ridge)
