"""The operator table of one call."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opscope.analyses.ops import ops
from opscope.capture.profiler import profile
from opscope.devices.table import kind_of
from opscope.model.report import Report
from opscope.readers.load import load


def profile_operators(call: Callable[[], Any], device: torch.device) -> Report:
    """Profile one call, after another that takes the profiler's own start-up."""
    kind = kind_of(device)
    activities = [torch.profiler.ProfilerActivity.CPU, *filter(None, [kind.activity])]
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
    with profile(activities=set(activities), schedule=schedule) as profiler:
        for _ in range(2):
            call()
            kind.synchronize(device)
            profiler.step()
    with tempfile.TemporaryDirectory(prefix="opscope-") as folder:
        path = Path(folder) / "call.json"
        profiler.export_chrome_trace(path)
        return ops(load(path))
