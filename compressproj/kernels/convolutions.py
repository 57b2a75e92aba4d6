"""A convolution as a product with its patches, and its gradients to any order."""

from typing import NamedTuple

import tensorflow as tf

from compressproj.kernels import loader, products
from compressproj.kernels.operands import Operand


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
    transposed, needed = bool(op.get_attr("transposed")), products.wanted(op, ("x", "values"))
    dy, dx, dvalues = tf.convert_to_tensor(dy), None, None
    if "x" in needed:
        dx = _shaped(_convolved(dy, operand, patches, not transposed), x)
    if "values" in needed:
        pair, summed = (
            (dy, x) if transposed else (x, dy),
            loader.ops().compressproj_convolution_gradient,
        )
        dvalues = _shaped(summed(*pair, *operand.tensors, *patches, layout=operand.fields), values)
    return [dx, dvalues, None, None, None, None]


@tf.RegisterGradient("CompressprojConvolutionGradient")
def _weight_gradient_gradient(op: tf.Operation, values: tf.Tensor) -> list[tf.Tensor | None]:
    x, dy, _, index, starts, *rest = op.inputs
    operand = Operand.parsed(op.get_attr("layout"), tf.convert_to_tensor(values), index, starts)
    dx = _convolved(dy, operand, _Patches(*rest), transposed=True)
    ddy = _convolved(x, operand, _Patches(*rest), transposed=False)
    return [_shaped(dx, x), _shaped(ddy, dy), *[None] * 5]
