"""What each process of a rehearsal hands back to ``opscope check``."""

import msgspec

ERROR = "error"
WARNING = "warning"


class Fault(msgspec.Struct, kw_only=True):
    """Something that would fail or be slow on the target, at one line."""

    severity: str
    kind: str
    file: str | None
    line: int | None
    message: str
    fix: str
    #: The library's ``file:line``, where it happened inside a library.
    via: str | None = None
    count: int = 1


class Rehearsed(msgspec.Struct, kw_only=True):
    """One process that imported torch."""

    faults: list[Fault] = []
    steps: int = 0
    step_on: str | None = None
    used_target: bool = False
    #: We ended it, after enough steps.
    stopped: bool = False
    #: The exception that ended it or one of its threads, and when, in seconds since the epoch.
    crash: Fault | None = None
    crashed_at: float = 0.0
