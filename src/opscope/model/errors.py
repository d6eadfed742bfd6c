"""Faults that the user can mend, as opposed to bugs of ours."""

import importlib
from types import ModuleType


class OpscopeError(Exception):
    """Bad input or usage. The message gives the symptom, the likely cause and what to do next."""


class TraceError(OpscopeError):
    """A file cannot be read as a trace."""


class UsageError(OpscopeError, ValueError):
    """An argument has a value that cannot work."""


class MissingExtraError(OpscopeError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        top_level = module.partition(".")[0]
        raise MissingExtraError(
            f"{purpose} needs {top_level}, which is not installed. "
            f'Run: pip install "{package or top_level}"'
        ) from error
