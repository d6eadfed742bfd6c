"""Training steps that name CUDA or XPU in every way we know. Prints each one's loss as JSON.

With --twin, each way is replaced by its plain CPU spelling, and torch needs no patching.
"""

import contextlib
import io
import json
import pickle
import sys
import threading
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

TWIN = "--twin" in sys.argv
WAYS = {}


def way(name, named, twin=lambda x: x):
    """A way to place an input."""
    WAYS[name] = lambda: step(nn.Linear(4, 2), (twin if TWIN else named)(torch.randn(3, 4)))


def case(function):
    WAYS[function.__name__] = function


def step(model, x, precision=contextlib.nullcontext, scaler=None):
    if not TWIN:
        model.cuda()  # Module.cuda
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for _ in range(2):
        optimizer.zero_grad()
        with precision():
            loss = model(x).float().pow(2).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return loss.item()


def reloaded(x, **options):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def saved_on_cuda(x):
    tag = torch.serialization.location_tag
    torch.serialization.location_tag = lambda storage: "cuda:1"
    try:
        return reloaded(x)
    finally:
        torch.serialization.location_tag = tag


def numbered(given):
    device = given if isinstance(given, torch.device) else torch.device(given)
    assert type(pickle.loads(pickle.dumps(device))) is torch.device
    return device


def insisting(x):
    x = x.cuda()
    assert x.is_cuda  # insists
    if not all(each.is_cuda for each in [x]):
        raise ValueError("CUDA only")
    assert not x.cpu().is_cuda
    return x * 0 if x.is_cuda else x  # chooses


way("cuda", lambda x: x.cuda())
way("cuda_index", lambda x: x.cuda(0, non_blocking=True))
way("xpu", lambda x: x.xpu())
way("to_string", lambda x: x.to("cuda:0", torch.float32))
way("to_mps", lambda x: x.to("mps"))
way("to_device", lambda x: x.to(device=torch.device("cuda", 0), non_blocking=True))
way("to_integer", lambda x: x.to(0))
way("numbered_device", lambda x: x.to(numbered(0)).to(numbered(torch.device("cuda"))))
way("insisting", insisting)
way("nested", lambda x: torch.nested.as_nested_tensor([x], device="cuda")[0])
way("to_own_index", lambda x: x.to(x.cuda().get_device()))
way("factory", lambda x: x + torch.ones(4, device="cuda"), lambda x: x + 1)
way("factory_integer", lambda x: x + torch.full((4,), 1.0, device=0), lambda x: x + 1)
way("like", lambda x: x + torch.ones_like(x, device="xpu"), lambda x: x + 1)
way("as_tensor", lambda x: torch.as_tensor(x.numpy(), device="cuda"))
way("new", lambda x: x + x.new_ones(4, device="cuda"), lambda x: x + 1)
way("new_tensor", lambda x: x.new_tensor(x.tolist(), device=torch.device("cuda")))
way("legacy_constructor", lambda x: torch.cuda.FloatTensor(x.tolist()))
way("legacy_size", lambda x: torch.cuda.FloatTensor(3, 4).copy_(x))
way("legacy_type", lambda x: x.double().type(torch.cuda.FloatTensor))
way("legacy_name", lambda x: x.double().type("torch.cuda.FloatTensor"))
way("map_location", lambda x: reloaded(x, map_location="cuda:0"))
way("map_device", lambda x: reloaded(x, map_location=torch.device("cuda")))
way("map_dict", lambda x: reloaded(x, map_location={"cpu": "cuda:0"}))
way("map_function", lambda x: reloaded(x, map_location=lambda storage, _: storage.cuda(0)))
way("saved_on_cuda", saved_on_cuda)
way("pin", lambda x: x.pin_memory().cuda(non_blocking=True))
way("pinned_factory", lambda x: torch.empty(3, 4, pin_memory=True).copy_(x).cuda())
way(
    "pinned_loader",
    lambda x: next(iter(DataLoader(x, 3, pin_memory=True))).cuda(),
    lambda x: next(iter(DataLoader(x, 3))),
)
way(
    "generator",
    lambda x: torch.randn(3, 4, device="cuda", generator=torch.Generator("cuda").manual_seed(1)),
    lambda x: torch.randn(3, 4, generator=torch.Generator().manual_seed(1)),
)


@case
def modules():
    if TWIN:
        return step(nn.Sequential(nn.LSTMCell(4, 4), First(), nn.Linear(4, 2)), torch.ones(3, 4))
    layers = nn.LSTMCell(4, 4).to(0), First(), nn.Linear(4, 2, device="cuda")
    model = nn.Sequential(*layers).xpu().type(torch.cuda.FloatTensor).to("cuda")
    return step(nn.DataParallel(model, device_ids=[0]), torch.ones(3, 4).cuda())


@case
def lazy_module():
    return step(nn.LazyLinear(2), torch.randn(3, 4).to("cpu" if TWIN else "cuda"))


