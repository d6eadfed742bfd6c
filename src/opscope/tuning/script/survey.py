"""Finding out what a script does as it is, and where in its source."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from opscope.devices.table import CPU, DeviceKind, cpu_multiplies
from opscope.model.user_code import is_user_file
from opscope.torch_support import internals
from opscope.torch_support.frames import frames_from
from opscope.torch_support.patches import Function, Patches
from opscope.torch_support.training_internals import LOADER_ITERATOR
from opscope.tuning.records import PROFILE, Loader, Model, Optimizer, Stack, Survey
from opscope.tuning.script.models import Models

#: The steps that are counted after the warm-up, and those that are then profiled.
COUNTED, PROFILED = range(2, 5), range(5, 7)
_FRAMEWORKS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


def _user_frames() -> list[Any]:
    return [f for f in frames_from(sys._getframe()) if is_user_file(f.f_code.co_filename)]


def _user_stack(outside: object = None) -> Stack:
    """With ``outside``, that object's own constructors are left out."""
    frames = (f for f in _user_frames() if outside is None or _constructed(f) is not outside)
    return [(str(Path(f.f_code.co_filename).absolute()), f.f_lineno) for f in frames]


def _constructed(frame: Any) -> object:
    code = frame.f_code
    is_constructor = code.co_name == "__init__" and code.co_argcount
    return frame.f_locals.get(code.co_varnames[0]) if is_constructor else None


