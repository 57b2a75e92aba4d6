"""The rules for Lingvo's embeddings, projections, softmaxes and recurrent layers."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import KerasTensor
from lingvo.core import activations, layers, lstm_frnn_layer, rnn_cell, rnn_layers
from lingvo.core.base_layer import BaseLayer

from compressproj import lingvo as cpl
from compressproj.core.theta import Arrays
from compressproj.layers.embedding import EmbeddingLayer
from compressproj.lingvo import slots
from compressproj.structures.matrices import Held
from recurrent.layers import foreign
from recurrent.layers.lstm import LSTM as KerasLSTM
from recurrent.lingvo import lstm
from recurrent.lingvo.builder import Builder, filled, projected, require, rule
from recurrent.lingvo.refitting import block_diagonal, exactly

_ACTIVATIONS: dict[str, Callable[[KerasTensor], KerasTensor]] = {
    "NONE": lambda x: x,
    "RELU": keras.ops.relu,
    "RELU6": keras.ops.relu6,
    "LEAKY_RELU": keras.ops.leaky_relu,
    "SIGMOID": keras.ops.sigmoid,
    "TANH": keras.ops.tanh,
    "GELU": functools.partial(keras.ops.gelu, approximate=False),
    "GELU_APPROXIMATE": keras.ops.gelu,
    "GELU_RAW": keras.ops.gelu,
    "SWISH": keras.ops.silu,
    "SILU": keras.ops.silu,
    "SOFTPLUS": keras.ops.softplus,
    "SQUARED_RELU": lambda x: keras.ops.square(keras.ops.relu(x)),
}
_LINEAR_GATES = {"GLU": "SIGMOID", "BILINEAR_GLU": "NONE"}  # The others are named for theirs.


@rule.register
def _unchanged(
    layer: layers.DropoutLayer | layers.DeterministicDropoutLayer | layers.IdentityLayer,
    builder: Builder,
    x: KerasTensor,
) -> KerasTensor:
    return x


@rule.register
def _embedding(layer: layers.SimpleEmbeddingLayer, builder: Builder, x: KerasTensor) -> KerasTensor:
    return _looked_up(layer, builder, x, builder.values.matrix(layer, "wm"))


@rule.register
def _sharded(layer: layers.EmbeddingLayer, builder: Builder, x: KerasTensor) -> KerasTensor:
    """An id's shard is its remainder, so the shards' rows alternate."""
    table = np.stack(builder.values.own(layer).wm, 1).reshape(-1, layer.params.embedding_dim)
    return _looked_up(layer, builder, x, Held.plain(table[: layer.params.vocab_size]))


@rule.register
def _tied(layer: layers.SharedSoftmaxLayer, builder: Builder, x: KerasTensor) -> KerasTensor:
    softmax = layer.softmax
    if keras.backend.is_float_dtype(x.dtype) or not isinstance(softmax, layers.SimpleFullSoftmax):
        return builder.convert(softmax, x)
    by_class = softmax.wm_transposed
    table = builder.joined(softmax, _shard_names(softmax), 0 if by_class else 1, not by_class)
    return _looked_up(layer, builder, x, table)


def _looked_up(layer: BaseLayer, builder: Builder, ids: KerasTensor, table: Held) -> KerasTensor:
    if keras.backend.is_float_dtype(ids.dtype):
        raise ValueError(f"{layer.path} looks up ids, and is given features; list it first.")
    sizes = table.shape.inputs, table.shape.outputs
    new = EmbeddingLayer(*sizes, table.structure, name=builder.name(layer))
    rows = filled(new, {"embeddings": table}, {})(ids)
    return rows * sizes[1] ** 0.5 if layer.params.scale_sqrt_depth else rows


@rule.register
def _softmax(layer: layers.SimpleFullSoftmax, builder: Builder, x: KerasTensor) -> KerasTensor:
    p, own, by_class = layer.params, builder.values.own(layer), layer.wm_transposed
    matrix = builder.joined(layer, _shard_names(layer), 0 if by_class else 1, by_class)
    biases = [own[f"bias_{i}"] for i in range(p.num_shards)] if p.use_bias else []
    x = projected(builder.name(layer), x, matrix, np.concatenate(biases) if biases else None)
    if p.logits_abs_max is not None and not p.is_inference:
        x = keras.ops.clip(x, -p.logits_abs_max, p.logits_abs_max)
    return keras.ops.tanh(x / p.logits_soft_max) * p.logits_soft_max if p.logits_soft_max > 0 else x


def _shard_names(softmax: layers.SimpleFullSoftmax) -> list[str]:
    return [f"weight_{i}" for i in range(softmax.params.num_shards)]


@rule.register
def _projection(
    layer: layers.ProjectionLayer | cpl.ProjectionLayer, builder: Builder, x: KerasTensor
) -> KerasTensor:
    p, own = layer.params, builder.values.own(layer)
    switched_on = {name for name, value in p.IterParams() if value is True}
    require(layer, use_blocked_matmul=False)
    matrix = builder.values.matrix(layer, "w")
    if "use_block_diagonal_matmul" in switched_on:
        require(layer, use_bd_mix=False, weight_norm=False)
        matrix = block_diagonal(own.w)
    elif "weight_norm" in switched_on:
        matrix = Held.plain(own.w / np.linalg.norm(own.w, axis=0) * (own.g + 1))
    project = functools.partial(projected, builder.name(layer), matrix=matrix, bias=own.get("b"))
    if "affine_last" not in switched_on:
        x = project(x)
    if "bn" in layer.children:
        x = builder.convert(layer.bn, x)
    x = activated(p.activation, x)
    return project(x) if "affine_last" in switched_on else x


@rule.register
def _feed_forward(layer: layers.FeedForwardNet, builder: Builder, x: KerasTensor) -> KerasTensor:
    require(layer, memory_augmentation=False)
    for projection, dropout in zip(layer.fc, layer.dropout, strict=True):
        x = builder.convert(dropout, builder.convert(projection, x))
    return builder.zeroed(x)


def activated(name: str, x: KerasTensor) -> KerasTensor:
    if activations.DimMultiplier(name) == 1:
        return _ACTIVATIONS[name](x)
    half, gate = x.shape[-1] // 2, _LINEAR_GATES.get(name, name.removesuffix("_GLU"))
    return x[..., :half] * _ACTIVATIONS[gate](x[..., half:])


@rule.register
def _recurrent(
    layer: rnn_layers.FRNN | lstm_frnn_layer.LstmFRNN, builder: Builder, x: KerasTensor
) -> KerasTensor:
    cell = layer.cell
    if not isinstance(cell, rnn_cell.LSTMCellSimple):
        return builder.convert(cell, x)  # It is refused by its name.
    p, own, whole = cell.params, builder.values.own(cell), builder.values.matrix(cell, "wm")
    kind = "coupled LSTM" if p.couple_input_forget_gates else "LSTM"

    def ordered(gates: np.ndarray) -> np.ndarray:
        return foreign.in_keras_order(kind, "lingvo", gates)

    halves = np.split(ordered(whole.dense()), [x.shape[-1]])
    matrices = {
        name: exactly(whole.structure, half, cell.num_gates, f"{cell.path}.wm")
        for name, half in zip(("kernel", "recurrent_kernel"), halves, strict=True)
    }
    if p.num_hidden_nodes:
        matrices["projection"] = builder.values.matrix(cell, "w_proj")
    vectors = {"bias": ordered(own.b)} if p.enable_lstm_bias else {}
    options = lstm.cell_options(p)
    if isinstance(cell, rnn_cell.LayerNormalizedLSTMCellSimple):
        options |= {"layer_norm": "gates", "layer_norm_epsilon": p.layer_norm_epsilon}
        vectors["gate_gain"] = ordered(own.ln_scale)
    return _lstm(builder, cell, x, matrices, vectors, layer.params.reverse, options)


@rule.register
def _our_lstm(layer: lstm.LSTM, builder: Builder, x: KerasTensor) -> KerasTensor:
    p, own = layer.params, builder.values.own(layer)
    matrices = {name: builder.values.matrix(layer, name) for name in slots.slots(layer)}
    vectors = {"bias": own.bias} if "bias" in own else {}
    return _lstm(builder, layer, x, matrices, vectors, p.reverse, lstm.cell_options(p.cell))


def _lstm(
    builder: Builder,
    layer: BaseLayer,
    x: KerasTensor,
    matrices: dict[str, Held],
    vectors: Arrays,
    reverse: bool,
    options: dict[str, Any],
) -> KerasTensor:
    new = KerasLSTM(
        matrices["kernel"].shape.units,
        {key: held.structure for key, held in matrices.items()},
        input_dim=x.shape[-1],
        return_sequences=True,
        go_backwards=reverse,
        supports_masking=False,  # Each layer that needs the mask is given it.
        name=builder.name(layer),
        **options,
    )
    masks = {} if builder.mask is None else {"mask": builder.mask}
    y = filled(new, matrices, vectors)(x, **masks)
    return y[:, ::-1] if reverse else y


@rule.register
def _both_ways(
    layer: rnn_layers.BidirectionalFRNN, builder: Builder, x: KerasTensor
) -> KerasTensor:
    directions = [builder.convert(each, x) for each in (layer.fwd_rnn, layer.bak_rnn)]
    return keras.ops.concatenate(directions, -1)


@rule.register
def _stack(
    layer: rnn_layers.StackedFRNNLayerByLayer | rnn_layers.StackedBiFRNNLayerByLayer,
    builder: Builder,
    x: KerasTensor,
) -> KerasTensor:
    p = layer.params
    for index in range(p.num_layers):
        y = builder.convert(layer.dropout, builder.convert(layer.rnn[index], x))
        resized = (index == 0 and p.num_input_nodes > 0) or (
            index == p.num_layers - 1 and p.num_output_nodes > 0
        )
        x = x + y if 0 <= p.skip_start <= index and not resized else y
    return x
