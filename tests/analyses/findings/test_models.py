import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.traces import TraceBuilder


def by_hand(x):
    return (x @ x.mT / 4).masked_fill(torch.ones(512, 512).triu(1).bool(), -9).softmax(-1) @ x


@pytest.mark.parametrize(
    ("attend", "expected"),
    [
        (by_hand, True),
        (lambda x: torch.einsum("bhqk,bhkd->bhqd", (x @ x.mT * 2 + 1).softmax(-1), x), True),
        (lambda x: nn.MultiheadAttention(8, 2, batch_first=True)(x[0], x[0], x[0])[0], True),
        (lambda x: functional.scaled_dot_product_attention(x, x, x), False),
        (lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1), False),
        (lambda x: functional.dropout((x @ x.mT).softmax(-1), 0.1) @ x, False),
        (lambda x: (x @ x.mT).tanh().softmax(-1) @ x, False),
        (lambda x: (x @ torch.ones(8, 512)).softmax(-1) @ torch.ones(512, 3), False),
    ],
    ids=["masked", "einsum", "need_weights", "fused", "fallback", "dropout", "capped", "gate"],
)
def test_attention_by_hand(advice_on, attend, expected):
    x = torch.randn(2, 4, 512, 8, requires_grad=True)
    assert ("manual_attention" in advice_on(lambda: attend(x).sum().backward())) == expected


def test_on_a_device_all_but_the_products_is_at_stake_even_without_shapes(tmp_path, advice):
    builder = TraceBuilder().step(1, 0, 4100)
    for number, name in enumerate(["aten::bmm", "aten::div", "aten::_softmax", "aten::bmm"]):
        builder.op(name, 10 * number, 9).kernel("k", 5 + 1000 * number, 1000, launched=10 * number)
    builder.runtime("cudaDeviceSynchronize", 50, 3960)
    assert advice(builder.load(tmp_path))["manual_attention"].at_stake_us == 2000


@pytest.mark.parametrize(
    ("lengths", "trains", "expected"),
    [
        (range(100, 106), False, True),
        ([1] * 6, False, False),
        ([100, 101, 103, 104, 108, 109], False, False),
        (range(100, 106), True, False),
    ],
    ids=["no cache", "cache", "sorted prompts", "curriculum"],
)
@pytest.mark.parametrize("batch", [1, 3])
def test_generation_without_a_cache(advice_on, lengths, trains, expected, batch):
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0)

    def generate():
        for length in lengths:
            with torch.set_grad_enabled(trains):
                result = layer(torch.ones(length, batch, 256))
            if trains:
                result.sum().backward()

    found = advice_on(generate, steps=1).get("no_kv_cache")
    assert bool(found and "from 100 tokens to 105" in found.message) == bool(found) == expected


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    "case", ["dense", "foreach", "sparse", "tied", "tied in pieces", "in a list", "all rows"]
)
def test_dense_gradients_of_a_large_embedding(advice_on, kind, case):
    table = kind(200_000, 16, sparse=case == "sparse")
    optimizer = torch.optim.SGD(table.parameters(), 0.1, foreach=case == "foreach")

    def step():
        found = table(torch.randint(200_000, (8, 5000 if case == "all rows" else 2)))
        pieces = table.weight.chunk(1 if case == "tied" else 2) if "tied" in case else ()
        if case == "in a list":
            found = found + torch._foreach_norm([table.weight])[0]
        sum((found @ piece.T).sum() for piece in pieces or [torch.ones(1, 16)]).backward()
        optimizer.step()
        optimizer.zero_grad()

    found = advice_on(step).get("dense_embedding_gradients")
    assert bool(found) == (case in ("dense", "foreach"))
    assert not found or "16 of an embedding's 200,000 rows" in found.message
