"""How each type of device is found, named, synchronised, timed, sized and profiled.

Nothing else in opscope asks whether a device is CUDA or XPU: it asks ``kind_of(device)``.
"""

from __future__ import annotations

import ctypes
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from opscope.torch_support.internals import has_device_context

#: As torch names them, and as Linux does.
_CPU_UNITS = {
    "bfloat16": {"amx_bf16", "avx512_bf16", "bf16"},
    "float16": {"amx_fp16", "avx512_fp16", "fp16_arith", "asimdhp"},
}


def _index(device: torch.device) -> int:
    return device.index if device.index is not None else kind_of(device).current_index()


def _property(device: torch.device, name: str) -> Any:
    read = getattr(kind_of(device).module, "get_device_properties", None)
    if read is None:
        return None
    properties = read(_index(device))
    return properties.get(name) if isinstance(properties, dict) else getattr(properties, name, None)


def _cpu_name(_: torch.device) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True, timeout=5).strip()
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine() or None


def cpu_multiplies(dtype: str) -> bool:
    """Whether this CPU has units for a 16-bit type. Others emulate it, slower than float32."""
    units = _CPU_UNITS[dtype]
    if hasattr(torch.cpu, "get_capabilities"):
        return any(map(torch.cpu.get_capabilities().get, units))
    with suppress(OSError):
        return not units.isdisjoint(Path("/proc/cpuinfo").read_text(errors="replace").split())
    return False


def _host_memory(_: torch.device) -> int | None:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return None


def _has_nvidia_driver() -> bool:
    """Loading the driver's library, unlike calling it, starts nothing."""
    for name in ("libnvidia-ml.so.1", "libcuda.so.1", "nvcuda.dll"):
        with suppress(OSError):
            return bool(ctypes.CDLL(name))
    return False


@dataclass(frozen=True)
class DeviceKind:
    """One type of device. The defaults suit an accelerator whose module is like torch.cuda."""

    #: As torch spells it: ``cuda`` covers ROCm too.
    type: str
    #: For people: CUDA, ROCm, XPU.
    label: str
    #: The member of ``ProfilerActivity`` that traces it.
    activity_name: str | None = None
    #: The ``torch.distributed`` backend for its tensors.
    collective_backend: str = "gloo"
    #: Variables that can hide its devices from a process.
    visibility_variables: tuple[str, ...] = ()
    #: What must be installed besides torch, for the message when no device is found.
    driver: str = "its driver"
    unsupported_dtypes: tuple[torch.dtype, ...] = ()
    is_built: Callable[[], bool] = lambda: True
    #: False only if no such device can be here. Asking must not wake the driver.
    has_driver: Callable[[], bool] = lambda: True
    read_name: Callable[[torch.device], str | None] = lambda device: _property(device, "name")
    read_memory: Callable[[torch.device], int | None] = lambda device: _property(
        device, "total_memory"
    )
    #: For a module without ``is_initialized``.
    read_in_use: Callable[[], bool] | None = None
    #: False where the module's functions take no device argument.
    indexed: bool = True
    has_timing_events: bool = True

    @property
    def is_accelerator(self) -> bool:
        """False for the CPU."""
        return self.type != "cpu"

    @property
    def module(self) -> Any:
        """``torch.cuda`` or its like."""
        return getattr(torch, self.type, None)

    def count(self) -> int:
        """How many this process can use."""
        if self.module is None or not self.module.is_available():
            return 0
        return int(self.module.device_count())

    def current_index(self) -> int:
        """The index that a device without one means."""
        if self.indexed and hasattr(self.module, "current_device"):
            return int(self.module.current_device())
        return 0

    def device(self, index: int | None = None) -> torch.device:
        """The device as a tensor on it would report it; the current one without an index."""
        if not self.is_accelerator:
            return torch.device("cpu")
        return torch.device(self.type, self.current_index() if index is None else index)

    def in_use(self) -> bool:
        """Whether this process has started the device. Asking does not start it."""
        if not self.is_accelerator:
            return True
        if not self.is_built():
            return False
        read = self.read_in_use or getattr(self.module, "is_initialized", None)
        return bool(read()) if read else self.count() > 0

    def used_devices(self) -> list[torch.device]:
        """Those that this process has worked on. Touching any other would take memory on it."""
        if not self.is_accelerator or not self.in_use():
            return []
        count = int(self.module.device_count()) if self.indexed else 1
        if count == 1:
            return [self.device(0)]
        return [self.device(index) for index in range(count) if self._was_used(index)]

    def _was_used(self, index: int) -> bool:
        if (known := has_device_context(self.type, index)) is not None:
            return known
        try:
            return bool(self.module.memory_reserved(index))
        except (AttributeError, RuntimeError):  # Its allocator keeps no statistics.
            return False

    @property
    def graph_class(self) -> Any:
        """``torch.cuda.CUDAGraph`` or its like, or None if there is none."""
        return getattr(self.module, f"{self.type.upper()}Graph", None) if self.is_built() else None

    def is_capturing(self) -> bool:
        """Whether this thread's work is going into a graph. A synchronise would then ruin it."""
        ask = getattr(self.module, "is_current_stream_capturing", None)
        try:
            return ask is not None and self.in_use() and bool(ask())
        except RuntimeError:  # A device that has failed answers no questions.
            return False

    def name(self, device: torch.device) -> str | None:
        """The product name. This starts the device."""
        return self.read_name(device)

    def memory_bytes(self, device: torch.device) -> int | None:
        """All of its memory. This starts the device."""
        return self.read_memory(device)

    def synchronize(self, device: torch.device | None = None) -> None:
        """Wait for everything queued on the device."""
        if not self.is_accelerator:
            return
        if self.indexed and device is not None:
            self.module.synchronize(device)
        else:
            self.module.synchronize()

    def timing_event(self) -> Any:
        """A new event with ``record()`` and ``elapsed_time(end)`` in ms; None: use the clock."""
        event = getattr(self.module, "Event", None)
        if not self.has_timing_events or event is None or not hasattr(event, "elapsed_time"):
            return None
        return event(enable_timing=True)

    @property
    def activity(self) -> ProfilerActivity | None:
        """What traces this device, or None if this torch cannot. Asking wakes the driver."""
        activity = getattr(ProfilerActivity, self.activity_name or "", None)
        return activity if activity in torch.profiler.supported_activities() else None


