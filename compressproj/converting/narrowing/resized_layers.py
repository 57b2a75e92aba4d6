"""The kinds of layer that `narrow` knows, and how each is built with fewer inputs or units."""

import math
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.layers import Layer

from compressproj.converting.calibration import stacked_cells
from compressproj.converting.narrowing.groups import Dependent
from compressproj.layers import (
    EinsumProjection,
    EmbeddingLayer,
    ProjectionLayer,
    StructuredLayer,
    counterparts,
    initial,
)
from compressproj.layers.einsum_projection import Contraction
from compressproj.layers.frames import Affine
from compressproj.models import copying, tree
from compressproj.structures import Dense

CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
# The entry of each layer's config that holds its width.
_WIDTH_OPTIONS = {
    **dict.fromkeys([layers.Dense, layers.LSTM, layers.GRU, layers.SimpleRNN, layers.RNN], "units"),
    **dict.fromkeys(stacked_cells.CELLS, "units"),
    **dict.fromkeys(CONVOLUTIONS, "filters"),
    layers.Embedding: "output_dim",
}
_NORMALISATIONS = (layers.LayerNormalization, layers.RMSNormalization, layers.BatchNormalization)
_WITH_LORA = (
    layers.Dense,
    *CONVOLUTIONS,
    layers.Embedding,
    layers.EinsumDense,
    ProjectionLayer,
    EmbeddingLayer,
)


def width(layer: Layer) -> int | None:
    """The count of a layer's units, or None if it has none that can be removed."""
    if layer.quantization_mode or (isinstance(layer, _WITH_LORA) and layer.lora_enabled):
        return None
    if type(layer) in stacked_cells.CELLS:
        return layer.units
    if made := einsum_sizes(layer)[1]:
        return math.prod(made)
    if isinstance(layer, StructuredLayer):
        is_known = layer.resized_options(1, 1) is not None
    else:
        is_stock = type(layer) in _WIDTH_OPTIONS and counterparts.find(layer) is not None
        is_known = is_stock and not tree.structured_matrices(layer)
    matrices = list(tree.matrices(layer).values()) if is_known else []
    return matrices[0].shape.units if matrices else None


