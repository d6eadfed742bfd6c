"""``run.json``: what a run folder says about the traces in it.

This is a stored format. Fields may be added with defaults; any other change needs a new
``RUN_FORMAT`` and a migration in ``read_run``.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from opscope.model.compile_log import CompileLog
from opscope.model.errors import TraceError
from opscope.model.files import atomic_file
from opscope.model.history import StepHistory
from opscope.model.redirects import Redirect
from opscope.model.report import Notice

RUN_FILE = "run.json"
RUN_FORMAT = 1


class StepTime(msgspec.Struct, array_like=True):
    """The wall time of one step, without the time that opscope took between steps."""

    number: int
    wall_ns: int
    #: ``warmup`` (the first steps, or the profiler warming up), ``recorded`` or ``unprofiled``.
    phase: str


class ProcessRecord(msgspec.Struct, kw_only=True):
    """One process that trained or ran a model."""

    pid: int
    rank: int | None = None
    world_size: int | None = None
    python_version: str = ""
    torch_version: str = ""
    #: As torch spells it, such as ``cuda:0``.
    device: str = "cpu"
    device_name: str | None = None
    threads: int | None = None
    #: Whether the CPU multiplies each type in hardware; None in older records.
    cpu_bfloat16: bool | None = None
    cpu_float16: bool | None = None
    #: The boundary between steps, or None where none was found.
    step_on: str | None = None
    #: File names within the folder, one per recorded window.
    traces: list[str] = []
    #: Steps seen. In a run without a ``history``, counting ended once enough were timed.
    step_count: int = 0
    #: Of a long job, only the earliest steps.
    steps: list[StepTime] = []
    #: Every step. Runs that opscope 0.1.0 stored have none.
    history: StepHistory | None = None
    redirects: list[Redirect] = []
    warnings: list[Notice] = []
    #: All that ``torch.compile`` did until the process ended.
    compile_log: CompileLog | None = None
    #: What opscope decided and why, and the tracebacks of its own faults, for a bug report.
    decisions: list[str] = []
    tracebacks: list[str] = []


class RunRecord(msgspec.Struct, kw_only=True):
    """One ``opscope run``."""

    format: int = RUN_FORMAT
    opscope_version: str = ""
    started: str = ""
    command: list[str] = []
    directory: str = ""
    options: dict[str, Any] = {}
    #: None while the command runs.
    exit_status: int | None = None
    processes: list[ProcessRecord] = []


class _Versioned(msgspec.Struct):
    format: int


class _Schedule(msgspec.Struct):
    skip_first: int = 0


class _Options(msgspec.Struct):
    """The options that an analysis of a stored run relies on."""

    schedule: _Schedule | None = None


def read_run(folder: Path) -> RunRecord | None:
    """The folder's record, or None where it is not one of our run folders."""
    path = folder / RUN_FILE
    if not path.is_file():
        return None
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(content, type=_Versioned).format
        if version <= RUN_FORMAT:
            run = msgspec.json.decode(content, type=RunRecord)
            msgspec.convert(run.options, _Options)
            return run
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise TraceError(f"{path} cannot be read as a run record ({error}).") from error
    raise TraceError(f"{path} has format {version}, from a newer opscope. Upgrade to read it.")


def write_run(folder: Path, run: RunRecord) -> None:
    """Replace the folder's record in one step."""
    with atomic_file(folder / RUN_FILE) as file:
        file.write(encode_record(run) + b"\n")


def encode_record(record: msgspec.Struct) -> bytes:
    """JSON for a record, in which an argument or path that is not Unicode is spelled out."""
    try:
        return msgspec.json.encode(record)
    except UnicodeEncodeError:
        return msgspec.json.encode(_unicode_only(msgspec.to_builtins(record)))


def _unicode_only(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: _unicode_only(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_unicode_only(item) for item in value]
    return value
