"""The rules for products and for embeddings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import layers, ops

from compressproj.importers.onnx import loops, slicing, steps
from compressproj.importers.onnx.arithmetic import floats
from compressproj.importers.onnx.elementwise import combined, reduced
from compressproj.importers.onnx.interpreter import Node, rule_for
from compressproj.importers.onnx.trace import Ids, Refusal, View
from compressproj.layers import ProjectionLayer
from compressproj.structures import BlockDiagonal

Labels = Sequence[object]


@rule_for("MatMul", "Gemm")
def _matmul(node: Node) -> View:
    (a, b, *_), options, bias = node.inputs, node.options, node.given(2)
    if node.dtypes[0].kind != "f":
        floats(node)
    left = [*range(2 - a.ndim, 0), *("ki" if options.get("transA") else "ik")][-a.ndim :]
    right = (
        [*range(2 - b.ndim, 0), *("jk" if options.get("transB") else "kj")] if b.ndim > 1 else ["k"]
    )
    result = [*range(2 - max(a.ndim, b.ndim), 0), *(x for x in "ij" if x in left + right)]
    b = _times(b, options.get("alpha", 1))
    y = contracted(a if isinstance(b, View) else node.x, left, b, right, result)
    return y if bias is None else combined(ops.add, y, _times(bias, options["beta"]))


def _times(x: Any, factor: float) -> Any:
    if factor == 1:
        return x
    return combined(ops.multiply, x, factor) if isinstance(x, View) else x * factor


@rule_for("Einsum")
def _einsum(node: Node) -> View:
    floats(node)
    equation = node.options["equation"].replace(" ", "").replace("...", ".")
    given, arrow, wanted = equation.partition("->")
    terms = given.split(",")
    if len(terms) > 2 or any(len(set(term)) < len(term) for term in terms):
        raise Refusal(f"its equation {node.options['equation']} is no product of two tensors")
    if not arrow:
        wanted = "." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))

    def labels(term: str, rank: int) -> list[object]:
        named = len(term.replace(".", ""))
        return [each for c in term for each in (range(named - rank, 0) if c == "." else c)]

    operands = [*node.inputs, np.float32(1)][:2]
    left, right = (labels(term, x.ndim) for term, x in zip([*terms, ""], operands, strict=False))
    return contracted(operands[0], left, operands[1], right, labels(wanted, len(node.shapes[0])))


def contracted(a: Any, left: Labels, b: Any, right: Labels, result: Labels) -> View:
    """The sum, over the labels that the `result` lacks, of the product of two tensors."""
    if not isinstance(a, View):
        a, left, b, right = b, right, a, left
    own = [label for label, size in zip(left, a.shape, strict=True) if size != 1]
    other = [label for label, size in zip(right, b.shape, strict=True) if size != 1]
    if isinstance(b, View) or not other or not set(own) ^ set(other) <= set(result):
        every = list(dict.fromkeys([*result, *own, *other]))
        y = combined(ops.multiply, a.aligned(left, every), a.trace.view(b).aligned(right, every))
        return reduced(ops.sum, y, range(len(result), len(every))).aligned(every, result)
    groups = [label for label in other if label in own and label in result]
    summed = [label for label in other if label not in result]
    made = [label for label in other if label not in own]
    leading = [left[axis] for axis in a.order() if left[axis] in own and left[axis] not in other]
    x = a.aligned(left, leading + groups + summed)
    weights = np.squeeze(b).transpose([other.index(label) for label in groups + summed + made])
    shape = x.ids.shape[: len(leading + groups)] + weights.shape[len(groups + summed) :]
    kernel = weights.reshape(
        math.prod(weights.shape[: len(groups)]), -1, math.prod(shape[len(leading + groups) :])
    )
    ids = x.ids.reshape(*(n for n in x.ids.shape[: len(leading)] if n != 1), -1)
    y = x.with_ids(projected(x, ids, kernel).reshape(shape))
    return y.aligned(leading + groups + made, result)


def projected(x: View, ids: Ids, kernel: np.ndarray, bias: np.ndarray | None = None) -> Ids:
    """The last axis of `ids`, which are those of `x`, times a `kernel` of `[groups, in, out]`."""
    if len(kernel) == 1:
        order = feature_order(ids)
        ids, kernel = ids[..., order], kernel[:, order]
    shape = (*ids.shape[:-1], len(kernel) * kernel.shape[2])
    return x.trace.add(dense, [ids], shape, clock=x.clock, kernel=kernel, offset=bias).ids


def feature_order(ids: Ids) -> np.ndarray:
    """The order in which the entries of the last axis lie. Weights can take it at no cost."""
    return np.argsort(ids[tuple(size // 2 for size in ids.shape[:-1])], kind="stable")


def dense(new: Any, x: Any, kernel: np.ndarray, offset: np.ndarray | None) -> Any:
    (groups, _, units), bias = kernel.shape, [] if offset is None else [offset]
    options = {"use_bias": bool(bias), "weights": [kernel[0] if groups == 1 else kernel, *bias]}
    if groups == 1:
        return new(layers.Dense, units, tied=True, **options)(x)
    return new(ProjectionLayer, groups * units, BlockDiagonal(groups), **options)(x)


@rule_for("Gather")
def _gather(node: Node) -> Any:
    table, indices = node.inputs
    if step := loops.step_at(node):
        return step
    if isinstance(table, View) or not isinstance(indices, View):
        return slicing.gathered(node)
    table = np.moveaxis(node.constant(0), axis := node.options["axis"] % table.ndim, 0)
    if table.dtype.kind != "f":
        raise Refusal(f"it looks up {table.dtype}, where only floats are read")
    rows, (ids, restore) = table.reshape(len(table), -1), steps.rows(indices)

    def make(new: Any, x: Any, rows: np.ndarray) -> Any:
        x = ops.squeeze(x, -1) if ids.size == 1 and x.ndim > 2 else x
        return new(layers.Embedding, *rows.shape, weights=[rows], tied=True)(x)

    has_steps = ids.size == 1 and node.trace.clock_of([ids], indices.clock)
    shape = (*(() if has_steps else ids.shape), rows.shape[1])
    made = node.trace.add(make, [ids], shape, clock=indices.clock, rows=rows).ids
    places = np.arange(rows.shape[1]).reshape(table.shape[1:])
    y = View(node.trace, np.add.outer(restore(made[..., 0]), places), table.dtype, indices.timing)
    own, others = [f"index {i}" for i in range(indices.ndim)], list(range(table.ndim - 1))
    return y.aligned([*own, *others], [*others[:axis], *own, *others[axis:]])
