import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from opscope import OpscopeError
from opscope.pruning.backends import choose_backend
from tests.support.pruning import development_dependency


@pytest.fixture(autouse=True)
def triton(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return development_dependency("triton")


def test_the_kernels_pass_every_back_ends_tests_in_the_interpreter():
    tests = Path(__file__).with_name("test_lookups.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout


def test_the_cpu_is_refused_outside_the_interpreter():
    with pytest.raises(OpscopeError, match="needs an accelerator, or TRITON_INTERPRET=1"):
        choose_backend(torch.device("cpu"), "triton")


SM_90, GFX942 = ("cuda", 90, 32), ("hip", "gfx942", 64)


@pytest.mark.parametrize(
    ("target", "kernel", "launch", "index", "entry", "size"),
    [
        (SM_90, "check_offsets", "CHECK_LAUNCH", "i32", "i32", "i32"),
        (SM_90, "check_offsets", "CHECK_LAUNCH", "i64", "i64", "i64"),
        (SM_90, "lookup", "ARRAY_LAUNCH", "i32", "i32", "i32"),
        (SM_90, "lookup", "ARRAY_LAUNCH", "i64", "i32", "i64"),
        (SM_90, "lookup", "HASHMAP_LAUNCH", "i32", "i64", "i32"),
        (SM_90, "lookup", "HASHMAP_LAUNCH", "i64", "i64", "i64"),
        (GFX942, "lookup", "HASHMAP_LAUNCH", "i32", "i32", "i32"),
    ],
)
def test_the_kernels_compile_without_a_gpu(triton, target, kernel, launch, index, entry, size):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from opscope.pruning import triton_backend, triton_kernels

    function, constants = getattr(triton_kernels, kernel), dict(getattr(triton_backend, launch))
    options = {"num_warps": constants.pop("num_warps")}
    types = dict.fromkeys(["indices", "offsets", "out"], f"*{index}")
    types |= {"table": f"*{entry}", "table_offsets": "*i64", "fault": "*i32"}
    types |= dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, size) for name in function.arg_names}
    source = ASTSource(function, signature, constexprs=constants)
    compiled = triton.compile(source, target=GPUTarget(*target), options=options)
    assert compiled.asm["cubin" if target == SM_90 else "hsaco"].startswith(b"\x7fELF")
