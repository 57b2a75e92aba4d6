"""Rows of a sparse matrix by index, and the gradients of that to any order."""

import tensorflow as tf

from compressproj.kernels import loader
from compressproj.kernels.operands import Operand


def lookup(ids: tf.Tensor, operand: Operand) -> tf.Tensor:
    """`ids` are int32. The op searches each column for them, and reads no other weights."""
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
