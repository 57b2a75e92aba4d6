"""The matrix products of Lingvo's stock layers, done by a structure where a weight is compressed.

`stock.install` puts these functions in place of Lingvo's. Each is called with the function that it
replaces, and then with that function's arguments. It falls back on Lingvo's for a dense weight.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf
from lingvo.core import layers, lstm_frnn_layer, rnn_cell
from lingvo.core.py_utils import NestedMap

from compressproj.lingvo import slots
from compressproj.lingvo.reading import CompressedWeight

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
    """Multiplies `[x, 0]` by the whole of `wm`, and does not read `wm_i`.

    The caller cuts `wm_i` and `wm_h` from `wm`, and may have cut them from the unmasked weight.
    """
    if not isinstance(theta.get("wm"), CompressedWeight):
        return stock(self, theta, inputs)
    x = tf.concat(inputs.act, -1)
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


def dense_weights(
    stock: Callable[..., NestedMap], self: layers.SimpleFullSoftmax, theta: NestedMap
) -> NestedMap:
    """Returns the softmax's weights as real tensors, since they go into loops and tied lookups."""
    return stock(self, theta).Transform(tf.convert_to_tensor)


def _shards(self: layers.SimpleFullSoftmax, theta: NestedMap) -> CompressedWeight | None:
    """Joins the softmax's shards into one weight of `[inputs, classes]`.

    It returns None if the product needs the dense matrix.
    """
    shards = [theta[name] for name in slots.slots(self)]
    if self.wm_transposed or not all(isinstance(shard, CompressedWeight) for shard in shards):
        return None
    return CompressedWeight([part for shard in shards for part in shard.parts])


def logits(
    stock: _Stock,
    self: layers.SimpleFullSoftmax,
    theta: NestedMap,
    inputs: tf.Tensor | list[tf.Tensor],
) -> tf.Tensor:
    if (matrix := _shards(self, theta)) is None:
        return stock(self, theta, inputs)
    weights = NestedMap(wm=matrix)
    if self.params.use_bias:
        weights.bias = tf.concat([theta[f"bias_{i}"] for i in range(self.params.num_shards)], 0)
    return self._LogitsUsingConcatenatedWeights(weights, self._GetInputs(inputs))


def simple_logits(
    stock: _Stock, self: layers.SimpleFullSoftmax, theta: NestedMap, inputs: tf.Tensor
) -> tf.Tensor:
    matrix = _shards(self, theta)
    return stock(self, theta, inputs) if matrix is None else matrix.times(inputs)


def look_up(
    stock: _Stock, self: layers.SimpleEmbeddingLayer, table: _Weight, ids: tf.Tensor
) -> tf.Tensor:
    if not isinstance(table, CompressedWeight):
        return stock(self, table, ids)
    ((slot, theta),) = table.parts
    return slot.structure.lookup(theta, ids, slot.shape)