def _page_faults() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class Surveyor:
    """Fills in a ``Survey``, and profiles two steps."""

    def __init__(self, patches: Patches, models: Models, folder: Path) -> None:
        self.survey = Survey()
        self._folder = folder
        self._built: dict[int, Stack] = {}
        self._models: dict[int, Model] = {}
        self._loaders: dict[int, Loader] = {}
        self._batches = 0
        self._before: tuple[int, int | None] = (0, None)
        self._profiler: torch.profiler.profile | None = None
        models.on_new.append(self._model_appeared)
        models.blocks.append(self._model_call)
        for kind in (nn.Module, DataLoader):
            patches.around(kind, "__init__")(self._build)
        patches.around(torch.optim.Optimizer, "__init__")(self._build_optimizer)
        patches.around(DataLoader, "__iter__")(self._iterate)
        patches.around(LOADER_ITERATOR, "__next__")(self._next_batch)
        patches.around(torch, "set_anomaly_enabled")(self._set_anomaly)
        patches.around(torch.autocast, "__enter__")(self._enter_autocast)

    def _build(self, original: Function, built: Any, /, *args: Any, **kwargs: Any) -> None:
        original(built, *args, **kwargs)
        if not torch.compiler.is_compiling():
            self._built[id(built)] = _user_stack(outside=built)
            weakref.finalize(built, self._built.pop, id(built), None)

    def _build_optimizer(
        self, original: Function, built: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        original(built, *args, **kwargs)
        if type(built).__module__.startswith("torch.optim."):
            options = {
                key: built.defaults[key] for key in ("fused", "foreach") if key in built.defaults
            }
            found = Optimizer(kind=type(built).__name__, built=_user_stack(), options=options)
            if found not in self.survey.optimizers:
                self.survey.optimizers.append(found)

    def _iterate(self, original: Function, loader: DataLoader[Any]) -> Any:
        batches = None
        with suppress(TypeError, NotImplementedError):
            batches = len(loader)
        found = Loader(
            built=self._built.get(id(loader), []),
            workers=loader.num_workers,
            prefetch=loader.prefetch_factor or 2,
            persistent=loader.persistent_workers,
            pinned=loader.pin_memory,
            iterable=isinstance(loader.dataset, IterableDataset),
            batches=batches,
        )
        iterator = original(loader)
        self._loaders[id(iterator)] = found
        return iterator

    def _next_batch(self, original: Function, iterator: Any) -> Any:
        batch = original(iterator)
        self._batches += 1
        loader = self._loaders.get(id(iterator))
        if loader is not None and loader not in self.survey.loaders:
            self.survey.loaders.append(loader)
        return batch

    def _set_anomaly(self, original: Function, enabled: bool, *args: Any) -> None:
        original(enabled, *args)
        if enabled and self.survey.anomaly is None:
            self.survey.anomaly = _user_stack()

    def _enter_autocast(self, original: Function, block: Any) -> Any:
        result = original(block)
        # Checkpointing enters a block again in backward, which needs no edit of its own.
        is_scripts = not torch.compiler.is_compiling() and not internals.in_backward()
        if is_scripts and torch.is_autocast_enabled(block.device):
            dtype = torch.get_autocast_dtype(block.device)
            self.survey.autocast = self.survey.autocast or str(dtype).removeprefix("torch.")
            if (place := next(iter(_user_stack()), None)) not in self.survey.autocast_entered:
                self.survey.autocast_entered.append(place)
        return result

    def _model_appeared(self, module: nn.Module) -> None:
        weights = [weight for _, weight in nn.Module.named_parameters(module)]
        filters = [w for w in weights if not nn.parameter.is_lazy(w) and w.dim() == 4]
        is_converted = all(w.is_contiguous(memory_format=torch.channels_last) for w in filters)
        variables = [item for frame in _user_frames() for item in frame.f_locals.items()]
        self._models[id(module)] = Model(
            kind=type(internals.uncompiled(module)).__name__,
            built=self._built.get(id(module), []),
            called=_user_stack(),
            names=[name for name, value in variables if value is module],
            other_names=[name for name, value in variables if value is not module],
            device=weights[0].device.type,
            dtypes=sorted({str(weight.dtype).removeprefix("torch.") for weight in weights}),
            channels_first=not is_converted if filters else None,
            is_built_in=str(getattr(module.forward, "__module__", "")).startswith("torch.nn."),
        )
        callers = (frame.f_globals.get("__name__", "") for frame in frames_from(sys._getframe()))
        self.survey.framework = next(filter(None, map(_FRAMEWORKS.get, callers)), None)

    @contextmanager
    def _model_call(self, module: nn.Module, _: Any) -> Iterator[None]:
        model, nodes = self._models[id(module)], internals.autograd_nodes_made()
        if not any(known is model for known in self.survey.models):
            model.called = _user_stack()
            self.survey.models.append(model)
        yield
        model.keeps_graph |= internals.autograd_nodes_made() > nodes

    def step_ended(self, done: int, kind: DeviceKind) -> None:
        """Bring the survey up to date, after ``done`` steps."""
        survey, faults = self.survey, _page_faults()
        if done == 1:  # What ran only before the loop is of no interest.
            survey.models, survey.loaders = [], []
        if done == COUNTED.start:
            self._before = self._batches, faults
            survey.features = _features(kind)
        if done == COUNTED.stop:
            survey.batches_per_step = (self._batches - self._before[0]) / len(COUNTED)
            if faults is not None and self._before[1] is not None:
                survey.page_faults_per_step = (faults - self._before[1]) / len(COUNTED)
        survey.compiles = internals.compiler_has_run()
        survey.cudnn_benchmark = bool(torch.backends.cudnn.benchmark)
        try:
            survey.uses_tf32 = torch.get_float32_matmul_precision() != "highest"
        except RuntimeError:  # The script has chosen through the newer interface.
            survey.uses_tf32 = True

    def profile(self, done: int, kind: DeviceKind) -> None:
        """Start or stop the profiler, unless the script has one of its own."""
        is_first_rank = os.environ.get("RANK", "0") == "0"
        if done == PROFILED.start and is_first_rank and not internals.profiler_is_running():
            activities = filter(None, {CPU.activity, kind.activity})
            self._profiler = torch.profiler.profile(activities=list(activities))
            self._profiler.start()
        elif done == PROFILED.stop and self._profiler is not None:
            with suppress(RuntimeError, AssertionError):
                self._profiler.stop()
                self._profiler.export_chrome_trace(str(self._folder / PROFILE))


def _features(kind: DeviceKind) -> list[str]:
    if kind is CPU:
        return ["bfloat16"] if cpu_multiplies("bfloat16") else []
    if kind.type != "cuda":
        return ["bfloat16", "float16"]
    is_ampere = torch.cuda.is_bf16_supported(including_emulation=False)
    return ["float16", "cudnn", *(["bfloat16", "tf32"] if is_ampere else [])]
