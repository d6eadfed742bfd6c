"""What a value in a report measures. Renderers choose its spelling from this alone."""

from enum import Enum


class Unit(Enum):
    """The unit of a column or total."""

    NAME = "name"  # An operator, kernel or module; may be shortened to fit.
    PATH = "path"  # A file; its end matters most.
    CODE = "code"  # Source text, shapes or a stack.
    TEXT = "text"  # Prose or a single word; wrapped, never shortened.
    INDEX = "index"  # A line, rank or step number: no separators, never summed.
    COUNT = "count"
    MICROSECONDS = "us"
    BYTES = "bytes"
    PERCENT = "percent"  # 0 to 100.
    RATIO = "ratio"
    NUMBER = "number"
    FLOPS = "flops"
    FLOPS_PER_SECOND = "flop/s"
    BYTES_PER_SECOND = "bytes/s"
    PER_SECOND = "1/s"
    FLAG = "flag"


def microseconds(nanoseconds: float) -> float:
    """Convert the model's unit to the reports'."""
    return float(nanoseconds) / 1000


def spell_time(us: float) -> str:
    """Write microseconds for a person, in the largest unit that keeps a whole part."""
    return _scaled(us, 1000, ("us", "ms", "s"))


def spell_bytes(count: float) -> str:
    """Write a size for a person, in binary units."""
    if abs(count) < 1024:
        return f"{count:.0f} B"
    return _scaled(count / 1024, 1024, ("KiB", "MiB", "GiB", "TiB"))


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if abs(round(value, 2)) < step:
            return f"{value:.2f} {unit}"
        value /= step
    return f"{value:.2f} {units[-1]}"


def counted(count: int, singular: str, plural: str | None = None) -> str:
    """Write a count with its noun: "1 kernel", "1,024 kernels"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
