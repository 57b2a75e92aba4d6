"""The native product, and its gradients: to any order, since each is again one of two ops."""

import tensorflow as tf

from compressproj.kernels.loader import load
from compressproj.kernels.operands import Layout, Operand


def product(x: tf.Tensor, operand: Operand, transposed: bool = False) -> tf.Tensor:
    """`x W`, or `x Wᵀ`, on the last axis of `x`."""
    layout, *tensors = operand
    y = load().ops.compressproj_product(
        x, *tensors, layout=list(layout), transposed=int(transposed), **load().settings()
    )
    y.set_shape([*x.shape[:-1], layout.inputs if transposed else layout.outputs])
    return y


def weight_gradient(x: tf.Tensor, dy: tf.Tensor, operand: Operand) -> tf.Tensor:
    """`xᵀ dy` for the weights that the operand keeps, in the shape of its values."""
    layout, *tensors = operand
    dvalues = load().ops.compressproj_weight_gradient(
        x, dy, *tensors, layout=list(layout), **load().settings()
    )
    dvalues.set_shape(operand.values.shape)
    return dvalues


def operand_of(op: tf.Operation, first: int, attribute: str = "layout") -> Operand:
    """The operand whose tensors are the inputs of `op` from `first` on."""
    return Operand(Layout(*op.get_attr(attribute)), *op.inputs[first : first + 3])


@tf.RegisterGradient("CompressprojProduct")
def _product_gradient(op: tf.Operation, dy: tf.Tensor) -> list[tf.Tensor | None]:
    x, operand, transposed = op.inputs[0], operand_of(op, 1), bool(op.get_attr("transposed"))
    dy = tf.convert_to_tensor(dy)
    dy.set_shape([*x.shape[:-1], None])
    unwanted = getattr(op, "skip_input_indices", None) or ()  # Set by an eager tape.
    dx = None if 0 in unwanted else product(dy, operand, not transposed)
    pair = (dy, x) if transposed else (x, dy)
    return [dx, None if 1 in unwanted else weight_gradient(*pair, operand), None, None]


@tf.RegisterGradient("CompressprojWeightGradient")
def _weight_gradient_gradient(op: tf.Operation, values: tf.Tensor) -> list[tf.Tensor | None]:
    x, dy = op.inputs[:2]
    operand = operand_of(op, 2)._replace(values=tf.convert_to_tensor(values))
    return [product(dy, operand, transposed=True), product(x, operand), None, None, None]