def einsum_sizes(layer: Layer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes of the axes that an `EinsumDense` sums, and of those that it makes.

    There are none for any other layer, or if the kernel has these axes in another order.
    """
    if type(layer) is EinsumProjection:
        order, sizes = layer.order, (layer.input_sizes, layer.output_sizes)
    elif type(layer) is layers.EinsumDense and not layer.quantization_mode:
        contraction = Contraction.find(layer.equation)
        if not contraction or tree.structured_matrices(layer) or not counterparts.find(layer):
            return (), ()
        order, sizes = contraction.order, contraction.sizes(layer.kernel.shape)
    else:
        return (), ()
    return sizes if list(order) == sorted(order) else ((), ())


def is_embedding(layer: Layer) -> bool:
    return isinstance(layer, layers.Embedding | EmbeddingLayer)


def is_recurrent(layer: Layer) -> bool:
    """Whether it is a recurrent layer, or a cell of Keras' own."""
    if isinstance(layer, StructuredLayer):
        return "recurrent_kernel" in layer.matrices
    return isinstance(layer, (layers.RNN, *stacked_cells.CELLS))


def state_count(layer: Layer) -> int:
    """The count of tensors in the state of a recurrent layer or cell. Other layers have none."""
    return len(keras.tree.flatten(layer.state_size)) if is_recurrent(layer) else 0


def activations(layer: Layer) -> list[Callable[[tf.Tensor], tf.Tensor]]:
    """The activation functions of a layer that has a `width`."""
    if is_embedding(layer):
        return []
    cell = layer.cell if isinstance(layer, layers.RNN) else layer
    if isinstance(cell, StructuredLayer):
        has_gates = any(matrix.shape.groups > 1 for matrix in cell.matrices.values())
    else:
        has_gates = isinstance(cell, layers.LSTMCell | layers.GRUCell)
    found = [cell.activation, cell.recurrent_activation] if has_gates else [cell.activation]
    return [activation for activation in found if callable(activation)]


def acts_on_each_unit(layer: Layer, rank: int) -> bool:
    """Whether the layer keeps the width of its input, and has weights for each feature."""
    if type(layer) in _NORMALISATIONS:
        return [axis % rank for axis in keras.tree.flatten(layer.axis)] == [rank - 1]
    if type(layer) in (layers.DepthwiseConv1D, layers.DepthwiseConv2D):
        return layer.depth_multiplier == 1 and layer.data_format == "channels_last"
    return type(layer) is layers.PReLU or (type(layer) is Affine and len(layer.shape) == 1)


def mixes_units(layer: Layer) -> bool:
    """Whether each of the layer's outputs depends on how many units it reads."""
    return isinstance(layer, layers.LayerNormalization | layers.RMSNormalization)


def sliced(dependent: Dependent, kept: np.ndarray) -> Layer:
    """A copy of a layer that `acts_on_each_unit`, with the weights of the `kept` units alone."""
    new = _built(dependent, dependent.layer.get_config(), (len(kept),))
    for old, variable in zip(dependent.layer.weights, new.weights, strict=True):
        axes = [axis for axis, size in enumerate(old.shape) if size != variable.shape[axis]]
        variable.assign(np.take(old, kept, axes[0]) if axes else old)
        variable.trainable = old.trainable
    return new


def blank(dependent: Dependent, inputs: int, units: int) -> Layer:
    """A layer like the given one in those sizes, with dense matrices that are still to be set."""
    layer, config = dependent.layer, dependent.layer.get_config()
    summed, made = map(_with_product, einsum_sizes(layer), (inputs, units))
    if type(layer) is EinsumProjection:
        config |= {"input_sizes": summed, "output_sizes": made, "structure": Dense()}
    elif type(layer) is layers.EinsumDense:
        config["output_shape"] = (*config["output_shape"][: -len(made)], *made)
    elif isinstance(layer, StructuredLayer):
        config |= (layer.resized_options(inputs, units) or {}) | {"structure": Dense()}
    elif type(layer) is layers.RNN:
        config["cell"]["config"]["units"] = units
        config["cell"].pop("build_config", None)  # It has the old count of inputs.
    else:
        config[_WIDTH_OPTIONS[type(layer)]] = units
    with initial.skipped():
        new = _built(dependent, config, summed or (inputs,))
    if isinstance(new, StructuredLayer):
        for name in dict.fromkeys(key.partition("/")[0] for key in new.theta):
            new.set_trainable(name, layer.is_trainable(name))
    else:
        for old, variable in zip(layer.weights, new.weights, strict=True):
            variable.trainable = old.trainable
    return new


def restacked(dependent: Dependent, cells: Sequence[Layer]) -> Layer:
    """An `RNN` like the given one, whose stack holds those built `cells`."""
    old = dependent.layer.cell
    stack = layers.StackedRNNCells(cells, name=old.name, dtype=old.dtype_policy)
    return _built(
        dependent, dependent.layer.get_config() | {"cell": stack}, cells[0].kernel.shape[:1]
    )


def set_weights(layer: Layer, weights: Mapping[str, np.ndarray]) -> None:
    """Sets a layer's weights by name. Each matrix is given as `[inputs, outputs]`."""
    if isinstance(layer, StructuredLayer):
        layer.load_arrays(weights)
        return
    for variable in tree.variables(layer):
        value = weights[variable.name]
        if isinstance(layer, CONVOLUTIONS) and variable.ndim > 2:
            # A convolution's matrix has one channel's taps after another's.
            value = value.reshape(variable.shape[-2], -1, variable.shape[-1]).swapaxes(0, 1)
        variable.assign(value.reshape(variable.shape))


def _with_product(sizes: tuple[int, ...], product: int) -> tuple[int, ...]:
    """The sizes, with the first one changed so that they have that product."""
    return sizes and (product // math.prod(sizes[1:]), *sizes[1:])


def _built(dependent: Dependent, config: dict[str, object], last: Sequence[int]) -> Layer:
    """A layer of that config, for inputs with those `last` axes."""
    kind = type(dependent.layer)
    new = kind(**config) if isinstance(config.get("cell"), Layer) else kind.from_config(config)
    if not new.built:
        shape = dependent.input_shape
        new.build(shape if is_embedding(new) else (*shape[: -len(last)], *last))
    new.supports_masking, new.autocast = dependent.layer.supports_masking, dependent.layer.autocast
    copying.mark_resized(new)
    return new
