"""The native products of a matrix: with inputs, with ids, and with a convolution's patches.

Each has gradients to any order, since a gradient is again one of these ops.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from compressproj.compat import tracing
from compressproj.kernels import loader, operands
from compressproj.kernels.operands import Operand

_HANDING_ON = ("Identity", "IdentityN", "StopGradient")  # ops whose outputs are their inputs


def product(x: tf.Tensor, operand: Operand, transposed: bool = False) -> tf.Tensor:
    """`x W`, or `x Wᵀ`, on the last axis of `x`."""
    layout = operand.layout
    y = loader.ops().compressproj_product(
        x, *operand.tensors, layout=list(layout), transposed=int(transposed)
    )
    y.set_shape(x.shape[:-1].concatenate([layout.inputs if transposed else layout.outputs]))
    return y


def weight_gradient(x: tf.Tensor, dy: tf.Tensor, operand: Operand) -> tf.Tensor:
    """`xᵀ dy` for the weights that the operand keeps, in the shape of its values."""
    if operand.stages:
        return _chain_gradient(x, dy, operands.by_stage(operand))
    op = loader.ops().compressproj_weight_gradient
    dvalues = op(x, dy, *operand.tensors, layout=operand.fields)
    dvalues.set_shape(operand.values.shape)
    return dvalues


def kept_part(gradient: Operand) -> Operand:
    """A masked gradient whose values may be anything under the mask, which saves clearing those.

    Where they come straight from `weight_gradient`, in the graph that is being traced, and nothing
    else has read them, that op is repeated without its clearing. The first one then never runs.
    """
    if tf.executing_eagerly() or not tf.is_symbolic_tensor(gradient.values):
        return gradient
    source = gradient.values
    while source.op.type in _HANDING_ON:
        source = source.op.inputs[source.value_index]
    op = source.op
    is_ours = op.type == "CompressprojWeightGradient" and op.get_attr("layout") == gradient.fields
    if not is_ours or op.graph is not tf.compat.v1.get_default_graph() or _is_read(op):
        return gradient
    summed = loader.ops().compressproj_weight_gradient
    values = summed(*op.inputs, layout=gradient.fields, kept_only=True)
    mask = op.inputs[3]  # The values are defined under this one, whatever has happened since.
    return gradient._replace(values=_shaped(values, gradient.values), index=mask)


def _is_read(op: tf.Operation) -> bool:
    readers = {reader for output in op.outputs for reader in output.consumers()}
    return any(reader.type not in _HANDING_ON or _is_read(reader) for reader in readers)


def _chain_gradient(x: tf.Tensor, dy: tf.Tensor, stages: Sequence[Operand]) -> tf.Tensor:
    """The loop keeps nothing from between the stages, so that is computed again here."""
    inputs, doutputs = [x], [dy]
    for earlier, later in zip(stages[:-1], stages[:0:-1], strict=True):
        inputs.append(product(inputs[-1], earlier))
        doutputs.insert(0, product(doutputs[0], later, transposed=True))
    return tf.concat(list(map(weight_gradient, inputs, doutputs, stages)), 0)


def wanted(op: tf.Operation, names: Sequence[str]) -> set[str]:
    """Of the `names` of the op's inputs, those that need a gradient."""
    skipped = tracing.skipped_inputs(op)
    return {name for place, name in enumerate(names) if place not in skipped}


@tf.RegisterGradient("CompressprojProduct")
def _product_gradient(op: tf.Operation, dy: tf.Tensor) -> list[tf.Tensor | None]:
    x, values, index, starts = op.inputs
    operand = Operand.parsed(op.get_attr("layout"), values, index, starts)
    transposed, needed = bool(op.get_attr("transposed")), wanted(op, ("x", "values"))
    dy = tf.convert_to_tensor(dy)
    dy.set_shape([*x.shape[:-1], None])
    dx = product(dy, operand, not transposed) if "x" in needed else None
    pair = (dy, x) if transposed else (x, dy)
    return [dx, weight_gradient(*pair, operand) if "values" in needed else None, None, None]


