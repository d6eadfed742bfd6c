"""What ``opscope devices`` lists."""

from __future__ import annotations

from typing import Any

import torch

from opscope.devices.choose import best_device, present_devices, why_missing
from opscope.devices.table import accelerator_kinds, kind_of


def describe_devices() -> list[dict[str, Any]]:
    """One row for each device here, then one for each type of accelerator that is missing."""
    best = kind_of(best_device()).device()
    rows = [_describe(device) | {"best": device == best} for device in present_devices()]
    for kind in accelerator_kinds():
        if kind.count() == 0:
            cause, reason = why_missing(kind)
            rows.append({"device": kind.type, "available": False, "cause": cause, "reason": reason})
    return rows


def _describe(device: torch.device) -> dict[str, Any]:
    kind = kind_of(device)
    row: dict[str, Any] = {
        "device": str(device),
        "available": True,
        "profilable": kind.activity is not None,
    }
    if kind.activity is None:
        row["reason"] = f"torch's profiler cannot trace {kind.label}; only host time is recorded"
    try:
        row |= {"name": kind.name(device), "memory_bytes": kind.memory_bytes(device)}
    except RuntimeError as error:
        row |= {"cause": "not_responding", "reason": str(error).strip().partition("\n")[0]}
    return row
