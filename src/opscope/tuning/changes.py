"""The table of changes. To add one, add a row here and a method in ``script/apply.py``."""

from __future__ import annotations

import ctypes.util
import os
import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from opscope.model.errors import UsageError
from opscope.tuning import edits
from opscope.tuning.edits import Edit
from opscope.tuning.profile import NOTABLE_SHARE, Profile

# About what it costs to take a page fault and to clear the page.
_PAGE_FAULT_NS = 1000
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
_ALLOCATORS = {"tcmalloc": ("tcmalloc", "tcmalloc_minimal"), "jemalloc": ("jemalloc",)}
_COMPILE_MODES = ("reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_MOST_PROCESSES = 1024


@dataclass(frozen=True)
class Change:
    """One kind of change. It is spelled ``name``, or ``name=value``."""

    name: str
    risk: str
    #: Why it is not worth a trial, if it is not.
    obstacle: Callable[[Profile], str | None]
    edits: Callable[[Profile, str], list[Edit]]
    #: The values to try, where the empty one is the bare name.
    values: Callable[[Profile], Sequence[object]] = lambda _: [""]
    #: The values that it takes; None stands for a whole number.
    accepts: Sequence[str] | None = ("",)
    #: Changes of one group, and values of one change, exclude each other.
    group: str | None = None
    lowers_precision: bool = False

    @property
    def rounds_coarsely(self) -> bool:
        """Whether the script has a lower precision either with the change or without it."""
        return self.lowers_precision or self.group == "autocast"


def _first(*reasons: tuple[object, str]) -> str | None:
    return next((reason for holds, reason in reasons if holds), None)


def _small(profile: Profile, part: str, words: str) -> tuple[bool, str]:
    share = getattr(profile.shares, part, 1.0)
    return share < NOTABLE_SHARE, f"{words} {share:.0%} of the time"


def _no_model(profile: Profile) -> tuple[bool, str]:
    return not profile.survey.models, "No module is called outside compiled code"


def _lacks(profile: Profile, feature: str, name: str) -> tuple[bool, str]:
    return feature not in profile.survey.features, f"This {_device(profile)} has no {name}"


def _device(profile: Profile) -> str:
    return "CPU" if profile.process.device == "cpu" else "device"


def _autocast_obstacle(profile: Profile, dtype: str) -> str | None:
    survey = profile.survey
    return _first(
        (survey.autocast, "The script uses autocast already"),
        _lacks(profile, dtype, f"fast {dtype}"),
        (dtype == "float16" and "bfloat16" in survey.features, "bfloat16 is safer, and as fast"),
        _no_model(profile),
        (all("float32" not in model.dtypes for model in survey.models), "No weights are float32"),
        _small(profile, "matrix", "Matrix products take"),
    )


def _no_autocast_obstacle(profile: Profile) -> str | None:
    dtype = profile.survey.autocast
    return _first(
        (dtype is None, "It is off already"),
        (dtype in profile.survey.features, f"This {_device(profile)} has fast {dtype}"),
    )


def _tf32_obstacle(profile: Profile) -> str | None:
    return _first(
        _lacks(profile, "tf32", "TF32"),
        (profile.survey.uses_tf32, "The script allows it already"),
        _small(profile, "matrix", "Matrix products take"),
    )


def _channels_last_obstacle(profile: Profile) -> str | None:
    layouts = {model.channels_first for model in profile.survey.models} - {None}
    return _first(
        _no_model(profile),
        (not layouts, "The model has no 2D convolutions"),
        (not any(layouts), "The script uses it already"),
        _small(profile, "convolution", "Convolutions take"),
    )


def _cudnn_obstacle(profile: Profile) -> str | None:
    return _first(
        _lacks(profile, "cudnn", "cuDNN"),
        (profile.survey.cudnn_benchmark, "The script sets it already"),
        _small(profile, "convolution", "Convolutions take"),
    )


def _optimizer_obstacle(profile: Profile, option: str) -> str | None:
    able = [each.options for each in profile.survey.optimizers if option in each.options]
    is_default = option == "foreach" and profile.process.device != "cpu"
    return _first(
        (not able or not profile.process.trains, f"No optimizer has a {option} form"),
        (all(each.get("fused") for each in able), "The optimizer is fused already"),
        (
            all(each[option] or (is_default and each[option] is None) for each in able),
            "The optimizer uses it already",
        ),
        _small(profile, "optimizer", "The optimizer takes"),
    )


def _inference_obstacle(profile: Profile) -> str | None:
    return _first(
        (profile.process.trains, "The script trains"),
        (not any(m.keeps_graph for m in profile.survey.models), "Gradients are off already"),
    )


def _no_loader(profile: Profile) -> tuple[bool, str]:
    return not profile.survey.loaders, "The steps use no DataLoader"


def _workers_obstacle(profile: Profile) -> str | None:
    return _first(
        _no_loader(profile),
        (
            all(loader.iterable for loader in profile.survey.loaders),
            "Each worker could repeat the whole IterableDataset",
        ),
        (profile.wanted_workers == 0, f"Loading takes {profile.data_share:.0%} of the time"),
        (profile.data_share < 0.5 and profile.workers, "The workers keep up"),
        (profile.wanted_workers == profile.workers, "There are no cores for more workers"),
    )


def _persistence_obstacle(profile: Profile) -> str | None:
    return _first(
        _no_loader(profile),
        (all(loader.persistent for loader in profile.survey.loaders), "They persist already"),
        (not profile.wanted_workers, "The loader has no workers"),
        (not profile.epoch_steps, "An epoch is longer than a trial"),
    )


def _pinning_obstacle(profile: Profile) -> str | None:
    return _first(
        (profile.process.device in ("cpu", "mps"), "No batch is copied to another memory"),
        _no_loader(profile),
        (all(loader.pinned for loader in profile.survey.loaders), "The script pins already"),
    )


def _thread_counts(profile: Profile) -> list[int]:
    cores = profile.cores
    return sorted({cores, max(cores // 2, 1), 1} - {profile.process.threads}, reverse=True)


def _threads_obstacle(profile: Profile) -> str | None:
    return _first(
        (profile.process.device != "cpu", "The work is on an accelerator"),
        (not _thread_counts(profile), "Each process has one core"),
    )


def _library(allocator: str) -> str | None:
    return next(filter(None, map(ctypes.util.find_library, _ALLOCATORS[allocator])), None)


def _allocator_obstacle(profile: Profile) -> str | None:
    share = (profile.survey.page_faults_per_step or 0) * _PAGE_FAULT_NS / profile.step_ns
    has_chosen = (
        "malloc" in os.environ.get("LD_PRELOAD", "") or _KEEP_FREED_MEMORY.keys() & os.environ
    )
    return _first(
        (platform.libc_ver()[0] != "glibc", "It needs glibc"),
        (has_chosen, "The environment sets it already"),
        (share < NOTABLE_SHARE / 2, "The steps touch few fresh pages"),
    )


def _allocator_variables(allocator: str) -> dict[str, str]:
    if not allocator:
        return _KEEP_FREED_MEMORY
    if (library := _library(allocator)) is None:
        raise UsageError(f"{allocator} is not installed. Install it, or use plain: allocator")
    return {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()}


#: In the order in which they are tried: the cheap and likely first.
CHANGES = {
    change.name: change
    for change in (
        Change(
            "no_anomaly_detection",
            "A NaN is no longer traced to its operator.",
            lambda p: "It is off already" if p.survey.anomaly is None else None,
            edits.anomaly_off,
        ),
        Change(
            "no_autocast",
            "Activations take twice the memory.",
            _no_autocast_obstacle,
            edits.autocast_off,
            group="autocast",
        ),
        Change(
            "workers",
            "Augmentations draw other random numbers, and each worker has a copy of the data set.",
            _workers_obstacle,
            lambda p, count: edits.loader_argument(p, "num_workers", count),
            values=lambda p: [p.wanted_workers],
            accepts=None,
        ),
        Change(
            "inference_mode",
            "The outputs cannot be differentiated or changed in place.",
            _inference_obstacle,
            lambda p, _: edits.block(p, "torch.inference_mode()"),
            group="gradients",
        ),
        Change(
            "no_grad",
            "The outputs cannot be differentiated.",
            _inference_obstacle,
            lambda p, _: edits.block(p, "torch.no_grad()"),
            group="gradients",
        ),
        # Page faults are noisy, and can hide what the changes below gain.
        Change(
            "allocator",
            "Freed memory is kept for reuse, so the process may hold more.",
            _allocator_obstacle,
            lambda _, allocator: edits.variables(_allocator_variables(allocator)),
            values=lambda _: ["", *filter(_library, _ALLOCATORS)],
            accepts=("", *_ALLOCATORS),
        ),
        Change(
            "bfloat16",
            "Products keep 8 bits of precision, which some models cannot train with.",
            lambda p: _autocast_obstacle(p, "bfloat16"),
            lambda p, _: edits.autocast(p, "bfloat16"),
            group="autocast",
            lowers_precision=True,
        ),
        Change(
            "float16",
            "Values above 65,504 overflow, and a step whose gradients do is skipped.",
            lambda p: _autocast_obstacle(p, "float16"),
            lambda p, _: edits.autocast(p, "float16"),
            group="autocast",
            lowers_precision=True,
        ),
        Change(
            "tf32",
            "Products keep 11 bits of precision.",
            _tf32_obstacle,
            lambda p, _: edits.setting(p, 'torch.set_float32_matmul_precision("high")'),
            lowers_precision=True,
        ),
        Change(
            "channels_last",
            "A .view() of an activation may raise, in code that the trials did not reach.",
            _channels_last_obstacle,
            edits.channels_last,
        ),
        Change(
            "cudnn_benchmark",
            "Each new input shape is timed afresh, and runs may differ in rounding.",
            _cudnn_obstacle,
            lambda p, _: edits.setting(p, "torch.backends.cudnn.benchmark = True"),
        ),
        Change(
            "fused_optimizer",
            "Updates round differently.",
            lambda p: _optimizer_obstacle(p, "fused"),
            lambda p, _: edits.optimizer_argument(p, "fused"),
            group="optimizer",
        ),
        Change(
            "foreach_optimizer",
            "An update briefly needs memory for a second copy of the weights.",
            lambda p: _optimizer_obstacle(p, "foreach"),
            lambda p, _: edits.optimizer_argument(p, "foreach"),
            group="optimizer",
        ),
        Change(
            "threads",
            "The best count depends on the machine, and on what else runs on it.",
            _threads_obstacle,
            lambda p, count: edits.setting(p, f"torch.set_num_threads({count})"),
            values=_thread_counts,
            accepts=None,
        ),
        Change(
            "persistent_workers",
            "Workers do not see changes that the script makes to the data set between epochs.",
            _persistence_obstacle,
            lambda p, _: edits.loader_argument(p, "persistent_workers", "True"),
        ),
        Change(
            "pin_memory",
            "Pinned batches cannot be swapped out.",
            _pinning_obstacle,
            lambda p, _: edits.loader_argument(p, "pin_memory", "True"),
        ),
        Change(
            "compile",
            "A new shape or mode compiles again, and random numbers differ from eager's.",
            lambda p: _first((p.survey.compiles, "The script compiles already"), _no_model(p)),
            edits.compiling,
            values=lambda p: ["", *(_COMPILE_MODES[:2] if p.process.device != "cpu" else ())],
            accepts=("", *_COMPILE_MODES),
        ),
    )
}
_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "num_workers": "workers"}


def row_of(change: str) -> Change:
    """The row for a change as it is spelled."""
    return CHANGES[change.partition("=")[0]]


def spell(name: str, value: object) -> str:
    """``name``, or ``name=value``."""
    return f"{name}={value}" if value != "" else name


def excludes(first: str, second: str) -> bool:
    """Whether only one of two changes can be made."""
    one, other = row_of(first), row_of(second)
    return (one.group or one.name) == (other.group or other.name)


def parse_changes(text: str, *, need_values: bool = True) -> list[str]:
    """Read a list such as ``bfloat16,workers=4``."""
    changes = []
    for word in text.split(","):
        name, _, value = word.strip().partition("=")
        name = name.replace("-", "_")
        if (row := CHANGES.get(_ALIASES.get(name, name))) is None:
            raise UsageError(f"{word!r} is not a change. Choose from: {', '.join(CHANGES)}.")
        if value or need_values:
            _check_value(row, value)
        changes.append(spell(row.name, value))
    return list(dict.fromkeys(changes))


def _check_value(row: Change, value: str) -> None:
    if row.accepts is None:
        least = 0 if row.name == "workers" else 1
        if value not in map(str, range(least, _MOST_PROCESSES + 1)):
            raise UsageError(
                f"{row.name} needs a count from {least} to {_MOST_PROCESSES}, as in {row.name}=4."
            )
    elif value not in row.accepts:
        forms = ", ".join(spell(row.name, each) for each in row.accepts)
        raise UsageError(f"{row.name} does not take {value!r}. Use: {forms}.")


def check_compatible(changes: Sequence[str]) -> None:
    """Raise if two of the changes exclude each other."""
    for index, change in enumerate(changes):
        if other := next((each for each in changes[:index] if excludes(each, change)), None):
            raise UsageError(f"{other} and {change} exclude each other. Drop one.")


def variables_for(changes: Iterable[str]) -> dict[str, str]:
    """The part of the changes that must be made before a process starts."""
    values = (each.partition("=")[2] for each in changes if row_of(each).name == "allocator")
    return next(map(_allocator_variables, values), {})
