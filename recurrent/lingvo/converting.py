"""Turns a trained stack of Lingvo layers into a Keras model. Users find it as `cpl.to_keras`."""

from collections.abc import Sequence
from types import EllipsisType

import keras
from keras import KerasTensor
from lingvo.core import base_model, layers, rnn_layers
from lingvo.core import batch_major_attention as attention
from lingvo.core.base_layer import BaseLayer
from lingvo.tasks.lm import layers as language

from compressproj.compat import tracing
from compressproj.layers import initial
from compressproj.lingvo.values import Checkpoint, Values
from recurrent.lingvo import checking
from recurrent.lingvo.builder import Builder

_EMBEDDINGS = (layers.SimpleEmbeddingLayer, layers.EmbeddingLayer, layers.SharedSoftmaxLayer)


def to_keras(
    source: BaseLayer | Sequence[BaseLayer],
    checkpoint: Checkpoint | EllipsisType = ...,
    *,
    paddings: bool = False,
    check: bool = True,
) -> keras.Model:
    """Converts Lingvo layers to a frozen Keras model that computes what they do in evaluation.

    The function converts embeddings, LSTM layers, Transformer and Conformer layers, feed-forward
    nets, projections, normalisations, dropout and softmaxes. A positional embedding is added to its
    input, and a softmax gives its logits. The model starts from a state of zeros, and is for eager
    mode.

    Args:
        source: A layer, a list of layers in the order of their calls, or a language model built on
            `RnnLm`.
        checkpoint: The path of the checkpoint that holds the weights. If it is left out, they are
            the variables' values, which graph mode reads in the default session. `None` is an
            error. A weight's moving average is taken if there is one.
        paddings: Whether the model takes Lingvo's paddings as a second input, `[batch, time]` with
            1 on the padded steps.
        check: Whether to run each layer beside its Keras counterpart, and compare their outputs.

    Returns:
        A Keras model from `[batch, time]` ids, or from `[batch, time, features]`, to the last
            layer's outputs, `[batch, time, size]`.

    Raises:
        ValueError: If a layer or one of its options has no counterpart, or the check finds that the
            two differ. Also if the order of the layers or the size of the input cannot be told, or
            the weights cannot be read.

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
    with tracing.eagerly(), initial.skipped():
        inputs = [_input(stack[0], named=paddings)]
        if paddings:
            inputs.append(keras.Input((None,), dtype="float32", name="paddings"))
        mask = keras.ops.equal(inputs[1], 0) if paddings else None
        builder = Builder(values, mask, {each.name for each in inputs})
        x, outputs = inputs[0], []
        for layer in stack:
            x = builder.convert(layer, x)
            outputs.append(x)
        model = keras.Model(inputs if paddings else inputs[0], x)
    if check:
        checking.compare(stack, values, inputs, outputs)
    return model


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


def _input(first: BaseLayer, named: bool) -> KerasTensor:
    if isinstance(first, _EMBEDDINGS):
        return keras.Input((None,), dtype="int32", name="ids" if named else None)
    shape = (None, _features(first))
    return keras.Input(shape, dtype="float32", name="features" if named else None)


def _features(layer: BaseLayer) -> int:
    """The size of a layer's input."""
    p = layer.params
    if isinstance(layer, rnn_layers.StackedRNNBase):
        return _features(layer.rnn[0])
    if isinstance(layer, rnn_layers.BidirectionalFRNN):
        return _features(layer.fwd_rnn)
    if isinstance(layer, attention.StackedTransformerLayers):
        return _features(layer.x_layers[0])
    if "cell" in p:
        return int(p.cell.num_input_nodes)
    for size in (p.Get(name) for name in ("input_dim", "embedding_dim", "dim") if name in p):
        if size:
            return int(size["query"] if isinstance(size, dict) else size)
    raise ValueError(
        f"Cannot tell the size of the input of {layer.path}; begin with an embedding, an LSTM "
        "layer, a Transformer or Conformer layer, or a projection."
    )
