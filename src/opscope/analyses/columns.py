"""Columns that several analyses share."""

from dataclasses import replace

from opscope.model.report import Column
from opscope.model.units import Unit

CALLS = Column("calls", "Calls", Unit.COUNT, "How many times it ran.")
STEPS = Column("steps", "Steps", Unit.COUNT, "The recorded steps that the figures cover.")
DEVICE = Column("device", "Device", Unit.TEXT, "The device, as torch spells it.")
FILE = Column("file", "File", Unit.PATH, "The source file.")
LINE = Column("line", "Line", Unit.INDEX, "The line in that file.")
DEVICE_TIME = Column(
    "device_us",
    "{device} time",
    Unit.MICROSECONDS,
    "The summed durations of kernels, copies and memsets. Streams that overlap each count.",
)


def steps_total(count: int) -> dict[Column, int]:
    """The total ``steps``. People are not shown a 0, which would read like a fault."""
    return {replace(STEPS, data_only=not count): count}