@tf.RegisterGradient("CompressprojWeightGradient")
def _weight_gradient_gradient(op: tf.Operation, values: tf.Tensor) -> list[tf.Tensor | None]:
    x, dy, _, index, starts = op.inputs
    operand = Operand.parsed(op.get_attr("layout"), tf.convert_to_tensor(values), index, starts)
    return [product(dy, operand, transposed=True), product(x, operand), None, None, None]


def lookup(ids: tf.Tensor, operand: Operand) -> tf.Tensor:
    """The rows `ids`, in int32, of a sparse matrix. The op reads no other weights."""
    rows = loader.ops().compressproj_lookup(ids, *operand.tensors, layout=operand.fields)
    rows.set_shape(ids.shape.concatenate([operand.layout.outputs]))
    return rows


@tf.RegisterGradient("CompressprojLookup")
def _lookup_gradient(op: tf.Operation, drows: tf.Tensor) -> list[tf.Tensor | None]:
    ids, values, index, starts = op.inputs
    dvalues = loader.ops().compressproj_lookup_gradient(
        ids, tf.convert_to_tensor(drows), values, index, starts, layout=op.get_attr("layout")
    )
    dvalues.set_shape(values.shape)
    return [None, dvalues, None, None]


@tf.RegisterGradient("CompressprojLookupGradient")
def _lookup_gradient_gradient(op: tf.Operation, values: tf.Tensor) -> list[tf.Tensor | None]:
    ids, _, _, index, starts = op.inputs
    operand = Operand.parsed(op.get_attr("layout"), tf.convert_to_tensor(values), index, starts)
    return [None, lookup(ids, operand), None, None, None]


class _Patches(NamedTuple):
    places: tf.Tensor
    positions: tf.Tensor


def convolution(x: tf.Tensor, operand: Operand, places: tf.Tensor) -> tf.Tensor:
    """From `x[batch, positions, channels]` to `[batch, patches, outputs]`.

    `places[patches, taps]` holds the position that each tap reads, or -1 where it reads a zero.
    The matrix's inputs are the channels of one tap after those of another.
    """
    y = _convolved(x, operand, _Patches(places, tf.shape(x)[1]), transposed=False)
    y.set_shape([x.shape[0], places.shape[0], operand.layout.outputs])
    return y


def _convolved(x: tf.Tensor, operand: Operand, patches: _Patches, transposed: bool) -> tf.Tensor:
    op = loader.ops().compressproj_convolution
    return op(x, *operand.tensors, *patches, layout=operand.fields, transposed=transposed)


def _shaped(gradient: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    gradient.set_shape(like.shape)
    return gradient


@tf.RegisterGradient("CompressprojConvolution")
def _convolution_gradient(op: tf.Operation, dy: tf.Tensor) -> list[tf.Tensor | None]:
    x, values, index, starts, *rest = op.inputs
    operand, patches = Operand.parsed(op.get_attr("layout"), values, index, starts), _Patches(*rest)
    transposed, needed = bool(op.get_attr("transposed")), wanted(op, ("x", "values"))
    dy, dx, dvalues = tf.convert_to_tensor(dy), None, None
    if "x" in needed:
        dx = _shaped(_convolved(dy, operand, patches, not transposed), x)
    if "values" in needed:
        pair = (dy, x) if transposed else (x, dy)
        summed = loader.ops().compressproj_convolution_gradient
        dvalues = _shaped(summed(*pair, *operand.tensors, *patches, layout=operand.fields), values)
    return [dx, dvalues, None, None, None, None]


@tf.RegisterGradient("CompressprojConvolutionGradient")
def _convolution_gradient_gradient(op: tf.Operation, values: tf.Tensor) -> list[tf.Tensor | None]:
    x, dy, _, index, starts, *rest = op.inputs
    operand = Operand.parsed(op.get_attr("layout"), tf.convert_to_tensor(values), index, starts)
    dx = _convolved(dy, operand, _Patches(*rest), transposed=True)
    ddy = _convolved(x, operand, _Patches(*rest), transposed=False)
    return [_shaped(dx, x), _shaped(ddy, dy), *[None] * 5]
