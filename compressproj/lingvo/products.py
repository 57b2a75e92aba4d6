"""The matrix products of Lingvo's stock layers, done by a structure where a weight is compressed.

`stock.install` puts these functions in place of Lingvo's. Each is called with the function that it
replaces, and then with that function's arguments. It falls back on Lingvo's for a dense weight.
"""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf
from lingvo.core import batch_major_attention, layers, lstm_frnn_layer, py_utils, rnn_cell
from lingvo.core.py_utils import NestedMap

from compressproj.backend import paths
from compressproj.lingvo import native_loop, slots
from compressproj.lingvo.reading import CompressedWeight
from compressproj.structures.stages.base import native_product

_Stock: TypeAlias = Callable[..., tf.Tensor]
_Weight: TypeAlias = tf.Tensor | tf.Variable | CompressedWeight


def multiply(stock: _Stock, x: tf.Tensor, y: _Weight, *arguments: Any, **named: Any) -> tf.Tensor:
    """Replaces `py_utils.Matmul`. An option such as `transpose_b` needs the dense matrix."""
    if not isinstance(y, CompressedWeight):
        return stock(x, y, *arguments, **named)
    if any(arguments) or any(value for key, value in named.items() if key != "name"):
        return stock(x, y.dense(), *arguments, **named)
    return y.times(x)


def project(
    stock: _Stock, inputs: tf.Tensor, weight: _Weight, *arguments: Any, **named: Any
) -> tf.Tensor:
    """Replaces `py_utils.ProjectLastDim`."""
    if isinstance(weight, CompressedWeight):
        return weight.times(inputs)
    return stock(inputs, weight, *arguments, **named)


def project_heads(
    stock: _Stock,
    self: batch_major_attention.MultiHeadedProjectionLayer,
    theta: NestedMap,
    inputs: tf.Tensor,
    eqn: str | None = None,
) -> tf.Tensor:
    """Replaces `FProp`. An `eqn` may order the axes in its own way, as "BTD,DNH->BNTH" does."""
    p, orders = self.params, _orders(eqn, self.params.is_output_projection) if eqn else None
    if not isinstance(theta.get("w"), CompressedWeight) or (eqn and not orders):
        return stock(self, theta, inputs, eqn)
    with tf.name_scope(p.name):
        x = self._CastToFPropDtype(tf.convert_to_tensor(inputs))
        x = tf.einsum(orders[0], x) if orders else x
        heads = list(theta.w.shape[1:])
        if p.is_output_projection:
            x = tf.ensure_shape(x, [*x.shape[:-2], *heads])
            y = theta.w.times(tf.reshape(x, [*py_utils.GetShape(x)[:-2], heads[0] * heads[1]]))
        else:
            y = tf.reshape(theta.w.times(x), [*py_utils.GetShape(x)[:-1], *heads])
        y = tf.einsum(orders[1], y) if orders else y
        return y + tf.cast(theta.b, y.dtype) if p.use_bias else y


def _orders(equation: str, is_output: bool) -> tuple[str, str] | None:
    """The transposes before and after a product on the last axes, if `equation` is such a one."""
    if not (parts := re.fullmatch(r"([\w.]+),(\w)(\w\w)->([\w.]+)", equation.replace(" ", ""))):
        return None
    given, width, heads, wanted = parts.groups()
    summed, made = (heads, width) if is_output else (width, heads)
    batch = "".join(axis for axis in given if axis not in summed)
    if sorted(given) != sorted(batch + summed) or sorted(wanted) != sorted(batch + made):
        return None
    return (
        None
        if set(made) & set(given)
        else (f"{given}->{batch}{summed}", f"{batch}{made}->{wanted}")
    )


def mix(
    stock: _Stock,
    self: rnn_cell.LSTMCellSimple,
    theta: NestedMap,
    state0: NestedMap,
    inputs: NestedMap,
) -> tf.Tensor:
    if not isinstance(theta.wm, CompressedWeight):
        return stock(self, theta, state0, inputs)
    return theta.wm.times(tf.concat([*inputs.act, state0.m], 1))


def project_inputs(
    stock: _Stock, self: lstm_frnn_layer.LSTMCellExt, theta: NestedMap, inputs: NestedMap
) -> tf.Tensor:
    """Multiplies x by its part of `wm`, and does not read `wm_i`.

    The caller cuts `wm_i` and `wm_h` from `wm`, and may have cut them from the unmasked weight.
    """
    if not isinstance(theta.get("wm"), CompressedWeight):
        return stock(self, theta, inputs)
    x = tf.concat(inputs.act, -1)
    if x.dtype == tf.float32 and paths.resolve(slots.path_of(self), x.dtype) == "native":
        return native_product(native_loop.halves(self, theta.wm)[0])(x)
    return theta.wm.times(tf.pad(x, [[0, 0], [0, 0], [0, self.output_size]]))


def mix_with_projected(
    stock: _Stock,
    self: lstm_frnn_layer.LSTMCellExt,
    theta: NestedMap,
    state0: NestedMap,
    inputs: tf.Tensor,
) -> tf.Tensor:
    if not isinstance(theta.get("wm"), CompressedWeight):
        return stock(self, theta, state0, inputs)
    return inputs + theta.wm.times(tf.pad(state0.m, [[0, 0], [self.params.num_input_nodes, 0]]))


def look_up(
    stock: _Stock, self: layers.SimpleEmbeddingLayer, table: _Weight, ids: tf.Tensor
) -> tf.Tensor:
    if not isinstance(table, CompressedWeight):
        return stock(self, table, ids)
    return table.rows(ids)
