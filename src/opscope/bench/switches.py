"""torch's process-wide switches, which one case must not leave set for the next."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: Any, name: str) -> _Switch:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _determinism() -> dict[str, bool]:
    return {
        "mode": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
    }


_SWITCHES: tuple[_Switch, ...] = (
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (_determinism, lambda state: torch.use_deterministic_algorithms(**state)),
    _attribute(torch.backends.mkldnn, "enabled"),
    *(
        _attribute(torch.backends.cudnn, name)
        for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
    ),
)


@contextmanager
def keeping_switches() -> Iterator[None]:
    """Put back, after the block, each switch that it changed."""
    before = []
    for read, write in _SWITCHES:
        # torch refuses to read a precision once its older and newer ways to set it are mixed.
        with suppress(RuntimeError):
            before.append((read, write, read()))
    try:
        yield
    finally:
        for read, write, value in before:
            # Setting some, even to what they are, has other effects.
            with suppress(RuntimeError):
                if read() != value:
                    write(value)
