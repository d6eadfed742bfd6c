"""Finding the traces among what a user names, and which rank each is from."""

import os
import re
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from opscope.model.errors import TraceError
from opscope.model.run import RUN_FILE

PathArgument = str | os.PathLike[str]
STANDARD_INPUT = Path("-")

_TRACE_NAME = re.compile(
    r"(?i)(trace|rank|worker).*\.json(\.gz|\.zst|\.zstd)?(\.tmp)?$|\.json\.(gz|zst)$"
)
_RANK_IN_NAME = re.compile(r"(?i)(?<![a-z])rank[-_]?(\d{1,7})(?!\d)")
_RANK_IN_HEADER = re.compile(
    rb'"distributedInfo"\s*:\s*\{(?:[^{}]|\{[^{}]*\})*?"rank"\s*:\s*"?(\d{1,9})\b'
)
_STARTS_LIKE_A_TRACE = re.compile(
    rb'(?s)"traceEvents"\s*:|\A\s*\[.{0,4096}?"ph"\s*:|"deviceProperties"\s*:'
)
_HEAD_BYTES = 1 << 20
_DEEPEST_FOLDER = 3


def as_paths(paths: PathArgument | Iterable[PathArgument]) -> list[Path]:
    """One path or several, as a list."""
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))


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


def rank_in_name(path: Path) -> int | None:
    """The rank in a name such as ``rank3.json``."""
    match = _RANK_IN_NAME.search(path.name)
    return int(match[1]) if match else None


def peek_rank(path: Path) -> int | None:
    """A file's rank without decoding its events; the header may also follow them."""
    if path.is_file() and (match := _RANK_IN_HEADER.search(_head(path))):
        return int(match[1])
    if path.is_file() and (match := _RANK_IN_HEADER.search(_head(path, and_tail=True))):
        return int(match[1])
    return rank_in_name(path)


def _traces_under(folder: Path) -> list[Path]:
    """The traces of the shallowest level that has any: some tools give each rank a folder."""
    level = [folder]
    for _ in range(_DEEPEST_FOLDER):
        entries = [e for each in level for e in each.iterdir() if not e.name.startswith(".")]
        entries.sort(key=_natural_order)
        if traces := [entry for entry in entries if entry.is_file() and _is_trace(entry)]:
            return traces
        level = [entry for entry in entries if entry.is_dir() and os.access(entry, os.R_OK)]
        if len(runs := [each for each in level if (each / RUN_FILE).is_file()]) > 1:
            raise TraceError(f"{folder} holds {len(runs)} runs. Name one, such as {runs[-1]}.")
    if (folder / RUN_FILE).is_file():
        raise TraceError(f"The run in {folder} recorded no trace. Its {RUN_FILE} may say why.")
    raise TraceError(f"{folder} holds no trace. Record one with `opscope run`.")


def _is_trace(path: Path) -> bool:
    """By content; but a file that is named like a trace and is broken must not go unmentioned."""
    from opscope.readers.foreign import foreign_json

    head = _head(path)
    if head.lstrip()[:1] in (b"{", b"[") and _STARTS_LIKE_A_TRACE.search(head):
        return True
    whole_json = head.rstrip()[-1:] in (b"}", b"]") and len(head) < _HEAD_BYTES
    return bool(_TRACE_NAME.search(path.name)) and not whole_json and not foreign_json(head)


def _head(path: Path, *, and_tail: bool = False) -> bytes:
    """The start of a file's text, or its end; empty if it cannot be read."""
    from opscope.readers.blocks import read_blocks
    from opscope.readers.damage import Damage

    text = b""
    try:
        with path.open("rb") as file, closing(read_blocks(file, Damage())) as blocks:
            for block in blocks:
                text = text[-_HEAD_BYTES:] + block
                if len(text) >= _HEAD_BYTES and not and_tail:
                    break
    except (OSError, TraceError):
        return b""
    return text


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(24) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]
