"""The arithmetic and the least memory traffic of one call, from its recorded arguments.

A multiplication with its addition is two FLOPs. Biases, scaling and softmax are not counted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple

from opscope.model.dtypes import dtype_of
from opscope.model.trace import Inputs

Shape = list[int]


class CallCost(NamedTuple):
    """What one call does."""

    flops: int
    #: Each operand read once and each result written once; None for a dtype of unknown size.
    bytes: int | None
    dtype: str | None
    #: Whether it is a convolution in groups, as a depthwise one is.
    is_grouped: bool = False


class _NotCountableError(Exception):
    """The recorded arguments do not settle the count."""


@dataclass(frozen=True)
class _Call:
    inputs: Inputs
    arguments: tuple[str, ...] | None

    def shape(self, position: int, dimensions: int | None = None) -> Shape:
        """A dense tensor's sizes. A nested tensor is recorded without any."""
        shapes = self.inputs.shapes
        shape = shapes[position] if position < len(shapes) else None
        if not isinstance(shape, list) or not shape or len(shape) != (dimensions or len(shape)):
            raise _NotCountableError
        if not all(isinstance(size, int) and 0 <= size < 2**63 for size in shape):
            raise _NotCountableError
        return shape

    def elements(self, position: int) -> int:
        """Of an optional tensor: none if it was not given."""
        try:
            return prod(self.shape(position))
        except _NotCountableError:
            return 0

    def argument(self, position: int) -> str:
        """A non-tensor argument as text; empty if it was not recorded."""
        return self.arguments[position] if self.arguments and position < len(self.arguments) else ""

    def integers(self, position: int, length: int) -> list[int]:
        """An argument such as ``[2, 2]`` or ``True``. One value stands for all, as in torch."""
        text = self.argument(position).replace("True", "1").replace("False", "0")
        try:
            values = [int(word) for word in text.strip("[]").split(",")]
        except ValueError as error:
            raise _NotCountableError from error
        if len(values) not in (1, length):
            raise _NotCountableError
        return values * (length // len(values))

    def cost(self, flops: int, elements: int, typed_like: int, more_bytes: int = 0) -> CallCost:
        recorded = self.inputs.dtypes[typed_like] if typed_like < len(self.inputs.dtypes) else ""
        if dtype := dtype_of(recorded):
            return CallCost(flops, elements * dtype.size + more_bytes, dtype.name)
        return CallCost(flops, None, recorded or None)


def _product(
    call: _Call, *, first: int = 0, result_bytes: int | None = None, sums_batch: bool = False
) -> CallCost:
    """Matrices, batches of them, or vectors. With ``first`` at 1, argument 0 is added in."""
    left, right = call.shape(first), call.shape(first + 1)
    inner, columns = (right[0], 1) if len(right) == 1 else right[-2:]
    if inner != left[-1]:
        raise _NotCountableError  # Packed operands, such as two 4-bit values in a byte.
    results = prod(left[-2:-1] if sums_batch else left[:-1]) * columns
    read = prod(left) + prod(right) + (call.elements(0) if first else 0)
    flops = 2 * prod(left) * columns
    if result_bytes is None:
        return call.cost(flops, read + results, first)
    return call.cost(flops, read, first, results * result_bytes)


def _convolution(call: _Call) -> CallCost:
    image, weight = call.shape(0), call.shape(1)
    rank = len(weight) - 2
    if rank < 1 or len(image) != len(weight):
        raise _NotCountableError
    stride, padding, dilation = (call.integers(position, rank) for position in (3, 4, 5))
    [transposed], [groups] = call.integers(6, 1), call.integers(8, 1)
    if min(stride) < 1:
        raise _NotCountableError
    reach = [d * (k - 1) + 1 - 2 * p for d, k, p in zip(dilation, weight[2:], padding, strict=True)]
    axes = list(zip(image[2:], stride, reach, strict=True))
    if transposed:
        extra = call.integers(7, rank)
        sizes = [(n - 1) * s + r + e for (n, s, r), e in zip(axes, extra, strict=True)]
        result = [image[0], weight[1] * groups, *sizes]
    else:
        result = [image[0], weight[0], *(max((n - r) // s + 1, 0) for n, s, r in axes)]
    elements = prod(image) + prod(weight) + call.elements(2) + prod(result)
    cost = call.cost(_one_pass(image if transposed else result, weight), elements, 0)
    return cost._replace(is_grouped=groups > 1)


def _convolution_backward(call: _Call) -> CallCost:
    gradient, image, weight = call.shape(0), call.shape(1), call.shape(2)
    [transposed], [groups] = call.integers(7, 1), call.integers(9, 1)
    for_image, for_weight, _ = call.integers(10, 3)
    # Each gradient multiplies the same pairs as the forward pass did. torch's FlopCounterMode
    # takes the weight gradient of a grouped convolution for an ungrouped one, `groups` times more.
    passes = for_image + for_weight
    elements = prod(gradient) + passes * (prod(image) + prod(weight))
    cost = call.cost(passes * _one_pass(image if transposed else gradient, weight), elements, 0)
    return cost._replace(is_grouped=groups > 1)


def _one_pass(anchored: Shape, weight: Shape) -> int:
    """The whole weight is applied once at each position of the ``anchored`` tensor."""
    return 2 * anchored[0] * prod(anchored[2:]) * prod(weight)


def _attention(call: _Call, *, name: str, mask_at: int) -> CallCost:
    """``mask_at`` is the position of ``is_causal``, or of ``custom_mask_type``."""
    backward, heads_first = name.endswith("_backward"), name.startswith("_scaled_dot_product")
    first, axis = int(backward), 2 if heads_first else 1
    query, key, value = (call.shape(first + offset, 4) for offset in range(3))
    # Jagged sequences are packed into one, and their lengths are in a tensor that is not recorded.
    if name in ATTENTION_OFFSETS and call.elements(ATTENTION_OFFSETS[name]) > 2:
        raise _NotCountableError
    rows, columns = query[axis], key[axis]
    # A kernel skips the scores that a causal mask hides. As is usual, a square counts as half.
    twice_scores, side = 2 * rows * columns, min(rows, columns)
    mask = call.argument(mask_at)
    # FlashAttention on a device ends its diagonal at the last key; the others start at the first.
    if mask == "2" or (mask == "True" and "flash" in name and "for_cpu" not in name):
        twice_scores = side * (2 * columns - side)
    elif mask in ("1", "True"):
        twice_scores = side * (2 * rows - side)
    twice_scores *= query[0] * query[3 - axis]
    elements = prod(query) + prod(key) + prod(value) + prod(query[:3]) * value[3]
    if backward:
        # The scores are computed again, and each of the two products has two gradients.
        return call.cost(twice_scores * (3 * query[3] + 2 * value[3]), 2 * elements, first)
    return call.cost(twice_scores * (query[3] + value[3]), elements, first)


def _no_formula(call: _Call) -> CallCost:
    raise _NotCountableError


#: The position of the argument that asks for a causal mask, by operator.
ATTENTION_MASKS = {
    "_scaled_dot_product_flash_attention": 4,
    "_scaled_dot_product_flash_attention_backward": 11,
    "_scaled_dot_product_flash_attention_for_cpu": 4,
    "_scaled_dot_product_flash_attention_for_cpu_backward": 7,
    "_scaled_dot_product_efficient_attention": 6,
    "_scaled_dot_product_efficient_attention_backward": 11,
    "_scaled_dot_product_cudnn_attention": 6,
    "_scaled_dot_product_cudnn_attention_backward": 14,
    "_scaled_dot_product_fused_attention_overrideable": 5,
    "_scaled_dot_product_fused_attention_overrideable_backward": 13,
    "_scaled_dot_product_attention_math_for_mps": 5,
    "_flash_attention_forward": 8,
    "_flash_attention_backward": 11,
    "_efficient_attention_forward": 9,
    "_efficient_attention_backward": 14,
}
#: The position of the offsets of packed sequences, for the operators that take them.
ATTENTION_OFFSETS = {
    "_scaled_dot_product_flash_attention_backward": 6,
    "_scaled_dot_product_cudnn_attention_backward": 9,
    "_scaled_dot_product_fused_attention_overrideable_backward": 8,
    "_flash_attention_forward": 3,
    "_flash_attention_backward": 6,
    "_efficient_attention_forward": 4,
    "_efficient_attention_backward": 6,
}
_TABLE: list[tuple[str, Callable[[_Call], CallCost], list[str]]] = [
    ("matmul", _product, ["mm", "bmm", "mv", "dot", "vdot"]),
    (
        "matmul",
        partial(_product, first=1),
        ["addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_", "addmv", "addmv_"],
    ),
    ("matmul", partial(_product, first=1, sums_batch=True), ["addbmm", "addbmm_"]),
    ("matmul", partial(_product, result_bytes=4), ["_int_mm"]),
    # The dtype of the result is not recorded; 16 bits is the usual choice.
    ("matmul", partial(_product, result_bytes=2), ["_scaled_mm", "_scaled_mm_v2"]),
    ("convolution", _convolution, ["convolution", "_convolution", "convolution_overrideable"]),
    ("convolution", _convolution_backward, ["convolution_backward"]),
    *(
        ("attention", partial(_attention, name=name, mask_at=position), [name])
        for name, position in ATTENTION_MASKS.items()
    ),
    # Listed so that a report can say what it left out.
    (
        "matmul",
        _no_formula,
        [
            *("_grouped_mm", "_scaled_grouped_mm", "_weight_int4pack_mm", "_weight_int8pack_mm"),
            *("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn"),
            *("mkldnn_rnn_layer_backward", "_cudnn_rnn_backward", "miopen_rnn_backward"),
        ],
    ),
    ("attention", _no_formula, ["_cudnn_attention_forward", "_cudnn_attention_backward"]),
    (
        "convolution",
        _no_formula,
        [
            "cudnn_convolution_backward",
            "miopen_convolution_backward",
            "mkldnn_convolution_backward",
        ],
    ),
]
_FORMULAS = {f"aten::{name}": formula for _, formula, names in _TABLE for name in names}
#: ``matmul``, ``convolution`` or ``attention``, by operator.
KINDS = {f"aten::{name}": kind for kind, _, names in _TABLE for name in names}


def cost_of(name: str, inputs: Inputs, arguments: tuple[str, ...] | None) -> CallCost | None:
    """The cost of a call of one of ``KINDS``, or None where the trace does not settle it."""
    try:
        return _FORMULAS[name](_Call(inputs, arguments))
    except _NotCountableError:
        return None
