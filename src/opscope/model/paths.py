"""Spelling the path of a script's file."""

import os
from contextlib import suppress
from os.path import normpath
from pathlib import Path


def spell_place(file: str | None, line: int | None) -> str | None:
    """``file:line`` for a person: from the working folder, if the file is inside it."""
    if not file:
        return None
    file = normpath(file)
    with suppress(OSError):  # The script may have removed the folder.
        file = file.removeprefix(f"{Path.cwd()}{os.sep}")
    return file if line is None else f"{file}:{line}"
