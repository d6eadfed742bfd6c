"""Findings about parts of a model that are written the slow way."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from itertools import groupby

import numpy as np

from opscope.analyses.findings.evidence import Evidence
from opscope.analyses.findings.rules import Found, Needs, Rule
from opscope.analyses.findings.savings import DIFF, Saving, named, shape_at, with_backward
from opscope.analyses.flops.calls import arithmetic_calls
from opscope.derived.operators import top_calls, top_operators
from opscope.derived.phases import Phase, host_phases
from opscope.model.arrays import Rows, any_between, distinct_pairs, group_by, lookup, mask_of
from opscope.model.intervals import IntervalSet
from opscope.model.torch_names import ATEN
from opscope.model.trace import Inputs, Trace

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
_LOOKUPS = ("aten::embedding", "aten::_embedding_bag")
_DENSE_GRADIENTS = ("aten::embedding_dense_backward", "aten::_embedding_bag_dense_backward")
# With fewer queries the scores are small, as in decoding, and a fused kernel has little to save.
_FEWEST_QUERIES = 16


@Rule(needs=Needs.ALL_WORK, shown_by="lines", explains_idle=False)
def manual_attention(
    evidence: Evidence, *, share: float = 0.05, step_ns: int = 200_000
) -> Iterator[Found]:
    """A matmul, a softmax of its result and a matmul of that run as separate operators. Fusing them
    would save {share} of the time, and {step_ns} a step.
    """
    trace, host = evidence.trace, evidence.trace.host
    if "aten::_softmax" not in trace.names:
        return
    is_product = named(trace, *_PRODUCTS)
    products = np.flatnonzero(host.outermost(is_product))
    fused = trace.names_where(lambda name: name.startswith(ATEN) and "attention" in name)
    softmax = np.flatnonzero(named(trace, "aten::_softmax") & ~host.in_subtrees(fused[host.name]))
    following = np.searchsorted(products, softmax)
    rows = np.array([lookup(products, following - 1), softmax, np.append(products, -1)[following]])
    rows = rows[:, (rows >= 0).all(axis=0) & (host.track[rows] == host.track[softmax]).all(axis=0)]
    kinds, number = np.unique([*host.name[rows], *host.inputs[rows]], axis=1, return_inverse=True)
    attends = np.array([_is_attention(trace, *kind) for kind in kinds.T.tolist()], bool)
    first, _, last = top_operators(trace)[rows[:, attends[number.reshape(-1)]]]
    # The fused operator cannot cap its scores, and on a CPU it falls back to this for dropout.
    obstacles = ("aten::tanh",) if evidence.device else ("aten::tanh", "aten::bernoulli_")
    blocked = any_between(np.flatnonzero(named(trace, *obstacles)), first, last)
    calls = top_calls(trace)
    calls = calls[IntervalSet.of(first[~blocked], last[~blocked] + 1).holds(calls)]
    parts = with_backward(trace, calls)
    # A fused kernel still has to do the products.
    kept = np.flatnonzero(is_product & host.in_subtrees(mask_of(parts, len(host))))
    saved = np.repeat([1.0, 0.0], [len(parts), len(kept)])
    saving = Saving.of_calls(evidence, np.append(parts, kept), saved)
    if saving.reaches(share, step_ns):
        yield saving.found(
            "Attention is computed by separate operators, which write out every score. It takes",
            "Call torch.nn.functional.scaled_dot_product_attention, with is_causal=True for a "
            'causal mask. Give transformers attn_implementation="sdpa", and nn.MultiheadAttention '
            f"need_weights=False. {DIFF}",
        )


def _operands(name: str, inputs: Inputs) -> tuple[list[int], list[int]]:
    first = int("add" in name)
    return shape_at(inputs, first), shape_at(inputs, first + 1)


def _is_attention(trace: Trace, before: int, _: int, after: int, *inputs: int) -> bool:
    """From the names of a product, a softmax and a product, and then the inputs of each."""
    scoring, softmax, mixing = (trace.inputs[number] for number in inputs)
    if not softmax.shapes:
        return "bmm" in trace.names[before] and "bmm" in trace.names[after]
    queries, keys = _operands(trace.names[before], scoring)
    weights, values = _operands(trace.names[after], mixing)
    return (
        min(map(len, (queries, keys, values))) >= 2
        and queries[-2] >= _FEWEST_QUERIES
        and weights == [*queries[:-1], keys[-1]]
        and math.prod(weights) == math.prod(shape_at(softmax, 0))
        # A mixture of experts, or of anything else, has no head size that is the same in both.
        and (len(queries) > 2 or values[-1] == queries[-1])
    )


@Rule(needs=Needs.ALL_WORK, shown_by="flops", explains_idle=False)
def no_kv_cache(evidence: Evidence, *, count: int = 4, share: float = 0.1) -> Iterator[Found]:
    """A model with attention runs {count} times in a row with no backward pass, each time on all of
    a sequence that is one token longer. A cache would save {share} of the time.
    """
    trace, host = evidence.trace, evidence.trace.host
    if not any("softmax" in name or "attention" in name for name in trace.names):
        return
    products = np.flatnonzero(host.outermost(named(trace, "aten::mm", "aten::addmm")))
    if not (runs := list(_growing(trace, products, count))):
        return
    backward = np.sort(host.start[host_phases(trace) == Phase.BACKWARD])
    rows = arithmetic_calls(trace).rows
    saved, lengths = np.full(len(rows), np.nan), []
    for calls, tokens in runs:
        start, end = host.start[calls[0]], host.start[calls[-1]] + 1
        if not any_between(backward, start, end):
            during = (host.start[rows] >= start) & (host.start[rows] < end)
            saved[during] = 1 - 1 / np.mean(tokens)
            lengths.append((tokens[0], tokens[-1]))
    if not lengths:
        return
    saving = Saving.of_calls(evidence, rows, saved)
    if saving.reaches(share):
        first, last = max(lengths, key=lambda pair: pair[1] - pair[0])
        yield saving.found(
            f"Each new token runs the model on the whole sequence again, from {first:,} tokens to "
            f"{last:,}. Its matmuls and attention take",
            "Keep each layer's keys and values, and feed the model only the new token. In "
            f"transformers, pass use_cache=True, and past_key_values in a loop of your own. {DIFF}",
        )


def _growing(trace: Trace, products: Rows, count: int) -> Iterator[tuple[Rows, list[int]]]:
    """Runs of the products with one weight whose input grows by a token a pass, and its lengths."""
    host = trace.host
    names, inputs, signature = distinct_pairs(host.name[products], host.inputs[products])
    height, weight = np.zeros((2, len(names)), np.int64)
    weights: dict[tuple[int, ...], int] = defaultdict(lambda: len(weights))
    for number, (name, given) in enumerate(zip(names.tolist(), inputs.tolist(), strict=True)):
        left, right = _operands(trace.names[name], trace.inputs[given])
        height[number], weight[number] = (left or [0])[0], weights[tuple(right)]
    varies = (np.bincount(weight) >= count)[weight] & (height > 0)
    chosen = np.flatnonzero(varies[signature])
    for calls in group_by(chosen, weight[signature[chosen]]):
        heights = height[signature[calls]]
        passes = np.flatnonzero(np.diff(heights, prepend=0))
        ends, at = np.append(passes[1:], len(calls)), 0
        for batch, same in groupby(np.diff(heights[passes]).tolist()):
            run = slice(at, (at := at + len(list(same))) + 1)
            sizes, repeats = heights[passes[run]], (ends - passes)[run]
            # Every pass has the same layers, although the recording may cut the first or last.
            regular = batch > 0 and len(sizes) >= count and len(set(repeats[1:-1].tolist())) == 1
            if regular and sizes[0] % batch == 0:
                yield products[calls[passes[run][0] : ends[run][-1]]], (sizes // batch).tolist()


@Rule(needs=Needs.ALL_WORK, shown_by="ops", explains_idle=False)
def dense_embedding_gradients(
    evidence: Evidence,
    *,
    size: int = 1_000_000,
    rows_share: float = 0.1,
    share: float = 0.2,
) -> Iterator[Found]:
    """A step looks up at most {rows_share} of the rows of an embedding of {size} numbers, but makes
    a gradient for all of them. That and the update take {share} of the time.
    """
    trace, host = evidence.trace, evidence.trace.host
    if not any(name in trace.names for name in _DENSE_GRADIENTS):
        return
    dense = host.with_descendants(named(trace, *_DENSE_GRADIENTS)) > 0
    nodes = np.flatnonzero(host.outermost(dense & (host.forward >= 0)))
    lookups = lookup(host.nearest(named(trace, *_LOOKUPS)), host.forward[nodes])
    nodes, lookups = nodes[lookups >= 0], lookups[lookups >= 0]
    # A table with another use, as the output layer, has a dense gradient whatever the lookup does.
    others = mask_of(host.forward[host.forward >= 0], len(host))
    others &= ~host.in_subtrees(named(trace, *_LOOKUPS))
    used_elsewhere = [
        shape
        for number in np.unique(host.inputs[others]).tolist()
        for argument in trace.inputs[number].shapes or ()
        # A list of tensors has a list of shapes.
        for shape in (argument, *(argument if isinstance(argument, list) else ()))
    ]
    tables: dict[tuple[int, ...], int] = {}
    chosen = []
    for number in np.unique(host.inputs[lookups]).tolist():
        table, indices = (shape_at(trace.inputs[number], position) for position in (0, 1))
        few = table and math.prod(indices) <= rows_share * table[0]
        if few and math.prod(table) >= size and table not in used_elsewhere:
            tables[tuple(table)] = max(math.prod(indices), tables.get(tuple(table), 0))
            chosen.append(number)
    if not tables:
        return
    of_table = np.array([_share_of(inputs, tables) for inputs in trace.inputs])[host.inputs]
    late = np.isin(host_phases(trace), (Phase.BACKWARD, Phase.OPTIMIZER))
    updates = host.outermost((of_table > 0) & late & trace.names_starting(ATEN)[host.name])
    nodes = nodes[np.isin(host.inputs[lookups], chosen)]
    saved = np.append(of_table[updates], np.ones(len(nodes)))
    saving = Saving.of_calls(evidence, np.append(np.flatnonzero(updates), nodes), saved)
    if saving.reaches(share):
        largest = max(tables, key=math.prod)
        yield saving.found(
            f"A lookup reads {tables[largest]:,} of an embedding's {largest[0]:,} rows, but its "
            "gradient and update cover them all. That takes",
            "Build it with sparse=True, and update it with SGD, Adagrad or SparseAdam. Those then "
            f"leave unused rows alone, which changes momentum and rules out weight decay. {DIFF}",
        )


def _share_of(inputs: Inputs, tables: Container[tuple[int, ...]]) -> float:
    """How much of a call's first argument, a tensor or a list of them, is one of the tables."""
    first = inputs.shapes[0] if inputs.shapes else []
    shapes = first if first and isinstance(first[0], list) else [first]
    whole = sum(math.prod(shape) for shape in shapes)
    return sum(math.prod(s) for s in shapes if tuple(s) in tables) / whole if whole > 0 else 0
