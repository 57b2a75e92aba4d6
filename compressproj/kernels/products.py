"""The native product, and its gradients: to any order, since each is again one of two ops."""

from collections.abc import Sequence

import tensorflow as tf

from compressproj.kernels import loader
from compressproj.kernels.operands import Layout, Operand


def product(x: tf.Tensor, operand: Operand, transposed: bool = False) -> tf.Tensor:
    """`x W`, or `x Wᵀ`, on the last axis of `x`."""
    layout, *tensors = operand
    y = loader.ops().compressproj_product(
        x, *tensors, layout=list(layout), transposed=int(transposed)
    )
    y.set_shape([*x.shape[:-1], layout.inputs if transposed else layout.outputs])
    return y


def weight_gradient(x: tf.Tensor, dy: tf.Tensor, operand: Operand) -> tf.Tensor:
    """`xᵀ dy` for the weights that the operand keeps, in the shape of its values."""
    layout, *tensors = operand
    dvalues = loader.ops().compressproj_weight_gradient(x, dy, *tensors, layout=list(layout))
    dvalues.set_shape(operand.values.shape)
    return dvalues


def wanted(op: tf.Operation, names: Sequence[str]) -> set[str]:
    """Of the `names` of the op's inputs, those that need a gradient. Only an eager tape knows."""
    skipped = getattr(op, "skip_input_indices", None) or ()
    return {name for place, name in enumerate(names) if place not in skipped}


@tf.RegisterGradient("CompressprojProduct")
def _product_gradient(op: tf.Operation, dy: tf.Tensor) -> list[tf.Tensor | None]:
    x, values, index, starts = op.inputs
    operand = Operand(Layout(*op.get_attr("layout")), values, index, starts)
    transposed, needed = bool(op.get_attr("transposed")), wanted(op, ("x", "values"))
    dy = tf.convert_to_tensor(dy)
    dy.set_shape([*x.shape[:-1], None])
    dx = product(dy, operand, not transposed) if "x" in needed else None
    pair = (dy, x) if transposed else (x, dy)
    return [dx, weight_gradient(*pair, operand) if "values" in needed else None, None, None]


@tf.RegisterGradient("CompressprojWeightGradient")
def _weight_gradient_gradient(op: tf.Operation, values: tf.Tensor) -> list[tf.Tensor | None]:
    x, dy, _, index, starts = op.inputs
    operand = Operand(Layout(*op.get_attr("layout")), tf.convert_to_tensor(values), index, starts)
    return [product(dy, operand, transposed=True), product(x, operand), None, None, None]
