"""The rules for products and for embeddings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import layers, ops

from compressproj.importers.onnx import loops, rearranging, steps
from compressproj.importers.onnx.arithmetic import floats
from compressproj.importers.onnx.elementwise import combined, reduced
from compressproj.importers.onnx.interpreter import Node, rule_for
from compressproj.importers.onnx.trace import Ids, Refusal, View
from compressproj.layers import ProjectionLayer
from compressproj.structures import BlockDiagonal

Labels = Sequence[object]


@rule_for("MatMul")
def _matmul(node: Node) -> View:
    a, b = node.inputs
    if node.dtypes[0].kind != "f":
        floats(node)
    left = [*range(2 - a.ndim, 0), "row", "sum"][-a.ndim :]
    right = [*range(2 - b.ndim, 0), "sum", "column"][: b.ndim if b.ndim > 1 else 1]
    result = [
        *range(2 - max(a.ndim, b.ndim), 0),
        *(x for x in ("row", "column") if x in left + right),
    ]
    return contracted(a, left, b, right, result)


@rule_for("Gemm")
def _gemm(node: Node) -> View:
    (a, b, *bias), options = node.inputs, node.options
    left, right = ("ki" if options["transA"] else "ik"), ("jk" if options["transB"] else "kj")
    scale = options["alpha"]
    b, scale = (b * scale, 1) if isinstance(b, np.ndarray) else (b, scale)
    y = contracted(
        a if isinstance(a, View) or isinstance(b, View) else node.x, left, b, right, "ij"
    )
    y = y if scale == 1 else combined(ops.multiply, y, scale)
    for c in (each for each in bias if each is not None):
        beta = options["beta"]
        scaled = (
            c if beta == 1 else combined(ops.multiply, c, beta) if isinstance(c, View) else c * beta
        )
        y = combined(ops.add, y, scaled)
    return y


@rule_for("Einsum")
def _einsum(node: Node) -> View:
    floats(node)
    given, arrow, wanted = (
        node.options["equation"].replace(" ", "").replace("...", ".").partition("->")
    )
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
    return x.with_ids(projected(x, ids, kernel).reshape(shape)).aligned(
        leading + groups + made, result
    )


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
    if groups == 1:
        return new(layers.Dense, units, use_bias=bool(bias), weights=[kernel[0], *bias], tied=True)(
            x
        )
    options = {"use_bias": bool(bias), "weights": [kernel, *bias]}
    return new(ProjectionLayer, groups * units, BlockDiagonal(groups), **options)(x)


@rule_for("Gather")
def _gather(node: Node) -> Any:
    table, indices = node.inputs
    if step := loops.step_at(node):
        return step
    if not isinstance(indices, View):
        return rearranging.gathered(node)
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
    firsts = restore(made[..., 0])
    y = View(
        node.trace,
        np.add.outer(firsts, np.arange(rows.shape[1]).reshape(table.shape[1:])),
        table.dtype,
        indices.timing,
    )
    own, others = [f"index {i}" for i in range(indices.ndim)], list(range(table.ndim - 1))
    return y.aligned([*own, *others], [*others[:axis], *own, *others[axis:]])
