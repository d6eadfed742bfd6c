"""Finding the traces among what a user names, and which rank each is from."""

import os
import re
import shlex
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from opscope.model.errors import TraceError
from opscope.model.failure import FAILURE_FILES
from opscope.model.run import RUN_FILE, ProcessRecord, RunRecord, read_run

PathArgument = str | os.PathLike[str]
STANDARD_INPUT = Path("-")
#: How our Perfetto exports begin.
EXPORT_MARK = b'{"exportedBy":"opscope",'

_TRACE_NAME = re.compile(
    r"(?i)(trace|rank|worker).*\.json(\.gz|\.zst|\.zstd)?(\.tmp)?$|\.json\.(gz|zst)$"
)
_RANK_IN_NAME = re.compile(r"(?i)(?<![a-z])rank[-_]?(\d{1,7})(?!\d)")
_RANK_IN_HEADER = re.compile(
    rb'"distributedInfo"\s*:\s*\{(?:[^{}]|\{[^{}]*\})*?"rank"\s*:\s*'
    rb'"?(\d{1,9}(?:\.\d+)?(?:[eE]\+?0?\d)?)\b'
)
_STARTS_LIKE_A_TRACE = re.compile(
    rb'(?s)"traceEvents"\s*:|\A\s*\[.{0,4096}?"ph"\s*:|"deviceProperties"\s*:'
)
_STARTS_LIKE_A_SNAPSHOT = re.compile(
    rb'\x80[\x02-\x05]|\s*\{\s*"(segments|device_traces|allocator_settings)"\s*:'
)
# The oldest protocols have no mark of their own.
_STARTS_LIKE_AN_OLD_PICKLE = re.compile(rb"\(|[}\]]q|c[\w.]+\n")
_HEAD_BYTES = 1 << 20
_DEEPEST_FOLDER = 3
_FILES_REMEMBERED = 4096

#: Changes with a file, so that what was seen in it can be remembered.
_State = tuple[int, ...]


class _Sniff(NamedTuple):
    """What the start of a file shows."""

    is_trace: bool
    rank: int | None
    #: Whether there is more text after the start.
    goes_on: bool
    is_export: bool = False


def as_paths(paths: PathArgument | Iterable[PathArgument]) -> list[Path]:
    """One path or several, as a list."""
    try:
        return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))
    except TypeError:
        raise TypeError(
            f"Expected a path or several, not {type(paths).__name__}. "
            "To use a trace or a profiler, pass it to an analysis, as in opscope.ops(profiler)."
        ) from None


def find_trace_files(paths: PathArgument | Iterable[PathArgument]) -> list[Path]:
    """Named files as they are, and each folder's traces in natural order, without repeats."""
    found: dict[str, Path] = {}
    for path in as_paths(paths):
        try:
            if path != STANDARD_INPUT:
                path.stat()
            files = _traces_under(path) if path != STANDARD_INPUT and path.is_dir() else [path]
        except FileNotFoundError:
            raise TraceError(f"{path} does not exist. Name a trace file or a run folder.") from None
        except OSError as error:
            raise TraceError(f"{path} cannot be read: {error.strerror}.") from None
        for file in files:
            found.setdefault(os.path.realpath(file), file)
    if not found:
        raise TraceError("No trace was named. Name a trace file or a run folder.")
    return list(found.values())


def is_snapshot(path: Path) -> bool:
    """Whether a file is a pickle, or an allocator's snapshot in JSON, by its first bytes."""
    if not os.path.isfile(path):  # noqa: PTH113, since this form never raises.
        return False
    head = _head(path)
    if plain_name(path.name).endswith((".pickle", ".pkl")) and _STARTS_LIKE_AN_OLD_PICKLE.match(
        head
    ):
        return True
    return bool(_STARTS_LIKE_A_SNAPSHOT.match(head))


def failed_before_a_trace(path: Path) -> bool:
    """Whether this is the folder of a run that ran out of memory, and saved no trace."""
    with suppress(OSError):
        return path.is_dir() and any(path.glob(FAILURE_FILES)) and not recorded_in(path)
    return False


def rank_in_name(path: Path) -> int | None:
    """The rank in a name such as ``rank3.json``."""
    match = _RANK_IN_NAME.search(path.name)
    return int(match[1]) if match else None


def peek_rank(path: Path, *, to_the_end: bool = True) -> int | None:
    """A file's rank without decoding its events; the header may also follow them."""
    if path == STANDARD_INPUT or not path.is_file():
        return rank_in_name(path)
    state = _state(path)
    rank = _rank_in_header(path, state) if to_the_end else _sniff(path, state).rank
    return rank_in_name(path) if rank is None else rank


