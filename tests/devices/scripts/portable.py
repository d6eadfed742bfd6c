"""Correct, portable code of many shapes. Prints each case's result as JSON."""

import copy
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, random_split

import opscope

device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
CASES = []
case = CASES.append


def train(model, inputs, optimizer=torch.optim.AdamW, **options):
    model.to(device)
    optimizer = optimizer(model.parameters(), lr=0.01, **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(inputs.to(device)).float().pow(2).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    assert loss.device.type == device.type
    return loss.item()


def small():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2))


@case
def mlp():
    return train(small(), torch.randn(3, 4))


@case
def optimizers():
    kinds = [torch.optim.SGD, torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.NAdam]
    losses = [train(small(), torch.randn(3, 4), kind) for kind in kinds]
    losses.append(train(small(), torch.randn(3, 4), foreach=True))
    return sum(losses) + train(small(), torch.randn(3, 4), fused=True)


@case
def cnn():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LazyLinear(2))
    model.to(device)(torch.ones(2, 3, 8, 8, device=device))
    return train(model, torch.randn(2, 3, 8, 8))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.gru = nn.Embedding(9, 4), nn.LSTM(4, 4, 2), nn.GRU(4, 4)

    def forward(self, tokens):
        lengths = torch.tensor([3, 5, 2])
        packed = rnn.pack_padded_sequence(self.embed(tokens), lengths, enforce_sorted=False)
        padded, lengths = rnn.pad_packed_sequence(self.lstm(packed)[0])
        assert lengths.numpy().tolist() == [3, 5, 2]
        return self.gru(padded, padded.new_zeros(1, 3, 4))[0][lengths - 1, torch.arange(3)]


