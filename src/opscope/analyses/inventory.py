"""The devices of this machine, and why others are missing."""

from collections.abc import Iterable, Mapping
from typing import Any

from opscope.model.report import Column, Report, Table
from opscope.model.units import Unit

TORCH_VERSION = Column("torch_version", "torch", Unit.TEXT, "The installed build of torch.")
BEST_DEVICE = Column("best_device", "Best device", Unit.TEXT, "The device that auto means here.")

DEVICE = Column("device", "Device", Unit.TEXT, "The device, as torch spells it.")
AVAILABLE = Column("available", "Here", Unit.FLAG, "Whether this process can use it.")
NAME = Column("name", "Name", Unit.TEXT, "The product name.")
MEMORY = Column("memory_bytes", "Memory", Unit.BYTES, "All of its memory, used or not.")
PROFILABLE = Column(
    "profilable", "Profiling", Unit.FLAG, "Whether this build of torch can trace its work."
)
CAUSE = Column(
    "cause",
    "Cause",
    Unit.TEXT,
    "Why it cannot be used: not_built, hidden, no_driver or not_responding.",
    data_only=True,
)
REASON = Column("reason", "Why not", Unit.TEXT, "Why it cannot be used or profiled, in words.")


def inventory_report(rows: Iterable[Mapping[str, Any]], torch_version: str) -> Report:
    """The report of ``opscope devices``, from one mapping per device."""
    listed = list(rows)
    columns = [DEVICE, AVAILABLE, NAME, MEMORY, PROFILABLE, CAUSE, REASON]
    return Report(
        "Devices",
        totals={
            TORCH_VERSION: torch_version,
            BEST_DEVICE: next(row["device"] for row in listed if row.get("best")),
        },
        tables=[Table.from_rows("devices", "Devices", columns, listed, default_limit=None)],
    )
