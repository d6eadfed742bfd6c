import contextlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._device import _device_constructors
from torch.utils.data import DataLoader, Sampler, TensorDataset, random_split

import opscope
from opscope.devices.default import FACTORIES, UNSEEN_FACTORIES

POINTERS, INDICES, VALUES, BLOCKS = [0, 1], [0], [1.0], [[[1.0]]]
ARGUMENTS = {
    "empty_permuted": ((2, 3), (1, 0)),
    "empty_quantized": ((2,), torch.empty(1)),
    "empty_strided": ((2,), (1,)),
    "full": ((2,), 1.5),
    "linspace": (0, 1, 3),
    "logspace": (0, 1, 3),
    "nested_tensor": ([[1.0], [2.0, 3.0]],),
    "randint": (5, (2,)),
    "range": (0, 3),
    "sparse_coo_tensor": ([INDICES], VALUES, (1,)),
    "sparse_compressed_tensor": (POINTERS, INDICES, VALUES, (1, 1)),
    "sparse_csr_tensor": (POINTERS, INDICES, VALUES, (1, 1)),
    "sparse_csc_tensor": (POINTERS, INDICES, VALUES, (1, 1)),
    "sparse_bsr_tensor": (POINTERS, INDICES, BLOCKS, (1, 1)),
    "sparse_bsc_tensor": (POINTERS, INDICES, BLOCKS, (1, 1)),
    "tril_indices": (2, 2),
    "triu_indices": (2, 2),
}
KEYWORDS = {"sparse_compressed_tensor": {"layout": torch.sparse_csr}}
EVERY_FACTORY = [(owner, name) for owner, names in FACTORIES.items() for name in names]
EVERY_FACTORY += UNSEEN_FACTORIES


@pytest.fixture(autouse=True)
def _no_default_left():
    before = torch.zeros
    yield
    opscope.set_default_device(None)
    assert torch.zeros is before


def where():
    return torch.zeros(1).device.type


def outcome(context, create):
    with context:
        try:
            made = create()
        except Exception as error:
            return type(error)
    return made.device, made.dtype, made.layout, made.requires_grad


def test_covers_the_factories_that_torch_does():
    assert {getattr(owner, name) for owner, name in EVERY_FACTORY} >= _device_constructors()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("owner", "name"), EVERY_FACTORY, ids=[name for _, name in EVERY_FACTORY])
@pytest.mark.parametrize("explicit", [{}, {"device": None}, {"device": "cpu"}], ids=str)
def test_each_factory_agrees_with_torch(owner, name, explicit):
    def create():
        return getattr(owner, name)(
            *ARGUMENTS.get(name, (3,)), **KEYWORDS.get(name, {}), **explicit
        )

    expected = outcome(torch.device("meta"), create)
    assert outcome(opscope.default_device("meta"), create) == expected
    if name not in ("empty_quantized", "nested_tensor", "range"):
        assert expected[0].type == (explicit.get("device") or "meta")


HOST = torch.ones(2)


@pytest.mark.parametrize(
    "create",
    [
        lambda: torch.zeros_like(HOST),
        lambda: HOST.new_ones(2),
        lambda: torch.as_tensor(HOST),
        lambda: torch.from_numpy(HOST.numpy()),
        lambda: torch.Tensor(2),
        lambda: torch.normal(0.0, 1.0, (2,)),
        lambda: torch.randn(2, generator=torch.Generator(), requires_grad=True),
        lambda: torch.signal.windows.hann(4),
        lambda: nn.Linear(2, 2).weight,
        lambda: nn.LSTM(2, 2).weight_hh_l0,
        lambda: nn.BatchNorm1d(2).num_batches_tracked,
        lambda: torch.empty(0, device=torch.get_default_device()),
    ],
)
def test_other_ways_to_make_a_tensor_agree_with_torch(create):
    expected = outcome(torch.device("meta"), create)
    assert isinstance(expected, tuple)
    assert outcome(opscope.default_device("meta"), create) == expected


def test_nests_and_restores_after_an_exception():
    opscope.set_default_device("meta")
    with opscope.default_device("cpu"):
        with contextlib.suppress(KeyError), opscope.default_device("meta") as device:
            assert (where(), device) == ("meta", torch.device("meta"))
            raise KeyError
        assert where() == "cpu"
    assert where() == "meta"
    opscope.set_default_device(None)
    assert where() == "cpu"


