"""Runs Lingvo layers beside their Keras counterparts, and names the first whose outputs differ."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor
from lingvo.core import batch_major_attention as attention
from lingvo.core import (
    bn_layers,
    cluster_factory,
    conformer_layer,
    layers,
    layers_with_attention,
    py_utils,
)
from lingvo.core.base_layer import BaseLayer

from compressproj.compat import tracing
from compressproj.lingvo import slots
from compressproj.lingvo.values import Values

_SOFTMAXES = (layers.SimpleFullSoftmax, layers.SharedSoftmaxLayer)
_POSITIONS = (layers.PositionalEmbeddingLayer, layers.LearnablePositionalEmbeddingLayer)
_TAKING_PADDINGS = (
    attention.StackedTransformerLayers,
    attention.TransformerLayer,
    bn_layers.GroupNormLayer,
    conformer_layer.LConvLayer,
    layers_with_attention.TransformerFeedForwardLayer,
)
# The params that say how many steps a layer sees to one side.
_REACHES = ("left_context", "right_context", "rel_pos_radius", "kernel_size", "window_size")
_SPARE_STEPS, _MOST_STEPS = 7, 2048
_TOLERANCE = 1e-3  # of a layer's largest output


def compare(
    stack: Sequence[BaseLayer],
    values: Values,
    inputs: list[KerasTensor],
    outputs: list[KerasTensor],
) -> None:
    """`outputs` has one entry for each layer. A second entry of `inputs` is the paddings."""
    parts = [part for layer in stack for part in slots.descendants(layer)]
    for part in parts:
        if (dtype := py_utils.FPropDtype(part.params)) in (tf.bfloat16, tf.float16):
            raise ValueError(
                f"{part.path} computes in {dtype.name}, and so cannot be compared with Keras in "
                "float32; leave fprop_dtype unset, or pass check=False."
            )
    rng, shape = np.random.default_rng(0), (2, _steps(parts))
    x: np.ndarray
    if inputs[0].dtype == "int32":
        x = rng.integers(stack[0].params.vocab_size, size=shape, dtype=np.int32)
    else:
        x = rng.standard_normal((*shape, inputs[0].shape[-1]), np.float32)
    paddings = np.zeros(shape, np.float32)
    paddings[1, [0, shape[1] // 2, -1]] = len(inputs) > 1
    expected = _outputs(stack, values, x, paddings)
    with tracing.eagerly():
        results = keras.Model(inputs, outputs)([x, paddings][: len(inputs)])
        results = [np.asarray(result) for result in keras.tree.flatten(results)]
    for layer, given, wanted in zip(stack, results, expected, strict=True):
        _check(layer, given[paddings == 0], wanted[paddings == 0])


def _steps(parts: Sequence[BaseLayer]) -> int:
    """More than any window holds, but no more than a table of positions does."""
    params = [part.params for part in parts]
    reaches = [p.Get(name) or 0 for p in params for name in _REACHES if name in p]
    tables = [p.max_pos for p in params if "max_pos" in p]
    return min(max(reaches, default=0) + _SPARE_STEPS, _MOST_STEPS, *tables)


def _outputs(
    stack: Sequence[BaseLayer], values: Values, example: np.ndarray, paddings: np.ndarray
) -> list[np.ndarray]:
    """Lingvo's own output of each layer."""
    x, outputs = tf.constant(example), []
    evaler = cluster_factory.SetEval(True)
    evaler.params.job = "evaler"  # In a trainer's job, Lingvo's loop refuses a cell with zoneout.
    with evaler:
        for layer in stack:
            result = _call(layer, values.theta(layer), x, tf.constant(paddings))
            x = tf.nest.flatten(result)[0]
            outputs.append(x)
    if not tf.executing_eagerly():
        with tf.compat.v1.Session(graph=x.graph) as session:
            outputs = session.run(outputs)
    return [np.asarray(output) for output in outputs]


def _call(
    layer: BaseLayer, theta: py_utils.NestedMap, x: tf.Tensor, paddings: tf.Tensor
) -> tf.Tensor | tuple[tf.Tensor, ...]:
    """The output of a Lingvo layer for a batch-major input, alone or before other results."""
    batch, steps = paddings.shape
    if x.dtype.is_integer:
        return layer.EmbLookup(theta, x)
    if isinstance(layer, _SOFTMAXES):
        logits = layer.Logits(theta, tf.reshape(x, [batch * steps, -1]))
        return tf.reshape(logits, [batch, steps, -1])
    if isinstance(layer, _POSITIONS):
        return x + layer.FProp(theta, steps)
    if isinstance(layer, conformer_layer.ConformerLayer):
        return layer.FProp(theta, py_utils.NestedMap(features=x, paddings=paddings)).features
    if isinstance(layer, attention.MultiHeadedAttention):
        return layer.FProp(theta, x, x, x, paddings)
    if isinstance(layer, attention.TransformerAttentionLayer):
        return layer.FProp(theta, x, None, paddings)
    if isinstance(layer, _TAKING_PADDINGS):
        return layer.FProp(theta, x, paddings)
    if any(name in layer.params for name in ("cell", "cell_tpl", "fwd")):
        return _call_time_major(layer, theta, x, paddings)
    return layer.FProp(theta, x)


def _call_time_major(
    layer: BaseLayer, theta: py_utils.NestedMap, x: tf.Tensor, paddings: tf.Tensor
) -> tf.Tensor:
    x, paddings = tf.transpose(x, [1, 0, 2]), tf.transpose(paddings)[..., None]
    segments = {"segment_id": tf.zeros_like(paddings)} if layer.params.packed_input else {}
    outputs = tf.nest.flatten(layer.FProp(theta, x, paddings, **segments))[0]
    return tf.transpose(outputs, [1, 0, 2])


def _check(layer: BaseLayer, given: np.ndarray, wanted: np.ndarray) -> None:
    error = np.abs(given - wanted).max() if given.shape == wanted.shape else np.inf
    if not error <= _TOLERANCE * np.abs(wanted).max() + 1e-6:
        raise ValueError(
            f"{layer.path} and its Keras counterpart differ by {error:.3g}, so it or a layer in it "
            "computes something of its own; use Lingvo's stock layers there."
        )
