"""Bounds on what we will read, so that a broken or hostile file is refused instead of endured."""

import os
from dataclasses import dataclass

from opscope.model.errors import TraceError, UsageError


@dataclass(frozen=True)
class Limit:
    """One bound, which an environment variable can move."""

    variable: str
    default: int
    what: str

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable, "").strip()
        if not text:
            return self.default
        if not text.isdecimal() or int(text) == 0:
            raise UsageError(f"{self.variable} must be a whole number above 0, not {text!r}.")
        return int(text)

    def check(self, amount: int) -> None:
        """Refuse the file if ``amount`` is past the limit."""
        if amount > self.value:
            raise TraceError(
                f"is past the limit of {self.value:,} {self.what}. "
                f"If the file is sound, raise the limit with {self.variable}."
            )


EVENT_BYTES = Limit("OPSCOPE_MAX_EVENT_BYTES", 64 << 20, "bytes for one event or for the header")
JSON_DEPTH = Limit("OPSCOPE_MAX_DEPTH", 2000, "levels of JSON nesting")
TRACE_BYTES = Limit("OPSCOPE_MAX_TRACE_BYTES", 64 << 30, "bytes after decompression")
CACHE_BYTES = Limit("OPSCOPE_MAX_CACHE_BYTES", 4 << 30, "bytes of cached columns")
