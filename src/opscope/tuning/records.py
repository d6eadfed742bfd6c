"""What the launcher asks of a tuning trial, and what the trial's processes write back."""

from __future__ import annotations

import struct
from typing import Literal

import msgspec

from opscope.capture.options import StepOn

#: The user's frames, innermost first, each a file and a line.
Stack = list[tuple[str, int]]

#: One for the first call of the model and one for each step's end: the clock, and the time that
#: the thread has spent waiting for a core, in nanoseconds.
STAMP = struct.Struct("qq")
#: One for each batch: the time to make it, the CPU time and the wait for a core within that, and
#: the number of workers that share the job.
FETCH = struct.Struct("qqqq")
FETCH_LOG, PROFILE = "fetches", "profile.json"


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """Which steps a trial runs. The device is awaited between blocks, and each is one sample."""

    warmup: int
    block: int = 1
    blocks: int

    @property
    def steps(self) -> int:
        """All of them."""
        return self.warmup + self.block * self.blocks


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of one trial."""

    purpose: Literal["survey", "time", "numbers"]
    folder: str
    changes: list[str]
    plan: Plan
    step_on: StepOn
    step_every: int
    #: A trial whose steps keep taking longer than this has shown enough.
    hopeless_ns: int | None = None


class Process(msgspec.Struct, kw_only=True):
    """What each process that runs steps says of itself."""

    rank: int
    step_on: str
    #: The kind of that boundary, if steps of another kind came before it.
    later_kind: str | None = None
    trains: bool
    device: str
    threads: int


class Model(msgspec.Struct, kw_only=True):
    """A module with weights that the script calls from outside any other."""

    kind: str
    built: Stack
    called: Stack
    #: The variables that held it at its first call.
    names: list[str]
    #: Those that held something else then, such as a trainer.
    other_names: list[str] = []
    device: str
    dtypes: list[str]
    #: Whether it has 2D convolutions that are not channels_last already; None if it has none.
    channels_first: bool | None
    #: Whether its class, and so its ``forward``, is torch's own.
    is_built_in: bool
    keeps_graph: bool = False


class Optimizer(msgspec.Struct, kw_only=True):
    """An optimizer that the script built."""

    kind: str
    built: Stack
    #: ``fused`` and ``foreach`` as far as it has them, with their values.
    options: dict[str, bool | None]


class Loader(msgspec.Struct, kw_only=True):
    """A ``DataLoader`` that the script iterated over."""

    built: Stack
    workers: int
    prefetch: int
    persistent: bool
    pinned: bool
    iterable: bool
    batches: int | None


class Survey(msgspec.Struct, kw_only=True):
    """What the script does as it is."""

    models: list[Model] = []
    optimizers: list[Optimizer] = []
    loaders: list[Loader] = []
    #: ``transformers`` or ``lightning``, if its trainer runs the loop.
    framework: str | None = None
    #: The type that autocast first gave, if it is on, and each line that entered it.
    autocast: str | None = None
    autocast_entered: list[tuple[str, int] | None] = []
    compiles: bool = False
    #: Where anomaly detection was switched on, if it is on.
    anomaly: Stack | None = None
    #: Which of ``bfloat16``, ``float16``, ``tf32`` and ``cudnn`` the device has.
    features: list[str] = []
    uses_tf32: bool = False
    cudnn_benchmark: bool = False
    #: The batches that one step takes from loaders.
    batches_per_step: float = 0.0
    page_faults_per_step: float | None = None


class Sample(msgspec.Struct, kw_only=True):
    """A tensor: a checksum of all of it, and its values at fixed places."""

    name: str
    shape: list[int]
    checksum: int
    finite: bool
    #: As float64.
    values: bytes
    #: A difference of this size in each value is the rounding of what it was computed from.
    rounding: float = 0.0


#: Samples by part: ``batches``, ``inputs``, ``outputs``, ``loss``, ``gradients`` and ``updates``.
Numbers = dict[str, list[Sample]]
