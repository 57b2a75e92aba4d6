"""The rules for dense layers and embeddings, ours and Keras'."""

import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from compressproj.export.lowering.activations import activated
from compressproj.export.lowering.rules import StructuredArray, rule_for
from compressproj.export.lowering.stages import stages_of
from compressproj.layers import EinsumProjection, EmbeddingLayer, ProjectionLayer
from compressproj.layers.einsum_projection import Contraction
from compressproj.layers.lora import AdaptableLayer
from compressproj.program import operations as op
from compressproj.program.builder import MOST_WIDTH, Tensor, Unsupported, combine
from compressproj.program.matrices import Codebook, Selection, Stages, StoredMatrix


def multiplied(x: Tensor, terms: Sequence[Stages]) -> Tensor:
    """The product of the last axis with the matrix that is the sum of the terms."""
    x = x.with_last_axis()
    first, *others = (
        x.changed(op.Multiply(stages, op.NO_FLOATS), (*x.features[:-1], stages.outputs))
        for stages in terms
    )
    return sum(others, first)


def finished(y: Tensor, layer: layers.Layer) -> Tensor:
    """`y` with the layer's bias added and its activation applied."""
    return activated(y if layer.bias is None else y + np.asarray(layer.bias), layer.activation)


def terms_of(layer: AdaptableLayer) -> list[Stages]:
    """The matrix of one of our layers, and the change that any LoRA adapter makes to it."""
    own = stages_of(layer.held(layer.MATRIX))
    if not layer.lora_enabled:
        return [own]
    a, b = map(np.asarray, layer.adapter(layer.theta, "float32"))
    if a.ndim == 2 and not isinstance(layer, EinsumProjection):
        return [own, Stages.dense(a, b)]
    return [own, Stages.dense(np.asarray(layer.as_matrix(np.tensordot(a, b, 1))))]


@rule_for(ProjectionLayer)
def _projection(layer: ProjectionLayer, x: Tensor) -> Tensor:
    return finished(multiplied(x, terms_of(layer)), layer)


@rule_for(layers.Dense)
def _dense(layer: layers.Dense, x: Tensor) -> Tensor:
    return finished(multiplied(x, [Stages.dense(np.asarray(layer.kernel))]), layer)


@rule_for(EinsumProjection)
def _einsum_projection(layer: EinsumProjection, x: Tensor) -> Tensor:
    y = _contracted(x, terms_of(layer), len(layer.input_sizes), layer.output_sizes)
    y = y + np.reshape(layer.theta["bias"], layer.output_sizes) if layer.use_bias else y
    return activated(y, layer.activation)


@rule_for(layers.EinsumDense)
def _einsum_dense(layer: layers.EinsumDense, x: Tensor) -> Tensor:
    if (contraction := Contraction.find(layer.equation)) is None:
        raise Unsupported(f"its equation {layer.equation} is no product on the last axes")
    kernel = np.asarray(layer.kernel)
    terms = [Stages.dense(EinsumProjection.matrix_of(layer, kernel))]
    outputs = contraction.sizes(kernel.shape)[1]
    return finished(_contracted(x, terms, contraction.summed, outputs), layer)


@rule_for("ops.numpy.Matmul", "ops.numpy.Dot")
def _matmul(_: keras.Operation, x1: Tensor, x2: np.ndarray) -> Tensor:
    if not isinstance(x1, Tensor) or isinstance(x2, Tensor) or np.ndim(x2) > 2:
        raise Unsupported("this format multiplies only by a matrix of weights, on the right")
    stages = x2.stages if isinstance(x2, StructuredArray) else None
    y = multiplied(x1, [stages or Stages.dense(np.reshape(x2, (len(x2), -1)))])
    return y.shaped(*y.features[:-1]) if np.ndim(x2) == 1 else y


@rule_for(EmbeddingLayer)
def _our_embedding(layer: EmbeddingLayer, x: Tensor, reverse: bool = False) -> Tensor:
    if reverse:
        return multiplied(x, [stages.transposed() for stages in terms_of(layer)])
    return _embedded(x, terms_of(layer))


@rule_for(layers.Embedding)
def _embedding(layer: layers.Embedding, x: Tensor, reverse: bool = False) -> Tensor:
    table = Stages.dense(np.asarray(layer.embeddings))
    if not reverse:
        return _embedded(x, [table])
    tied = layer.tie_weights
    logits = multiplied(
        x, [table.transposed() if tied else Stages.dense(np.asarray(layer.reverse_embeddings))]
    )
    cap = layer.logit_soft_cap
    return logits if cap is None else (logits / cap).map("tanh") * cap


def _contracted(x: Tensor, terms: Sequence[Stages], summed: int, outputs: Sequence[int]) -> Tensor:
    x = x if len(x.features) >= summed else x.as_row()
    leading = x.features[:-summed]
    rows = x.shaped(*leading, math.prod(x.features[-summed:]))
    return multiplied(rows, terms).shaped(*leading, *outputs)


def _embedded(ids: Tensor, terms: Sequence[Stages]) -> Tensor:
    """The rows, with the mask of `mask_zero`. The graph says whether the layer hands that on."""
    if terms[0].inputs > MOST_WIDTH:
        raise Unsupported(f"it has {terms[0].inputs:,} ids, and {MOST_WIDTH:,} is the most")
    first, *others = (_rows(ids, stages.ungrouped()) for stages in terms)
    return sum(others, first).masked(combine("not_equal", ids, 0.0))


def _rows(ids: Tensor, stages: Stages) -> Tensor:
    """Looks the ids up in the first stage, and takes the rows through the others."""
    first, *others = stages.items
    if isinstance(first, Selection):  # The ids are renumbered.
        numbers = StoredMatrix.dense(np.argsort(first.features)[:, None])
        renumbered = ids.changed(op.Lookup(numbers), ids.features)
        return _rows(renumbered, Stages(stages.inputs, (*others,)))
    table = first.matrix
    if (runs := stages.inputs // table.inputs) > 1:  # It stands on a diagonal, once for each run.
        repeated = Codebook(table.in_full(), np.arange(stages.inputs) % table.inputs)
        table = StoredMatrix(stages.inputs, runs * table.outputs, repeated, blocks=runs)
    rows = ids.changed(op.Lookup(table), (*ids.features, table.outputs))
    return multiplied(rows, [Stages(table.outputs, (*others,))]) if others else rows
