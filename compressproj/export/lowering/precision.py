"""A program computes in float32 alone. Whatever needs more digits is refused, and not rounded."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.export.formats import AS_SAVED_MODEL
from compressproj.models import tree
from compressproj.models.nodes import GraphTensor, Node
from compressproj.program import operations as op
from compressproj.program.builder import MOST_WIDTH, Tensor, Unsupported, combine
from compressproj.program.matrices import StoredMatrix

_GROWING = {"affine", "add", "subtract", "multiply", "power", "sum"}


class NeedsFloat64(Unsupported):
    remedy = f"Build the model in float32, or {AS_SAVED_MODEL}"

    def __init__(self) -> None:
        super().__init__("it uses float64, and this format has only float32")


def guarded(node: Node, arguments: Nest, results: Nest, made: Sequence[op.Operation]) -> Nest:
    """The `results` of a node that was lowered to the operations `made`.

    Where they are whole numbers that may outgrow a float32 or their own type, the file tests them.
    """
    given = [value.spec.dtype for value in node.inputs]
    dtypes = [value.spec.dtype for value in nests.leaves(node.outputs, GraphTensor)]
    if tf.float64 in dtypes and _asks_for_float64(node.operation):
        raise NeedsFloat64
    if not any(dtype.is_floating for dtype in dtypes) and any(d.is_integer for d in given + dtypes):
        _require_exact(arguments)
    if len(dtypes) != 1 or not dtypes[0].is_integer or not isinstance(results, Tensor):
        return results
    (dtype,) = dtypes
    if any(map(_may_grow, made)):
        return _tested(results, max(dtype.min, 1 - MOST_WIDTH), min(dtype.max, MOST_WIDTH - 1))
    casts_floats = given[0].is_floating and any(isinstance(each, op.Unary) for each in made)
    if dtype == tf.int64 and casts_floats:
        return _tested(results, -(2**31), 2**31 - 128)  # The runtime gives int32.
    return results


def _asks_for_float64(operation: keras.Operation) -> bool:
    """A layer or a cast may ask. A NumPy constant, as in `x / np.sqrt(8)`, is an accident."""
    if isinstance(operation, keras.Layer):
        return any(layer.dtype == "float64" for layer in tree.layers(operation))
    return "float64" in str(vars(operation).get("dtype"))  # A function keeps its options so.


def _require_exact(arguments: Nest) -> None:
    for leaf in keras.tree.flatten(arguments):
        if isinstance(leaf, int | np.ndarray | np.integer) and np.asarray(leaf).dtype.kind in "iu":
            numbers = np.ravel(leaf)
            if (rounded := numbers[numbers.astype(np.float32) != numbers]).size:
                raise Unsupported(
                    f"it holds {rounded[0]:,}, and this format has whole numbers only up to 2**24"
                )


def _may_grow(operation: op.Operation) -> bool:
    if isinstance(operation, op.Unary):
        return operation.function.name in _GROWING
    if isinstance(operation, op.Binary):
        return operation.function in _GROWING
    if isinstance(operation, op.Reduce | op.Pool):
        return operation.form in _GROWING
    return isinstance(operation, op.Multiply | op.Cumsum)


def _tested(x: Tensor, least: int, most: int) -> Tensor:
    """Makes a run fail where `x` is out of range, by looking up a row that a table lacks."""
    builder, name = x.builder, x.builder.name
    outside = combine("not_equal", x, x.map("clip", least, most))
    builder.name = f"{name}, whose whole numbers must stay from {least:,} to {most:,}"
    zeros = outside.changed(op.Lookup(StoredMatrix.dense(np.zeros((1, 1)))), x.features)
    builder.name = name
    return (x + zeros).masked(x.mask)