class OwnTo(nn.Linear):
    def to(self, device):
        raise NotImplementedError("cuda() and type() do not call it")


@case
def module_with_its_own_to():
    model = OwnTo(4, 2).type(torch.FloatTensor if TWIN else torch.cuda.FloatTensor)
    return step(model, torch.randn(3, 4))


class First(nn.Module):
    def forward(self, pair):
        return pair[0]


@case
def torchs_default_devices():
    with torch.device("cpu" if TWIN else "cuda"):
        model = nn.Linear(4, 2)
    torch.set_default_device("cpu" if TWIN else "cuda:0")
    x = torch.randn(3, 4)
    torch.set_default_device(None)
    torch.set_default_tensor_type(torch.DoubleTensor if TWIN else torch.cuda.DoubleTensor)
    y = torch.ones(4)
    torch.set_default_tensor_type(torch.FloatTensor)
    assert isinstance(y, torch.DoubleTensor if TWIN else torch.cuda.DoubleTensor)
    return step(model, x + y.float())


@case
def autocast():
    def precision():
        return torch.autocast("cpu" if TWIN else "cuda", dtype=torch.bfloat16)  # autocast

    with precision():
        assert torch.is_autocast_enabled("cpu" if TWIN else "cuda")
    return step(nn.Linear(4, 2), torch.randn(3, 4).to("cpu" if TWIN else "cuda"), precision)


@case
def gradient_scaling():
    def precision():
        return torch.autocast("cpu", torch.float16) if TWIN else torch.cuda.amp.autocast()

    scaler = torch.amp.GradScaler("cpu", 8.0) if TWIN else torch.cuda.amp.GradScaler(8.0)
    assert scaler.get_scale() == 8.0
    x = torch.randn(3, 4).to("cpu" if TWIN else "cuda")
    return step(nn.Linear(4, 2), x, precision, scaler)


@case
def device_module():
    if TWIN:
        return step(nn.Linear(4, 2), torch.randn(3, 4))
    assert torch.cuda.is_available()
    assert torch.xpu.is_available()
    assert torch.cuda.device_count() >= 1
    torch.cuda.set_device(0)
    torch.cuda.manual_seed_all(0)
    torch.cuda.set_rng_state(torch.cuda.get_rng_state())
    torch.backends.cudnn.benchmark = True
    torch.cuda.reset_peak_memory_stats()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.Stream()
    start.record()
    with torch.cuda.stream(stream), torch.cuda.device(0), torch.cuda.nvtx.range("step"):
        model, x = nn.Linear(4, 2), torch.randn(3, 4).to(torch.cuda.current_device())
        x.record_stream(stream)
        loss = step(model, x)
    torch.cuda.current_stream().wait_stream(stream)
    torch.cuda.synchronize()
    time.sleep(0.02)
    end.record()
    end.synchronize()
    torch.xpu.synchronize()
    torch.accelerator.synchronize()
    torch.cuda.empty_cache()
    assert start.elapsed_time(end) >= 19
    total = torch.cuda.get_device_properties(0).total_memory
    assert 0 < torch.cuda.memory_allocated() <= torch.cuda.max_memory_allocated() <= total  # memory
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] > 0
    assert torch.cuda.mem_get_info()[1] == total
    assert torch.cuda.get_device_name()
    assert torch.get_device_module(torch.accelerator.current_accelerator()).max_memory_allocated()
    assert stream.priority == 0
    torch.backends.cuda.enable_math_sdp(False)
    nn.functional.scaled_dot_product_attention(x, x, x)
    return loss


@case
def thread_and_hook():
    device = "cpu" if TWIN else "cuda"
    found = []
    thread = threading.Thread(target=lambda: found.append(torch.ones(3, 4, device=device)))
    thread.start()
    thread.join()
    model = nn.Linear(4, 2).to(device)
    model.bias.register_hook(lambda gradient: gradient + torch.ones(2).to(device))
    return step(model, found[0])


def scripted(x):
    return x + torch.ones(4, device=x.device)


@case
def compiled():
    def named(x):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            return (x.cuda() @ torch.ones(4, 4, device="cuda")).to("cuda", torch.float32)

    def twin(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return (x @ torch.ones(4, 4)).float()

    x = torch.compile(twin if TWIN else named, backend="eager", fullgraph=True)(torch.randn(3, 4))
    assert pickle.loads(pickle.dumps(torch.ones)) is torch.ones
    script = getattr(torch.jit, "script", lambda function: function)  # The newest torch has none.
    return step(nn.Linear(4, 2), script(scripted)(x))


if __name__ == "__main__":
    losses = {}
    for name, run in WAYS.items():
        torch.manual_seed(0)
        losses[name] = run()
    print(json.dumps(losses))
    if "--graph" in sys.argv:
        torch.cuda.CUDAGraph()  # no equivalent
