"""Finding the cases in a user's file."""

import sys
import traceback
import types
from pathlib import Path

from opscope.bench.cases import Case
from opscope.model.errors import OpscopeError

_MODULE_NAME = "__opscope_bench__"


def load_cases(path: Path) -> list[Case]:
    """Run the file as a module that can import its neighbours, and list its cases in order."""
    module = sys.modules[_MODULE_NAME] = types.ModuleType(_MODULE_NAME)
    module.__file__ = filename = str(path.resolve())
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [str(path)]
    try:
        exec(compile(path.read_bytes(), filename, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == filename]
        place = f"{path}:{lines[-1]}" if lines else path
        raise OpscopeError(f"Cannot load {place}: {type(error).__name__}: {error}") from error
    cases = list(dict.fromkeys(v for v in vars(module).values() if isinstance(v, Case)))
    if not cases:
        raise OpscopeError(
            f"{path} has no cases. Put @opscope.benchmark_case on a function that takes "
            "`device` and returns the function to time."
        )
    return cases