def test_yields_to_torchs_own_default():
    with opscope.default_device("cpu"), torch.device("meta"):
        assert where() == torch.get_default_device().type == "meta"
    with torch.device("meta"), opscope.default_device("cpu"):
        assert where() == "meta"


def test_an_absent_device_changes_nothing():
    with pytest.raises(opscope.OpscopeError, match="Devices here: cpu"):
        opscope.set_default_device("cuda:99")
    assert where() == "cpu"


def test_threads():
    with ThreadPoolExecutor(1) as earlier, ThreadPoolExecutor(1) as inside:
        earlier.submit(where).result()
        with opscope.default_device("meta"):
            assert inside.submit(where).result() == "meta"
            assert earlier.submit(where).result() == "cpu"
        assert inside.submit(where).result() == "cpu"
        opscope.set_default_device("meta")
        assert earlier.submit(where).result() == "meta"


def test_blocks_in_two_threads_keep_apart():
    together = threading.Barrier(2)

    def within(device):
        with opscope.default_device(device):
            together.wait(30)
            found = where()
            together.wait(30)
        return found

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(within, ["meta", "cpu"])) == ["meta", "cpu"]


class Shuffler(Sampler):
    def __iter__(self):
        return iter(torch.randperm(8).tolist())


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    "options",
    [{"shuffle": True}, {"shuffle": True, "pin_memory": True}, {"sampler": Shuffler()}],
    ids=["shuffle", "pinned", "own sampler"],
)
@pytest.mark.parametrize("data", [list(range(8)), torch.arange(8)], ids=["list", "tensor"])
def test_data_loaders_give_the_same_batches(data, options):
    def batches():
        torch.manual_seed(0)
        (part,) = random_split(data, [8])
        return [batch.tolist() for batch in DataLoader(part, batch_size=4, **options)]

    expected = batches()
    with opscope.default_device("meta"):
        assert batches() == expected


class Made(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return where()


@pytest.mark.skipif("fork" not in torch.multiprocessing.get_all_start_methods(), reason="no fork")
def test_workers_stay_on_the_host():
    with opscope.default_device("meta"):
        assert list(DataLoader(Made(), None)) == ["meta"]
        workers = DataLoader(Made(), None, num_workers=1, multiprocessing_context="fork")
        assert list(workers) == ["cpu"]


def test_pinning_a_tensor_that_is_already_there():
    with opscope.default_device("meta"):
        tensor = torch.ones(2)
        assert tensor.pin_memory() is tensor


def test_the_same_operators_run():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()

    def operators(context):
        with context, torch.no_grad(), torch.profiler.profile() as profile:
            layer(torch.ones(2, 3, 8))
        return [event.name for event in profile.events()]

    plain = operators(contextlib.nullcontext())
    assert "aten::_transformer_encoder_layer_fwd" in plain
    assert operators(opscope.default_device("cpu")) == plain
    assert operators(torch.device("cpu")) != plain


def plus_ones(x):
    return x + torch.ones(2, device=x.device)


def test_pickle_and_torchscript():
    with opscope.default_device("cpu"):
        assert pickle.loads(pickle.dumps(torch.ones)) is torch.ones
        if hasattr(torch.jit, "script"):  # The newest torch has no TorchScript.
            assert torch.jit.script(plus_ones)(torch.ones(2)).tolist() == [2, 2]


def test_compiled_code_follows_the_default_of_each_call():
    def make(x):
        return x + 1, torch.ones(2), torch.tensor([x[0], x[1]], device="cpu")

    with opscope.default_device("meta"):
        compiled = torch.compile(make, backend="eager", fullgraph=True)
        assert compiled(HOST)[1].is_meta
    assert compiled(HOST)[1].is_cpu
    with opscope.default_device("meta"):
        assert compiled(HOST)[1].is_meta
    with opscope.default_device("cpu"):
        assert compiled(HOST)[1].is_cpu


@pytest.mark.gpu
def test_training_on_a_real_device_with_shuffling_and_pinning():
    with opscope.default_device("auto") as device:
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        data = TensorDataset(torch.randn(8, 4, generator=torch.Generator().manual_seed(0)))
        for (x,) in DataLoader(data, 4, shuffle=True, pin_memory=True):
            model(x).sum().backward()
            optimizer.step()
        assert x.device.type == model.weight.device.type == device.type != "cpu"
        assert torch.empty(2, pin_memory=True).is_pinned()
