"""The native product, and its gradients: to any order, since each is again one of two ops."""

from collections.abc import Sequence

import tensorflow as tf

from compressproj.compat import tracing
from compressproj.kernels import loader, operands
from compressproj.kernels.operands import Operand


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
