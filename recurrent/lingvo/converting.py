"""Turns a trained stack of Lingvo layers into a Keras model. Users find it as `cpl.to_keras`."""

import itertools
from collections.abc import Sequence
from types import EllipsisType

import keras
import numpy as np
import tensorflow as tf
from lingvo.core import base_model, cluster_factory, layers, rnn_layers
from lingvo.core.base_layer import BaseLayer
from lingvo.tasks.lm import layers as language

from compressproj.compat import tracing
from compressproj.layers import initial
from compressproj.lingvo.values import Checkpoint, Values
from recurrent.lingvo.rules import Builder

_EMBEDDINGS = (layers.SimpleEmbeddingLayer, layers.EmbeddingLayer, layers.SharedSoftmaxLayer)
_SOFTMAXES = (layers.SimpleFullSoftmax, layers.SharedSoftmaxLayer)
_STEPS, _BATCH = 5, 2  # of the inputs that a conversion is checked on
_TOLERANCE = 1e-3  # of a layer's largest output


def to_keras(
    source: BaseLayer | Sequence[BaseLayer],
    checkpoint: Checkpoint | EllipsisType = ...,
    *,
    check: bool = True,
) -> keras.Model:
    """Converts Lingvo layers to a frozen Keras model that computes what they do in evaluation.

    The function converts embeddings, LSTM layers, projections, dropout and softmaxes. A softmax
    gives its logits. The model starts from a state of zeros, takes no padding, and is for eager
    mode.

    Args:
        source: A layer, a list of layers in the order of their calls, or a language model built on
            `RnnLm`.
        checkpoint: The path of the checkpoint that holds the weights. If it is left out, they are
            the variables' values, which graph mode reads in the default session. `None` is an
            error. A weight's moving average is taken if there is one.
        check: Whether to run each layer beside its Keras counterpart, and compare their outputs.

    Returns:
        A Keras model from `[batch, time]` ids, or from `[batch, time, features]`, to the last
            layer's outputs, `[batch, time, size]`.

    Raises:
        ValueError: If a layer has no counterpart, or the check finds that the two differ. Also if
            the order of the layers or the size of the input cannot be told, or the weights cannot
            be read.

    Examples:
        >>> cell = rnn_cell.LSTMCellSimple.Params().Set(num_input_nodes=4, num_output_nodes=8)
        >>> rnn = rnn_layers.FRNN.Params().Set(name="rnn", cell=cell)
        >>> softmax = layers.SimpleFullSoftmax.Params().Set(name="out", input_dim=8, num_classes=10)
        >>> model = cpl.to_keras([rnn.Instantiate(), softmax.Instantiate()])
        >>> print(model(tf.ones([2, 5, 4])).shape)
        (2, 5, 10)
    """
    if checkpoint is None:  # To take the variables' values would give an untrained model.
        raise ValueError(
            "checkpoint is None, which tf.train.latest_checkpoint returns when it finds nothing. "
            "Give the checkpoint's path, or leave the argument out for the variables' values."
        )
    stack, values = _stack_of(source), Values() if checkpoint is ... else Values(checkpoint)
    example = _example(stack[0])
    expected = _outputs(stack, values, example) if check else []
    builder = Builder(values)
    with tracing.eagerly(), initial.skipped():
        inputs = x = keras.Input((None, *example.shape[2:]), dtype=example.dtype.name)
        outputs = []
        for layer in stack:
            x = builder.convert(layer, x)
            outputs.append(x)
        for layer, output, wanted in zip(stack, outputs, expected, strict=False):
            _check(layer, np.asarray(keras.Model(inputs, output)(example)), wanted)
        return keras.Model(inputs, x)


def _stack_of(source: BaseLayer) -> list[BaseLayer]:
    """The layers of `source`, which may also be a sequence of them, in the order of their calls."""
    if isinstance(source, base_model.SingleTaskBase):
        source = source.GetTask()
    if isinstance(source, base_model.BaseTask) and "lm" in source.children:
        source = source.lm
    if type(source) is language.RnnLm and "emb_softmax" not in source.children:
        return [source.emb, source.rnns, source.softmax]
    stack = list(source) if isinstance(source, Sequence) else [source]
    wrong = [each for each in stack if not isinstance(each, BaseLayer)]
    if wrong or not stack or isinstance(stack[0], base_model.BaseTask | language.BaseLanguageModel):
        raise ValueError(
            f"Cannot tell the order of the layers in {type((wrong or [source])[0]).__name__}; list "
            "them, as in to_keras([task.emb, task.rnn, task.softmax])."
        )
    return stack


def _example(first: BaseLayer) -> np.ndarray:
    rng, p = np.random.default_rng(0), first.params
    if isinstance(first, _EMBEDDINGS):
        return rng.integers(p.vocab_size, size=(_BATCH, _STEPS), dtype=np.int32)
    return rng.standard_normal((_BATCH, _STEPS, _features(first)), np.float32)


def _features(layer: BaseLayer) -> int:
    """The size of a layer's input."""
    p = layer.params
    if isinstance(layer, rnn_layers.StackedRNNBase):
        return _features(layer.rnn[0])
    if isinstance(layer, rnn_layers.BidirectionalFRNN):
        return _features(layer.fwd_rnn)
    if "cell" in p or "input_dim" in p:
        return int(p.cell.num_input_nodes if "cell" in p else p.input_dim)
    raise ValueError(
        f"Cannot tell the size of the input of {layer.path}; begin with an embedding, an LSTM "
        "layer or a projection."
    )


def _outputs(stack: Sequence[BaseLayer], values: Values, example: np.ndarray) -> list[np.ndarray]:
    """Lingvo's own output of each layer. An unknown one is left to be refused by its name."""
    x, outputs = tf.constant(np.swapaxes(example, 0, 1)), []
    evaler = cluster_factory.SetEval(True)
    evaler.params.job = "evaler"  # In a trainer's job, Lingvo's loop refuses a cell with zoneout.
    with evaler:
        for layer in itertools.takewhile(Builder.knows, stack):
            x = _call(layer, values.theta(layer), x)
            outputs.append(x)
    if not tf.executing_eagerly():
        with tf.compat.v1.Session(graph=x.graph) as session:
            outputs = session.run(outputs)
    return [np.swapaxes(output, 0, 1) for output in outputs]


def _call(layer: BaseLayer, theta: object, x: tf.Tensor) -> tf.Tensor:
    """The output of a Lingvo layer, for a time-major input."""
    if x.dtype.is_integer:
        return layer.EmbLookup(theta, x)
    if isinstance(layer, _SOFTMAXES):
        logits = layer.Logits(theta, tf.reshape(x, [_STEPS * _BATCH, -1]))
        return tf.reshape(logits, [_STEPS, _BATCH, -1])
    if not any(name in layer.params for name in ("cell", "cell_tpl", "fwd")):
        return layer.FProp(theta, x)
    zeros = tf.zeros([_STEPS, _BATCH, 1])
    segments = {"segment_id": zeros} if layer.params.packed_input else {}
    outputs = layer.FProp(theta, x, zeros, **segments)
    return outputs[0] if isinstance(outputs, tuple) else outputs


def _check(layer: BaseLayer, given: np.ndarray, wanted: np.ndarray) -> None:
    error = np.abs(given - wanted).max() if given.shape == wanted.shape else np.inf
    if not error <= _TOLERANCE * np.abs(wanted).max() + 1e-6:
        raise ValueError(
            f"{layer.path} and its Keras counterpart differ by {error:.3g}, so it or a layer in it "
            "computes something of its own; use Lingvo's stock layers there."
        )
