from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import opscope
from opscope.devices.move import _Move

Pair = namedtuple("Pair", "tensor label")


@dataclass(frozen=True, slots=True)
class Batch:
    pairs: list
    extra: torch.Tensor = field(init=False, default_factory=lambda: torch.ones(1))


@pytest.fixture
def copying(monkeypatch):
    """Makes a move to the CPU copy, as a move to another device does, so values can be checked."""
    monkeypatch.setattr(_Move, "_copy", lambda _, tensor, layout: tensor.to("cpu", copy=True))


def test_a_tensor_that_is_already_there_is_returned():
    tensor = torch.ones(2, 3, 4, 4, requires_grad=True)
    views = [tensor.detach(), tensor.detach()[0]]
    assert opscope.to(tensor, "cpu") is tensor
    assert all(a is b for a, b in zip(opscope.to(views, "cpu:0"), views, strict=True))


def test_containers_keep_their_types_and_the_original_is_untouched():
    x = torch.ones(2)
    original = {
        "batch": Batch([Pair(x, "a")]),
        "ordered": OrderedDict(x=x),
        "default": defaultdict(list, x=(x, 3, None)),
        "queue": deque([x], maxlen=2),
        "space": SimpleNamespace(x=x),
        "frozen": MappingProxyType({"x": x}),
        "result": x.max(0),
        "other": ["text", b"bytes", range(2), x.shape, Batch],
    }
    moved = opscope.to(original, "meta")
    there = moved["batch"].pairs[0].tensor
    assert there.is_meta
    assert moved["batch"].extra.is_meta
    assert moved["result"].values.is_meta
    assert [type(each) for each in moved.values()] == [type(each) for each in original.values()]
    assert moved["ordered"]["x"] is moved["default"]["x"][0] is moved["queue"][0] is there
    assert moved["space"].x is moved["frozen"]["x"] is there
    assert (moved["default"].default_factory, moved["queue"].maxlen) == (list, 2)
    assert moved["other"] == original["other"]
    assert original["batch"].pairs[0].tensor is original["ordered"]["x"] is x


def test_cycles():
    loop = [torch.ones(1)]
    loop.append({"back": loop})
    moved = opscope.to(loop, "meta")
    assert moved[0].is_meta
    assert moved[1]["back"] is moved


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 6), st.integers(1, 3)), max_size=4))
def test_views_keep_their_values_and_what_they_share(cuts):
    base = torch.arange(24.0).view(6, 4)
    views = [base[start : start + length, ::step] for start, length, step in cuts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_Move, "_copy", lambda _, tensor, layout: tensor.to("cpu", copy=True))
        moved = opscope.to(views, "cpu")
    for each in (*moved, *views):
        each.add_(100)
    assert [each.tolist() for each in moved] == [each.tolist() for each in views]


def test_distant_rows_do_not_bring_the_whole_tensor():
    base = torch.ones(1000, 4)
    first, last = opscope.to([base[0], base[-1]], "meta")
    assert first.untyped_storage().nbytes() == last.untyped_storage().nbytes() == 16


@pytest.mark.usefixtures("copying")
def test_gradients_flow_back():
    alone, shared = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    moved = opscope.to([alone, shared, shared.detach()], "cpu")
    (moved[0] * 2 + moved[1] * 3).sum().backward()
    assert (alone.grad.tolist(), shared.grad.tolist()) == ([2, 2], [3, 3])
    assert moved[1].data_ptr() == moved[2].data_ptr() != shared.data_ptr()


def trained():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    model[0].register_buffer("mean", model[1].running_mean)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    return model, optimizer


def test_a_module_and_its_optimizer_move_in_place_and_stay_tied():
    model, optimizer = trained()
    assert opscope.to((optimizer, model), "meta") == (optimizer, model)
    weight = model[0].weight
    assert all(each.is_meta for each in (*model.state_dict().values(), weight.grad))
    assert isinstance(weight, nn.Parameter)
    assert weight is model[2].weight is optimizer.param_groups[0]["params"][0]
    assert model[0].mean is model[1].running_mean
    assert optimizer.state[weight]["exp_avg"].is_meta
    assert optimizer.state[weight]["step"].is_cpu


@pytest.mark.usefixtures("copying")
def test_training_goes_on_after_a_move():
    def next_weight(move):
        torch.manual_seed(0)
        model, optimizer = trained()
        if move:
            opscope.to(model, "cpu")
            opscope.to(optimizer, "cpu")
        model(torch.randn(3, 2)).sum().backward()
        optimizer.step()
        return model[2].weight

    assert torch.equal(next_weight(move=True), next_weight(move=False))


def test_tied_entries_of_a_state_dict_stay_tied():
    moved = opscope.to(trained()[0].state_dict(), "meta")
    assert moved["0.weight"].untyped_storage() is moved["2.weight"].untyped_storage()


def test_lazy_and_recurrent_modules():
    model = opscope.to(nn.ModuleList([nn.LazyLinear(2), nn.GRU(2, 2)]), "cpu")
    assert model[0](model[1](torch.ones(3, 2))[0]).shape == (3, 2)


def test_memory_format_applies_where_it_fits():
    layout = torch.channels_last
    things = [torch.ones(2, 3, 4, 4), torch.ones(3), nn.Conv2d(3, 2, 2)]
    image, label, convolution = opscope.to(things, "cpu", memory_format=layout, non_blocking=True)
    assert image.stride() == things[0].to(memory_format=layout).stride() != things[0].stride()
    assert convolution.weight.is_contiguous(memory_format=layout)
    assert label is things[1]
    with pytest.raises(RuntimeError, match="rank 4"):
        opscope.to(label, "cpu", memory_format=layout)


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host():
    moved = opscope.to(pack_sequence([torch.ones(2), torch.ones(1)]), "meta")
    assert (moved.data.device.type, moved.batch_sizes.device.type) == ("meta", "cpu")


@pytest.mark.gpu
def test_there_and_back_on_a_real_device():
    model, optimizer = trained()
    base = torch.arange(6.0)
    whole, part, *_ = opscope.to([base, base[2:], model, optimizer], "auto", non_blocking=True)
    part.zero_()
    assert opscope.to(whole, "cpu").tolist() == [0, 1, 0, 0, 0, 0]
    assert opscope.to(whole, "auto") is whole
    model(torch.randn(3, 2, device=whole.device)).sum().backward()
    optimizer.step()
    assert optimizer.state[model[0].weight]["exp_avg"].device == whole.device
