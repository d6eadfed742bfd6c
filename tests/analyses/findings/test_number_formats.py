import pytest
import torch
from torch import nn

from tests.support.runs import host_trace, run_folder, tensors
from tests.support.traces import TraceBuilder

A100 = "NVIDIA A100-SXM4-80GB"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_float64_is_named_but_a_python_number_is_not(advice_on, dtype):
    x = torch.randn(400, 400, dtype=dtype)
    assert ("float64" in advice_on(lambda: (x @ x * 0.5 + 1.5).exp())) == (dtype == torch.float64)


def test_a_recurrent_layer_on_a_cpu_is_not_taken_for_one_on_cudnn(advice_on):
    model, x = nn.GRU(128, 256).double(), torch.randn(8, 64, 128).double()
    assert "float64" in advice_on(torch.no_grad()(lambda: model(x)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_cpus_convolutions_want_channels_last(advice_on, layout):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.MaxPool2d(2)).to(memory_format=layout)
    x = torch.randn(16, 8, 96, 96).to(memory_format=layout)
    found = advice_on(torch.no_grad()(lambda: model(x)))
    assert ("layout_conversions" in found) == (layout == torch.contiguous_format)


@pytest.mark.parametrize(
    ("units", "dtype", "size", "expected"),
    [
        (True, "float", 768, 6 * 10_000),
        (False, "float", 768, None),
        (None, "float", 768, None),
        (True, "c10::BFloat16", 768, None),
        (True, "float", 64, None),
    ],
)
def test_bfloat16_is_advised_only_on_a_cpu_that_has_it(
    tmp_path, advice, units, dtype, size, expected
):
    builder = host_trace([("aten::mm", 20_000, tensors([size] * 2, [size] * 2, dtype=dtype))])
    found = advice(run_folder(tmp_path / "run", builder, cpu_bfloat16=units)).get("float32_matmuls")
    assert (found and found.at_stake_us) == expected


@pytest.mark.parametrize(
    ("units", "dtype", "rows", "time", "expected"),
    [
        (False, "c10::BFloat16", 1000, 2_000_000, True),
        (False, "c10::Half", 1000, 2_000_000, True),
        # 2 GFLOP in 100 ms may be as fast as this CPU's float32.
        (False, "c10::BFloat16", 1000, 100_000, False),
        (False, "c10::BFloat16", 1, 2_000_000, False),
        (False, "float", 1000, 2_000_000, False),
        (True, "c10::BFloat16", 1000, 2_000_000, False),
        (True, "c10::Half", 1000, 2_000_000, False),
        (None, "c10::BFloat16", 1000, 2_000_000, False),
    ],
)
def test_float32_is_advised_where_16_bits_are_emulated_and_slow(
    tmp_path, advice, units, dtype, rows, time, expected
):
    builder = host_trace([("aten::mm", time, tensors([rows, 1000], [1000, 1000], dtype=dtype))])
    own, other = ("cpu_float16", "cpu_bfloat16")[:: 1 if "Half" in dtype else -1]
    found = advice(run_folder(tmp_path / "run", builder, **{own: units, other: not units}))
    assert ("emulated_precision" in found) == expected
    assert not expected or 0.9 < found["emulated_precision"].at_stake_us / (6 * time) < 1


@pytest.mark.parametrize("groups", [1, 96])
def test_a_grouped_convolution_is_slow_in_float32_too(tmp_path, advice, groups):
    shapes = [4, 96, 28, 28], [96, 96 // groups, 7, 7], *[[]] * 7
    values = ["", "", "", "[1, 1]", "[3, 3]", "[1, 1]", "False", "[0, 0]", str(groups)]
    args = tensors(*shapes, dtype="c10::BFloat16") | {"Concrete Inputs": values}
    builder = host_trace([("aten::convolution", 2_000_000, args)])
    found = advice(run_folder(tmp_path / "run", builder, cpu_bfloat16=False))
    assert ("emulated_precision" in found) == (groups == 1)


def on_device(folder, product, kernel, dtype=None, *, host_time=10):
    """Ten kernels of 1 ms, each launched by an operator that takes ``host_time``."""
    builder = TraceBuilder(deviceProperties=[{"id": 0, "name": product}])
    for number in range(10):
        at = number * host_time
        builder.op(
            "aten::mm", at, host_time, args=dtype and tensors(*[[2048] * 2] * 2, dtype=dtype)
        )
        builder.kernel(kernel, 5 + number * max(host_time, 1000), 1000, launched=at + 1)
    end = max(10 * host_time + 5, 10_010)
    builder.runtime("cudaDeviceSynchronize", 10 * host_time, end - 10 * host_time)
    return builder.step(1, 0, end).load(folder)


@pytest.mark.parametrize(
    ("product", "kernel", "dtype", "code", "at_stake", "words"),
    [
        (A100, "ampere_sgemm_128x64_nn", "float", "float32_matmuls", 9375, "allow TF32"),
        (A100, "ampere_sgemm_128x64_nn", None, "float32_matmuls", 5000, "bfloat16"),
        (A100, "cutlass_80_tensorop_s1688gemm_256x64", "float", "float32_matmuls", 5000, "16). `"),
        (A100, "cutlass_tensorop_s1688fprop_optimized_tf32", None, "float32_matmuls", 5000, "16)"),
        ("Tesla T4", "volta_sgemm_128x64_nn", None, "float32_matmuls", 5000, "GradScaler"),
        (A100, "cutlass_80_tensorop_d884gemm_64x64", None, "float64", 5000, ".float()"),
        ("NVIDIA GeForce RTX 4090", "gemm", "double", "float64", 9000, ".float()"),
        (A100, "cudnn::ops::nchwToNhwcKernel<half>()", None, "layout_conversions", 10_000, "last"),
    ],
)
def test_a_devices_kernels(tmp_path, advice, product, kernel, dtype, code, at_stake, words):
    [found] = advice(on_device(tmp_path, product, kernel, dtype)).values()
    assert (found.code, found.at_stake_us) == (code, pytest.approx(at_stake, rel=0.02))
    assert words in found.advice
    assert found.place.name == kernel


@pytest.mark.parametrize(
    ("product", "kernel", "dtype", "host_time"),
    [
        (A100, "ampere_bf16_s16816gemm_bf16_128x128", "c10::BFloat16", 10),
        ("Tesla T4", "turing_fp16_s1688gemm_fp16_128x128", None, 10),
        ("NVIDIA GeForce GTX 1080", "maxwell_sgemm_128x64_nn", "float", 10),
        (A100, "ampere_sgemm_128x64_nn", "float", 2000),
        ("Tesla T4", "volta_fp16_sgemm_fp16_128x32_nn", "c10::Half", 10),
        ("Tesla T4", "volta_fp16_scudnn_fp16_128x64_relu_interior_nn_v1", None, 10),
        (A100, "void implicit_convolve_sgemm<__nv_bfloat16, __nv_bfloat16, 1024>()", None, 10),
        (A100, "groupedgemm_kernel", None, 10),
    ],
)
def test_nothing_is_advised_that_would_gain_nothing(
    tmp_path, advice, product, kernel, dtype, host_time
):
    assert advice(on_device(tmp_path, product, kernel, dtype, host_time=host_time)) == {}


def test_the_public_traces_get_only_the_advice_that_their_kernels_bear_out(corpus, advice):
    paths = [*corpus.glob("*.json.gz"), *corpus.glob("*/rank0.json.gz")]
    assert {path.name: set(found) for path in paths if (found := advice(path))} == {
        "cuda-v100-ns-epoch-timestamps.json.gz": {"float32_matmuls"},
        "rocm-mi210-gpu-only.json.gz": {"layout_conversions"},
    }
