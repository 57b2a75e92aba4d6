"""Makes a layer like another, with fewer inputs or fewer units."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np
from keras import layers
from keras.layers import Layer

from compressproj.converting.calibration import stacks
from compressproj.converting.narrowing.groups import Use
from compressproj.layers import StructuredLayer, counterparts, initial
from compressproj.models import converted, tree
from compressproj.structures import Dense

_WIDTH_OPTIONS = {
    **dict.fromkeys([layers.Dense, layers.LSTM, layers.GRU, layers.SimpleRNN, layers.RNN], "units"),
    **dict.fromkeys(stacks.CELLS, "units"),
    layers.Conv1D: "filters",
    layers.Embedding: "output_dim",
}
_NORMALISATIONS = (layers.LayerNormalization, layers.RMSNormalization, layers.BatchNormalization)


def width(layer: Layer) -> int | None:
    """The count of a layer's units, or None if it has none that can be removed."""
    if getattr(layer, "lora_enabled", False) or layer.quantization_mode:
        return None
    if type(layer) in stacks.CELLS:
        return layer.units
    if isinstance(layer, StructuredLayer):
        known = layer.resized_options(1, 1) is not None
    else:
        stock = type(layer) in _WIDTH_OPTIONS and counterparts.find(layer)
        known = bool(stock) and not tree.structured_matrices(layer)
    return (
        next(iter(tree.matrices(layer).values())).shape.units
        if known and tree.matrices(layer)
        else None
    )


def is_table(layer: Layer) -> bool:
    return hasattr(layer, "mask_zero")


def acts_on_each_unit(layer: Layer, rank: int) -> bool:
    """Whether the layer keeps the width of its input, and has weights for each feature."""
    if type(layer) in _NORMALISATIONS:
        return [axis % rank for axis in keras.tree.flatten(layer.axis)] == [rank - 1]
    if type(layer) is layers.DepthwiseConv1D:
        return layer.depth_multiplier == 1 and layer.data_format == "channels_last"
    return type(layer) is layers.PReLU


def mixes_units(layer: Layer) -> bool:
    return isinstance(layer, layers.LayerNormalization | layers.RMSNormalization)


def following(use: Use, kept: np.ndarray) -> Layer:
    """A layer that `acts_on_each_unit`, for those features alone."""
    new = _built(use, use.layer.get_config(), len(kept))
    for old, variable in zip(use.layer.weights, new.weights, strict=True):
        axes = [axis for axis, size in enumerate(old.shape) if size != variable.shape[axis]]
        variable.assign(np.take(old, kept, axes[0]) if axes else old)
        variable.trainable = old.trainable
    return new


def blank(use: Use, inputs: int, units: int) -> Layer:
    """A layer of that `width`, with dense matrices, whose weights are still to be set."""
    layer, config = use.layer, use.layer.get_config()
    if isinstance(layer, StructuredLayer):
        config |= (layer.resized_options(inputs, units) or {}) | {"structure": Dense()}
    elif type(layer) is layers.RNN:
        config["cell"]["config"]["units"] = units
        config["cell"].pop("build_config", None)  # It has the old count of inputs.
    else:
        config[_WIDTH_OPTIONS[type(layer)]] = units
    with initial.skipped():
        new = _built(use, config, inputs)
    if isinstance(new, StructuredLayer):
        for name in dict.fromkeys(key.partition("/")[0] for key in new.theta):
            new.set_trainable(name, layer.is_trainable(name))
    else:
        for old, variable in zip(layer.weights, new.weights, strict=True):
            variable.trainable = old.trainable
    return new


def restacked(use: Use, cells: Sequence[Layer]) -> Layer:
    """A stack of other cells, which are built."""
    old = use.layer.cell
    stack = layers.StackedRNNCells(cells, name=old.name, dtype=old.dtype_policy)
    return _built(use, use.layer.get_config() | {"cell": stack}, cells[0].kernel.shape[0])


def set_weights(layer: Layer, weights: Mapping[str, np.ndarray]) -> None:
    """By name, with each matrix as `[inputs, outputs]`."""
    if isinstance(layer, StructuredLayer):
        layer.load_arrays(weights)
        return
    for variable in tree.variables(layer):
        value = weights[variable.name]
        if variable.ndim == 3:  # A convolution's matrix has one channel's taps after another's.
            value = value.reshape(variable.shape[1], variable.shape[0], -1).swapaxes(0, 1)
        variable.assign(value)


def _built(use: Use, config: dict[str, object], inputs: int) -> Layer:
    kind = type(use.layer)
    new = kind(**config) if isinstance(config.get("cell"), Layer) else kind.from_config(config)
    if not new.built:
        new.build(use.input_shape if is_table(new) else (*use.input_shape[:-1], inputs))
    new.supports_masking, new.autocast = use.layer.supports_masking, use.layer.autocast
    converted.mark_resized(new)
    return new