@case
def lstm():
    return train(Recurrent(), torch.randint(9, (5, 3)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
        self.register_buffer("positions", torch.randn(5, 8))

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(5, device=x.device)
        padding = torch.zeros(2, 5, dtype=torch.bool).to(x.device)
        y = self.net(x + self.positions, x, tgt_mask=mask, src_key_padding_mask=padding)
        return F.scaled_dot_product_attention(y, y, y, is_causal=True) / torch.tensor(8.0).sqrt()


@case
def transformer():
    return train(Attention(), torch.randn(2, 5, 8))


@case
def data_loader():
    data = TensorDataset(torch.randn(16, 4), torch.from_numpy(np.arange(16) % 2))
    part, _ = random_split(data, [12, 4])
    model, total = small().to(device), 0.0
    for workers in (0, 1):
        pin = device.type != "cpu"
        for x, y in DataLoader(part, 4, shuffle=True, num_workers=workers, pin_memory=pin):
            assert y.numpy().max() < 2
            scores = model(x.to(device, non_blocking=True))
            total += F.cross_entropy(scores, y.to(device)).item()
            assert (scores.argmax(1).cpu() == y).numpy().shape == (4,)
    return total


@case
def mixed_precision():
    model = small().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(device.type)
    for _ in range(2):
        with torch.autocast(device.type, dtype=torch.bfloat16):
            out = model(torch.randn(3, 4, device=device))
        assert out.dtype == torch.bfloat16
        scaler.scale(out.float().sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return out.float().sum().item()


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner = nn.Linear(4, 4), small()

    def block(self, x):
        return self.inner(x + torch.ones(4, device=x.device))

    def forward(self, x):
        x = self.first(x)
        return sum(checkpoint(self.block, x, use_reentrant=each) for each in (True, False))


@case
def checkpointing():
    return train(Recomputed(), torch.randn(3, 4))


@case
def load_host_data():
    file = io.BytesIO()
    torch.save(torch.ones(3), file)
    data = torch.load(io.BytesIO(file.getvalue()))
    assert data.device.type == "cpu"
    return (data + torch.ones(3, device=data.device)).to(device).sum().item()


@case
def chosen_kernels():
    x = torch.ones(1, 1, 4, 8, device=device)
    fast = [SDPBackend.MATH if device.type == "cpu" else SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel(fast):
        y = F.scaled_dot_product_attention(x, x, x)
    counted = x.float() if device.type == "cpu" else x.int()
    return y.sum().item() + torch.histc(counted, 2, 0, 1)[1].item()


@case
def save_and_resume():
    model = small().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.randn(3, 4, device=device)
    model(x).sum().backward()
    optimizer.step()
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "x": x}, file)
    for location in (None, "cpu", device):
        saved = torch.load(io.BytesIO(file.getvalue()), map_location=location)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        y = saved["x"].to(device) if location == "cpu" else saved["x"]
        model(y + torch.zeros(4, device=y.device)).sum().backward()
        optimizer.step()
    average = copy.deepcopy(model)
    for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
        mean.data.lerp_(weight.data, 0.5)
    return average.cpu()(x.cpu()).detach().numpy().sum().item()


@case
def compiled_and_scripted():
    x = torch.randn(3, 4, device=device)
    model = small().to(device).eval()
    compiled = torch.compile(model, backend="eager")
    assert compiled._orig_mod is model
    outputs = [compiled(x)]
    if hasattr(torch.jit, "script"):  # The newest torch has no TorchScript.
        outputs += [torch.jit.script(model)(x), torch.jit.trace(model, x)(x)]
    return sum((y + torch.ones(2, device=y.device) + model(x)).sum().item() for y in outputs)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * torch.full((4,), 2.0, device=gradient.device) + 0 * x.to(device)


@case
def autograd():
    leaf = torch.randn(4, requires_grad=True)
    y = leaf.to(device)
    y.register_hook(lambda gradient: gradient + torch.zeros(4, device=device))
    Scaled.apply(y).sum().backward()
    (slope,) = torch.autograd.grad((leaf.to(device) ** 2).sum(), leaf)
    rows = torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(y.detach().expand(2, 4))
    return float((leaf.grad + slope).numpy().sum()) + (rows + y).sum().item()


@case
def distributions():
    mean = torch.zeros(3, device=device)
    normal = torch.distributions.Normal(mean, 1.0)
    choice = torch.distributions.Categorical(logits=normal.rsample((2,)))
    spread = torch.distributions.MultivariateNormal(mean, torch.eye(3, device=device))
    return (choice.log_prob(choice.sample()).sum() + spread.log_prob(mean)).item()


@case
def threads():
    model, found = small().to(device).eval(), []
    thread = threading.Thread(target=lambda: found.append(model(torch.ones(4).to(device))))
    thread.start()
    thread.join()
    with ThreadPoolExecutor(1) as pool:
        found.append(pool.submit(lambda: torch.ones(2, device=device)).result())
    return (found[0] + found[1]).sum().item()


@case
def default_devices():
    with torch.device("meta"):
        model = small()
    model.to_empty(device=device).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    with torch.device(device):
        x = torch.randn(3, 4)
        assert torch.get_default_device().type == device.type
    with opscope.default_device(opscope.best_device()):
        y = nn.Linear(2, 2)(torch.ones(2))
    return (model(opscope.to({"x": x.cpu()}, device)["x"]) + y).sum().item()


@case
def sparse_and_legacy():
    x = torch.randn(3, 3, device=device)
    graph = torch.eye(3).to_sparse().to(device)
    y = torch.sparse.mm(graph, x) + torch.FloatTensor([1, 2, 3]).type_as(x)
    y = y + torch.Tensor([1, 2, 3]).to(x) + torch.ones(3).type(x.type()) + x.new(3).zero_()
    bag = nn.EmbeddingBag(5, 3, sparse=True).to(device)
    bag(torch.LongTensor([[1, 2]]).to(device)).sum().backward()
    torch.optim.SparseAdam(bag.parameters()).step()
    return (y + bag.weight[1]).sum().item()


@case
def asks_before_using():
    torch.cuda.manual_seed_all(0)
    torch.xpu.manual_seed_all(0)
    torch.manual_seed(0)
    torch.cuda.empty_cache()
    torch.backends.cudnn.benchmark = True
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        assert torch.cuda.get_device_name(0)
    module = torch.get_device_module(device)
    module.synchronize()
    with module.stream(module.Stream()):
        chosen = "cuda" if torch.cuda.is_available() else "cpu"
        x = torch.ones(2).to(chosen)
    with torch.autocast("cuda", enabled=False), torch.random.fork_rng(devices=[]):
        generator = torch.Generator(device).manual_seed(1)
        noise = torch.randn(2, device=device, generator=generator)
    return x.sum().item() + noise.sum().item()


@case
def catches_errors():
    try:
        x = torch.ones(2).cuda()
    except (AssertionError, RuntimeError):
        x = torch.ones(2)
    y = torch.ones(2, device=device)
    try:
        array = y.numpy()
    except TypeError:
        array = y.cpu().numpy()
    return x.sum().item() + float(array.sum())


if __name__ == "__main__":
    results = {}
    for each in CASES:
        torch.manual_seed(0)
        results[each.__name__] = each()
    print(json.dumps(results))
