"""Making each change in a script that does not know of it. A method has its change's name."""

from __future__ import annotations

import inspect
import multiprocessing
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from opscope.torch_support.internals import hide_from_compiler, in_backward, is_compiled
from opscope.torch_support.patches import Function, Patches
from opscope.torch_support.training_internals import map_tensors, set_loader_options, tensors_in
from opscope.tuning.script.models import Models, first_weight, plain_call

# These two are GradScaler's defaults.
_FIRST_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


def apply_changes(changes: Sequence[str]) -> Models:
    """Make the changes, each spelled ``name`` or ``name=value``, for the life of the process."""
    applier = _Applier()
    for change in changes:
        name, _, value = change.partition("=")
        getattr(applier, name)(*filter(None, [value]))
    return applier.models


class _Applier:
    def __init__(self) -> None:
        self._patches = Patches()
        self.models = Models()
        self.models.install(self._patches)
        self._loader_options: dict[str, Any] = {}

    def bfloat16(self) -> None:
        self._autocast(torch.bfloat16)

    def float16(self) -> None:
        self._autocast(torch.float16)
        self._patches.around(torch.Tensor, "backward")(_LossScaler(self.models).backward)

    def _autocast(self, dtype: torch.dtype) -> None:
        def block(model: nn.Module, _: Any) -> torch.autocast:
            weight = first_weight(model)
            return torch.autocast("cpu" if weight is None else weight.device.type, dtype)

        def widen(result: Any) -> Any:
            """The script's own code goes on in the type that it was written for."""
            if all(tensor.dtype != dtype for tensor in tensors_in(result)):
                return result
            return map_tensors(lambda each: each.float() if each.dtype == dtype else each, result)

        self.models.blocks.append(block)
        self.models.on_result.append(widen)

    def no_autocast(self) -> None:
        def build(original: Function, /, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            original(**{**given, "enabled": False})

        self._patches.around(torch.autocast, "__init__")(build)

    def tf32(self) -> None:
        self._set(lambda: torch.set_float32_matmul_precision("high"))

    def cudnn_benchmark(self) -> None:
        self._set(lambda: setattr(torch.backends.cudnn, "benchmark", True))

    def threads(self, count: str) -> None:
        self._set(lambda: torch.set_num_threads(int(count)))

    def _set(self, setting: Callable[[], None]) -> None:
        """Now, and again once the script has made its own settings."""
        setting()
        self.models.on_new.append(lambda _: setting())

    def channels_last(self) -> None:
        def convert(model: nn.Module) -> None:
            # Weights that were made in inference mode could never be trained.
            with torch.inference_mode(False):
                model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

        self.models.on_new.append(convert)

    def compile(self, mode: str | None = None) -> None:
        compiled: dict[type, Function] = {}

        def runner(model: nn.Module) -> Function:
            if is_compiled(model):
                return plain_call
            if type(model) not in compiled:
                # Dynamo limits the recompiles of each code object, so each class gets its own.
                own = types.FunctionType(_run_model.__code__.replace(), globals())
                compiled[type(model)] = torch.compile(own, mode=mode)
            return compiled[type(model)]

        self.models.runner = runner

    def inference_mode(self) -> None:
        self.models.blocks.append(lambda *_: torch.inference_mode())

    def no_grad(self) -> None:
        self.models.blocks.append(lambda *_: torch.no_grad())

    def no_anomaly_detection(self) -> None:
        self._patches.around(torch, "set_anomaly_enabled")(lambda original, *_: original(False))

    def fused_optimizer(self) -> None:
        self._build_optimizers_with("fused", without="foreach")

    def foreach_optimizer(self) -> None:
        self._build_optimizers_with("foreach", without="fused")

    def _build_optimizers_with(self, option: str, *, without: str) -> None:
        def build(original: Function, /, *args: Any, **kwargs: Any) -> None:
            kwargs.pop(without, None)
            original(*args, **{**kwargs, option: True})

        for kind in vars(torch.optim).values():
            is_optimizer = isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
            if is_optimizer and option in inspect.signature(kind).parameters:
                self._patches.around(kind, "__init__")(build)

    def workers(self, count: str) -> None:
        self._iterate_with(num_workers=int(count))

    def persistent_workers(self) -> None:
        self._iterate_with(persistent_workers=True)

    def pin_memory(self) -> None:
        self._iterate_with(pin_memory=True)

    def _iterate_with(self, **options: Any) -> None:
        """Frameworks rebuild a script's loaders, so a loader is changed only as it is used."""
        self._loader_options.update(options)
        if not self._patches.holds(DataLoader, "__iter__"):
            self._patches.around(DataLoader, "__iter__")(self._iterate)

    def _iterate(self, original: Function, loader: DataLoader[Any]) -> Any:
        options = dict(self._loader_options)
        # Each worker would repeat an iterable data set, and a daemon may have no children.
        if isinstance(loader.dataset, IterableDataset) or multiprocessing.current_process().daemon:
            options.pop("num_workers", None)
        if options.get("num_workers", loader.num_workers):
            options["prefetch_factor"] = loader.prefetch_factor or 2
        else:
            options["persistent_workers"] = False
        set_loader_options(loader, **options)
        return original(loader)

    def allocator(self, _: str = "") -> None:
        """The launcher has made this change, in the environment."""


def _run_model(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return plain_call(model, *args, **kwargs)


class _LossScaler:
    """``GradScaler``'s method, all within ``backward``, so that a script sees true gradients."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._scale = _FIRST_SCALE
        self._good_passes = 0

    def backward(
        self, original: Function, loss: torch.Tensor, /, *args: Any, **kwargs: Any
    ) -> None:
        if in_backward():
            original(loss, *args, **kwargs)
            return
        weights = list(self._models.parameters().values())
        for weight in weights:  # Gradients may be accumulating.
            if weight.grad is not None:
                weight.grad.mul_(self._scale)
        original(loss * self._scale, *args, **kwargs)
        gradients = [weight.grad.div_(self._scale) for weight in weights if weight.grad is not None]
        if (
            not gradients
            or torch.stack([g.sum().to(loss.device) for g in gradients]).sum().isfinite()
        ):
            self._good_passes += 1
            self._scale *= 2 if self._good_passes % _GROWTH_INTERVAL == 0 else 1
            return
        self._scale, self._good_passes = self._scale / 2, 0
        for weight in weights:  # An optimizer skips weights without a gradient.
            weight.grad = None


hide_from_compiler(_LossScaler.backward, callees_too=True)