CPU = DeviceKind(
    "cpu",
    "CPU",
    "CPU",
    read_name=_cpu_name,
    read_memory=_host_memory,
    indexed=False,
    has_timing_events=False,
)

_ROCM = getattr(torch.version, "hip", None) is not None

_BUILT_IN = (
    DeviceKind(
        "cuda",
        "ROCm" if _ROCM else "CUDA",
        "CUDA",
        collective_backend="nccl",
        visibility_variables=(
            "CUDA_VISIBLE_DEVICES",
            *(("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES") if _ROCM else ()),
        ),
        driver="the amdgpu driver" if _ROCM else "the NVIDIA driver",
        is_built=lambda: bool(torch.backends.cuda.is_built()),
        # The CUDA build is pip's default, so many machines without a GPU have it.
        has_driver=lambda: _ROCM or _has_nvidia_driver(),
    ),
    DeviceKind(
        "xpu",
        "XPU",
        "XPU",
        collective_backend="xccl",
        visibility_variables=("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
        driver="Intel's GPU driver with Level Zero",
        is_built=lambda: getattr(torch.version, "xpu", None) is not None,
    ),
    DeviceKind(
        "mps",
        "MPS",
        driver="a macOS with Metal on Apple silicon",
        unsupported_dtypes=(torch.float64, torch.complex128),
        is_built=lambda: bool(torch.backends.mps.is_built()),
        read_name=_cpu_name,
        read_memory=lambda _: int(torch.mps.recommended_max_memory()),
        read_in_use=lambda: torch.mps.is_available() and torch.mps.current_allocated_memory() > 0,
        indexed=False,
        # Its events can give a short interval the wrong way round.
        has_timing_events=False,
    ),
)

#: The accelerators that scripts name and that opscope can retarget from and to.
COMMON_ACCELERATORS = tuple(kind.type for kind in _BUILT_IN)

_KINDS = {kind.type: kind for kind in (CPU, *_BUILT_IN)}
_OTHER_ACTIVITIES = {"mtia": "MTIA", "hpu": "HPU"}


def kind_of(device: torch.device | str) -> DeviceKind:
    """The row for a device or a type. A type that a plug-in adds gets the general row."""
    name = device.type if isinstance(device, torch.device) else device.partition(":")[0]
    if name not in _KINDS:
        _KINDS[name] = DeviceKind(
            name,
            name.upper(),
            _OTHER_ACTIVITIES.get(name, "PrivateUse1"),
            collective_backend=_registered_backend(name),
            is_built=lambda: hasattr(torch, name),
        )
    return _KINDS[name]


def _registered_backend(name: str) -> str:
    if not torch.distributed.is_available():
        return "gloo"
    return torch.distributed.Backend.default_device_backend_map.get(name, "gloo")


def accelerator_kinds() -> list[DeviceKind]:
    """CUDA, XPU and MPS, present or not, and whichever other this torch has; best first."""
    kinds = list(_BUILT_IN)
    own = torch.accelerator.current_accelerator()
    if own is not None and own.type not in COMMON_ACCELERATORS:
        kinds.insert(0, kind_of(own))
    return kinds


def devices_in_use() -> list[torch.device]:
    """The current device of each accelerator that this process has started."""
    return [kind.device() for kind in accelerator_kinds() if kind.in_use()]
