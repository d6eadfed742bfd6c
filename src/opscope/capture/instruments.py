"""Extras that run while the profiler records, such as module labels.

Whatever an instrument writes into the trace is named with ``LABEL_PREFIX``, and makes no row.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from opscope.model.report import Notice

LABEL_PREFIX = "opscope::"


class Instrument(Protocol):
    """Lives for one recorded window, and is driven from the thread that runs the profiler."""

    def start(self) -> None:
        """Called just after recording starts."""

    def stop(self) -> None:
        """Called just before recording stops, also when ``start`` failed half-way."""

    def metadata(self) -> dict[str, Any]:
        """Called after ``stop``: JSON values for the trace header's ``opscope`` object."""


def instruments_for(*, stacks: bool, memory: bool) -> list[Callable[[], Instrument]]:
    """What makes each instrument that these options call for, in starting order."""
    return []


class Instruments:
    """The instruments of one window. A fault in one costs a warning, never the recording."""

    def __init__(self, makers: Iterable[Callable[[], Instrument]]) -> None:
        self.warnings: list[Notice] = []
        self.metadata: dict[str, Any] = {}
        self._makers = list(makers)
        self._running: list[Instrument] = []

    def start(self) -> None:
        """Make and start each instrument."""
        for make in self._makers:
            with self._guard(make):
                self._running.append(make())
                self._running[-1].start()

    def stop(self) -> None:
        """Stop each instrument, last first, and gather its metadata."""
        while self._running:
            instrument = self._running.pop()
            with self._guard(type(instrument)):
                instrument.stop()
                self.metadata.update(instrument.metadata())

    @contextmanager
    def _guard(self, maker: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name = getattr(maker, "__name__", repr(maker))
            message = (
                f"opscope's {name} failed ({error!r}), so the trace lacks what it adds. "
                "Operator times are not affected."
            )
            self.warnings.append(Notice("instrument_failed", message))
