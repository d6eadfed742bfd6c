"""One variant on one device: set up, verify, warm up, then time the contenders in turns."""

from __future__ import annotations

import math
import random
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from types import CoroutineType, GeneratorType
from typing import Any

import torch

from opscope.bench.agreement import Snapshot, difference, snapshot
from opscope.bench.cases import Variant, Workload, as_workload
from opscope.bench.machine import LoadMeter
from opscope.bench.placement import watch
from opscope.bench.stopwatch import Sample, Stopwatch, calls_to_fill
from opscope.model.errors import OpscopeError, UsageError
from opscope.model.report import Notice, Report

_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 10, 50, 200
# Far longer than reading a clock or waiting for an idle device.
_SHORTEST_SAMPLE_SECONDS = 1e-3
_WARM_UP_SHARE = 0.1
_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parents[1])


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to time. See :func:`opscope.benchmark`."""

    min_time: float = 1.0
    iters: int | None = None
    warmup_runs: int | None = None
    threads: int | None = None
    flush_cache: bool = False
    check: bool = True
    profile: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.min_time, Real) and 0 < self.min_time < math.inf):
            raise UsageError(f"min_time is {self.min_time!r}. Give a number of seconds above 0.")
        for name, least in (("iters", 1), ("warmup_runs", 0), ("threads", 1)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise UsageError(f"{name} is {value!r}. Give a whole number, {least} or more.")


@dataclass
class Timing:
    """What was measured of one contender."""

    name: str
    contender: str | None
    first_call_us: float = 0.0
    backend: str | None = None
    warmup_calls: int = 0
    calls_per_sample: int = 1
    samples: list[Sample] = field(default_factory=list)
    operators: Report | None = None


@dataclass
class Outcome:
    """What came of one variant on one device. It holds no tensor."""

    name: str
    variant: Variant
    device: torch.device
    threads: int
    #: The baseline is first. All have the same number of samples, taken round by round.
    timings: list[Timing] = field(default_factory=list)
    failures: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)
    #: The items, FLOPs and bytes of one call.
    amounts: tuple[float | None, float | None, float | None] = (None, None, None)
    uses_events: bool = False
    checked: bool = False
    other_load_percent: float | None = None


class _RefusedError(Exception):
    """The contender runs, but its time would mislead."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Race:
    """Fills in an outcome. A fault in a contender costs that contender only."""

    def __init__(self, outcome: Outcome, settings: Settings) -> None:
        self._outcome, self._settings = outcome, settings
        self._calls: dict[str, Callable[[], Any]] = {}
        self._expected: tuple[str, Snapshot] | None = None

    def run(self) -> None:
        """Do all of it."""
        outcome = self._outcome
        with self._guard(outcome.name, "setup_error"):
            workload = as_workload(outcome.variant.set_up(outcome.device))
            stopwatch = Stopwatch(outcome.device, flush_cache=self._settings.flush_cache)
        if outcome.failures:
            return
        outcome.amounts = workload.items, workload.flops, workload.bytes
        outcome.uses_events, outcome.threads = stopwatch.uses_events, torch.get_num_threads()
        self._admit_all(workload, stopwatch)
        meter = LoadMeter()
        self._take_turns(stopwatch, self._calibrate(stopwatch))
        outcome.other_load_percent = meter.percent()
        if self._settings.profile:
            self._profile()

    @contextmanager
    def _guard(self, name: str, cause: str = "error") -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            outcome = self._outcome
            outcome.timings = [timing for timing in outcome.timings if timing.name != name]
            where = {"name": name, "device": str(outcome.device)}
            outcome.failures.append(where | _describe(error, cause))

    def _warn(self, code: str, name: str, message: str) -> None:
        self._outcome.warnings.append(Notice(code, f"{name} on {self._outcome.device}: {message}"))

    def _admit_all(self, workload: Workload, stopwatch: Stopwatch) -> None:
        outcome, given = self._outcome, workload.contenders
        named: Mapping[Any, Any] = given if isinstance(given, Mapping) else {None: given}
        check = self._settings.check and workload.check and len(named) > 1
        for key, call in named.items():
            contender = None if key is None else str(key)
            timing = Timing("/".join(filter(None, [outcome.name, contender])), contender)
            # Each starts from the same random state, so that dropout and its like can agree.
            with self._guard(timing.name), _keeping_random_state(outcome.device):
                output = self._first_call(timing, call, stopwatch)
                _verify_work_is_done(output)
                copy = snapshot(output) if check else None
                del output
                self._verify_placement(timing, call)
                if copy is not None:
                    self._verify_output(timing, copy, workload)
                self._calls[timing.name] = call
                outcome.timings.append(timing)
        outcome.checked = bool(self._expected and self._expected[1])
        if self._expected and not outcome.checked:
            self._warn(
                "outputs_unchecked",
                outcome.name or self._expected[0],
                "the contenders return nothing to compare. Return each one's result.",
            )
        self._expected = None

    def _first_call(self, timing: Timing, call: Callable[[], Any], stopwatch: Stopwatch) -> Any:
        stopwatch.synchronize()
        started = time.perf_counter()
        output = call()
        stopwatch.synchronize()
        timing.first_call_us = (time.perf_counter() - started) * 1e6
        return output

    def _verify_placement(self, timing: Timing, call: Callable[[], Any]) -> None:
        device, seen = self._outcome.device, watch(call)
        timing.backend = "+".join(sorted(seen.backends)) or None
        strays = seen.devices - {device}
        on_host_too = strays == {torch.device("cpu")} and device in seen.devices
        if on_host_too:
            self._warn(
                "mixed_devices",
                timing.name,
                "it also uses tensors on the CPU, so its time includes host work or transfers.",
            )
        elif strays:
            raise _RefusedError(
                "wrong_device",
                f"It uses tensors on {', '.join(sorted(map(str, strays)))}, not {device}. Make "
                "them on the device that the case is handed, or choose that device.",
            )
        elif not seen.devices and device.type != "cpu":
            self._warn("device_unverified", timing.name, "no tensor was seen. Return its result.")

    def _verify_output(self, timing: Timing, output: Snapshot, workload: Workload) -> None:
        if self._expected is None:
            self._expected = timing.name, output
        elif problem := difference(output, self._expected[1], workload.rtol, workload.atol):
            raise _RefusedError(
                "outputs_differ",
                f"It disagrees with {self._expected[0]}: {problem}. If that is expected, "
                "return a Workload with rtol, atol or check=False.",
            )

    def _calibrate(self, stopwatch: Stopwatch) -> int:
        """Warm up each contender and size its samples. Returns the number of rounds."""
        settings, longest = self._settings, _SHORTEST_SAMPLE_SECONDS
        sample_seconds = _SHORTEST_SAMPLE_SECONDS
        if settings.iters is None:
            sample_seconds = max(settings.min_time / _USUAL_ROUNDS, sample_seconds)
        for timing in list(self._outcome.timings):
            with self._guard(timing.name):
                call = self._calls[timing.name]
                if settings.warmup_runs is None:
                    seconds = settings.min_time * _WARM_UP_SHARE
                    timing.warmup_calls, call_us = stopwatch.warm_up(call, seconds)
                else:
                    timing.warmup_calls = settings.warmup_runs + 1
                    call_us = stopwatch.sample(call, timing.warmup_calls).wall_us
                seconds = call_us / 1e6
                if settings.flush_cache:
                    # Only the first call after a flush is cold.
                    started = time.perf_counter()
                    stopwatch.sample(call, 1, flush=True)
                    seconds = time.perf_counter() - started
                else:
                    timing.calls_per_sample = calls_to_fill(sample_seconds, call_us)
                longest = max(longest, seconds * timing.calls_per_sample)
        rounds = math.ceil(settings.min_time / longest)
        return settings.iters or min(max(rounds, _FEWEST_ROUNDS), _MOST_ROUNDS)

    def _take_turns(self, stopwatch: Stopwatch, rounds: int) -> None:
        # Not the global generator, which the user may have seeded for something else.
        shuffler = random.Random()
        for _ in range(rounds):
            for timing in shuffler.sample(self._outcome.timings, len(self._outcome.timings)):
                with self._guard(timing.name):
                    call = self._calls[timing.name]
                    sample = stopwatch.sample(call, timing.calls_per_sample, flush=True)
                    timing.samples.append(sample)

    def _profile(self) -> None:
        from opscope.bench.operators import profile_operators

        for timing in self._outcome.timings:
            try:
                timing.operators = profile_operators(self._calls[timing.name], self._outcome.device)
                self._outcome.warnings += timing.operators.warnings
            except Exception as error:  # The timings stand without it.
                self._warn("profile_failed", timing.name, f"it could not be profiled: {error}")


def _verify_work_is_done(output: Any) -> None:
    if isinstance(output, GeneratorType | CoroutineType):
        output.close()
        raise _RefusedError(
            "error",
            f"It returns a {type(output).__name__}, whose work would never be done or timed. "
            "Run it to its end, as with list() or asyncio.run().",
        )


def _keeping_random_state(device: torch.device) -> Any:
    indices = [] if device.index is None else [device.index]
    return torch.random.fork_rng(indices, device_type=device.type)


def _describe(error: BaseException, cause: str) -> dict[str, Any]:
    """A failure's cause, message and, where it has one, the line of the user's that raised it."""
    if isinstance(error, _RefusedError):
        return {"cause": error.cause, "message": str(error)}
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        cause = "out_of_memory"
    label = "" if isinstance(error, OpscopeError) else f"{type(error).__name__}: "
    described = {"cause": cause, "message": f"{label}{error}".strip().removesuffix(":")}
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        ours = any(path.is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
        if not ours and "site-packages" not in path.parts and path.name != "contextlib.py":
            return described | {"file": frame.filename, "line": frame.lineno}
    return described
