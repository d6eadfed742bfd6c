"""Writing numbers, lists and source locations for a person."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def format_time(us: float) -> str:
    """Write microseconds in the largest unit that keeps a whole part: "1.50 ms"."""
    return format_scaled(us, ("us", "ms", "s"))


def format_ns(nanoseconds: float) -> str:
    """``format_time`` for a trace's nanoseconds."""
    return format_time(nanoseconds / 1000)


def format_bytes(count: float) -> str:
    """Write a size in binary units: "1.50 MiB"."""
    if abs(count) < 1024:
        return f"{count:.0f} B"
    return format_scaled(count / 1024, ("KiB", "MiB", "GiB", "TiB"), step=1024)


def format_scaled(value: float, units: Iterable[str], step: int = 1000) -> str:
    """Write a value given in the first of ``units``, each of which is ``step`` times the last."""
    *smaller, largest = units
    for unit in smaller:
        if abs(round(value, 2)) < step:
            return f"{value:.2f} {unit}"
        value /= step
    return f"{value:.2f} {largest}"


def counted(count: int, singular: str, plural: str | None = None) -> str:
    """Write a count with its noun: "1 kernel", "1,024 kernels"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def clipped(text: str, most: int = 60) -> str:
    """Text that is short enough for a sentence."""
    return text if len(text) <= most else f"{text[: most - 3]}..."


def format_list(items: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """Write the first ``most`` items and count the rest: "a, b and 3 more"."""
    words = list(map(str, items))
    more = f" and {len(words) - most:,} more" if len(words) > most else ""
    return separator.join(words[:most]) + more


def format_ranges(numbers: Iterable[int], most: int | None = 32, separator: str = ", ") -> str:
    """Write whole numbers in order, as at most ``most`` ranges: "0-2, 7"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    ranges = [first if first == last else f"{first}-{last}" for first, last in runs]
    return format_list(ranges, most or len(ranges), separator)


def format_location(file: str | None, line: int | None) -> str | None:
    """Write ``file:line``, relative to the working folder if the file is inside it."""
    if not file:
        return None
    file = os.path.normpath(file)
    with suppress(OSError):  # The script may have removed the working folder.
        file = file.removeprefix(f"{Path.cwd()}{os.sep}")
    return file if line is None else f"{file}:{line}"