def plain_name(name: str) -> str:
    """A file's name whether or not it has been unpacked, or packed in another way."""
    return re.sub(r"(\.(gz|zst|zstd))+$", "", name)


def processes_by_file(run: RunRecord | None) -> dict[str, ProcessRecord]:
    """The process that recorded each of a run's traces, by the trace's plain name."""
    processes = run.processes if run else ()
    return {plain_name(name): process for process in processes for name in process.traces}


def recorded_in(folder: Path) -> dict[str, ProcessRecord]:
    """``processes_by_file`` for a folder, which need not have a readable record."""
    with suppress(TraceError):
        return processes_by_file(read_run(folder))
    return {}


def _traces_under(folder: Path) -> list[Path]:
    """The traces of the shallowest level that has any: some tools give each rank a folder."""
    level = [folder]
    for _ in range(_DEEPEST_FOLDER):
        entries = [e for each in level for e in each.iterdir() if not e.name.startswith(".")]
        entries.sort(key=_natural_order)
        if traces := [entry for entry in entries if entry.is_file() and _is_trace(entry)]:
            return _run_first(traces)
        level = [entry for entry in entries if entry.is_dir() and os.access(entry, os.R_OK)]
        if len(runs := [each for each in level if (each / RUN_FILE).is_file()]) > 1:
            raise TraceError(f"{folder} holds {len(runs)} runs. Name one, such as {runs[-1]}.")
    if any(folder.glob(FAILURE_FILES)):
        raise TraceError(
            f"The run in {folder} ran out of memory before it saved a trace. "
            f"To see why, run: opscope memory {shlex.quote(str(folder))}"
        )
    if pickles := sorted(folder.glob("*.pickle*"), key=_natural_order):
        raise TraceError(
            f"{folder} holds no trace. If it holds memory snapshots, name one: "
            f"opscope memory {shlex.quote(str(pickles[0]))}"
        )
    if (folder / RUN_FILE).is_file():
        raise TraceError(f"The run in {folder} recorded no trace. Its {RUN_FILE} may say why.")
    raise TraceError(f"{folder} holds no trace. Record one with `opscope run`.")


def _run_first(traces: list[Path]) -> list[Path]:
    """A run's own traces, each once, and then any others but the exports made of them."""
    recorded = {folder: recorded_in(folder) for folder in {path.parent for path in traces}}
    own: dict[Path, Path] = {}
    others = []
    for path in traces:
        if (name := plain_name(path.name)) in recorded[path.parent]:
            own.setdefault(path.with_name(name), path)
        else:
            others.append(path)
    if not own:
        return traces
    return [*own.values(), *(path for path in others if not _sniff(path, _state(path)).is_export)]


def _is_trace(path: Path) -> bool:
    return _sniff(path, _state(path)).is_trace


def _state(path: Path) -> _State:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(_FILES_REMEMBERED)
def _sniff(path: Path, _: _State) -> _Sniff:
    """By content; but a file that is named like a trace and is broken must not go unmentioned."""
    from opscope.readers.files.foreign import foreign_json

    head = _head(path)
    goes_on = len(head) >= _HEAD_BYTES
    if head.lstrip()[:1] in (b"{", b"[") and _STARTS_LIKE_A_TRACE.search(head):
        return _Sniff(True, _rank_in(head), goes_on, head.startswith(EXPORT_MARK))
    whole_json = head.rstrip()[-1:] in (b"}", b"]") and not goes_on
    is_trace = bool(_TRACE_NAME.search(path.name)) and not whole_json and not foreign_json(head)
    return _Sniff(is_trace, None, goes_on)


@lru_cache(_FILES_REMEMBERED)
def _rank_in_header(path: Path, state: _State) -> int | None:
    sniff = _sniff(path, state)
    if sniff.rank is None and sniff.goes_on:
        return _rank_in(_head(path, and_tail=True))
    return sniff.rank


def _rank_in(text: bytes) -> int | None:
    match = _RANK_IN_HEADER.search(text)
    return int(float(match[1])) if match else None


def _head(path: Path, *, and_tail: bool = False) -> bytes:
    """The start of a file's text, or its end; empty if it cannot be read."""
    from opscope.readers.files.decompress import read_blocks
    from opscope.readers.warnings import WarningLog

    text = b""
    try:
        with path.open("rb") as file, closing(read_blocks(file, WarningLog())) as blocks:
            for block in blocks:
                text = text[-_HEAD_BYTES:] + block
                if len(text) >= _HEAD_BYTES and not and_tail:
                    break
    except (OSError, TraceError):
        return b""
    return text


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(24) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]
