"""The arguments of a tf_keras layer, as the Keras 3 layer in its place takes them."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import keras2
from compressproj.compat.keras2 import OldLayer, is_a
from compressproj.compat.tracking import patched
from compressproj.importers.tf_keras.layers import functions

LayerConfig = dict[str, Any]
_Change = Callable[[OldLayer, LayerConfig], object]  # A change edits the config in place.

# These arguments change no result, and Keras 3 has dropped them.
_DROPPED = {"batch_input_shape", "input_length", "implementation", "dynamic", "rng_type"}
_DROPPED |= {"query_shape", "key_shape", "value_shape"}
_FUNCTIONS = ("activation", "initializer", "regularizer", "constraint")
_TRANSPOSED = ("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose")
_SAME_IN_KERAS = {
    getattr(tf.nn, name): getattr(keras.activations, name)
    for name in ("elu", "relu", "selu", "sigmoid", "softplus", "softsign", "tanh")
}


class Lacking(ValueError):
    """An argument has a value that the stock class of Keras 3 cannot express."""


class Options:
    """Gives Keras 3 objects for the activations, regularizers and the like that a layer holds."""

    def __init__(self, custom_objects: Mapping[str, Any]) -> None:
        self._custom = custom_objects

    def of(
        self, old: OldLayer, cls: type[Layer], convert: Callable[[OldLayer], Layer]
    ) -> LayerConfig:
        """Returns the config of `old` for the class `cls`.

        `convert` makes the new layer for an old one that serves as an activation.
        """
        taken = inspect.signature(cls.__init__).parameters
        config = {k: v for k, v in _config(old).items() if k in taken or k not in _DROPPED}
        policy = old.dtype_policy.name
        config["dtype"] = None if policy == "_infer" else policy
        if not keras2.is_stock(type(old).get_config):
            return config  # The user's old class wrote this config, and the new one reads it.
        if old.activity_regularizer is not None and not is_a(old, "ActivityRegularization"):
            config["activity_regularizer"] = None  # Most layers leave this out of their config.
        for key in list(config):
            kind, label = key.rpartition("_")[2], f"{old.name}_{key}"
            held = keras2.argument(old, key)
            if kind == "activation" and held is not None:
                is_layer = is_a(held, "Layer")
                config[key] = _built(held, convert) if is_layer else self.function(held, label)
            elif kind in ("regularizer", "constraint") and held is not None:
                module = keras.regularizers if kind == "regularizer" else keras.constraints
                config[key] = self._same(held, module) or self.function(held, label)
            elif kind == "initializer":
                # The weights are copied later, so zeros can replace an initializer that Keras 3
                # lacks, or a whole pretrained matrix, which every file would hold a second time.
                small = np.ndim(getattr(held, "value", 0)) == 0
                config[key] = (small and self._same(held, keras.initializers)) or "zeros"
            elif key in ("standardize", "split") and callable(held):
                config[key] = self.function(held, label)
        return config

    def function(self, given: Callable[..., Any], label: str) -> Callable[..., Any]:
        """Returns the function that takes the place of `given` in Keras 3.

        Its key in `custom_objects` is its own name, or `label` if it has none.
        """
        name = getattr(given, "__name__", type(given).__name__)
        name = label if name in ("<lambda>", "partial") else name
        if name in self._custom and not inspect.isclass(self._custom[name]):
            return functions.Function(self._custom[name], name)
        tf_keras = sys.modules["tf_keras"]
        if given is tf_keras.activations.hard_sigmoid or given is tf_keras.backend.hard_sigmoid:
            return functions.hard_sigmoid
        if given is getattr(tf_keras.activations, name, None):
            return getattr(keras.activations, name)
        same = (new for op, new in _SAME_IN_KERAS.items() if op is given)
        return next(same, None) or functions.Function(given, name)

    def _same(self, given: Any, module: ModuleType) -> object:
        """Rebuilds an initializer, a regularizer or a constraint, or returns None if it cannot.

        The new class is the one of the same name in `custom_objects`, or else in `module` of Keras
        3. Only the name ties the classes of the two libraries together.
        """
        name = type(given).__name__
        cls = self._custom.get(name) or (
            keras2.is_stock(type(given)) and getattr(module, name, None)
        )
        from_tf_keras = any(map(keras2.is_stock, type(given).__mro__))
        return cls.from_config(given.get_config()) if cls and from_tf_keras else None


def _config(old: OldLayer) -> LayerConfig:
    """Returns `old.get_config()`, with a stand-in for each function that has no name.

    tf_keras cannot describe such a function, for example a `functools.partial`. `Options.of`
    replaces the stand-in.
    """
    with contextlib.ExitStack() as stack:
        for part in keras2.all_layers(old) if keras2.is_stock(type(old).get_config) else ():
            for key, held in list(vars(part).items()):
                described = hasattr(held, "__name__") or hasattr(held, "get_config")
                if key.endswith(_FUNCTIONS) and callable(held) and not described:
                    stack.enter_context(patched(part, key, tf.nn.relu))
        return old.get_config()


def _built(activation: OldLayer, convert: Callable[[OldLayer], Layer]) -> Layer:
    """Converts a layer that serves as an activation, and builds it, which Keras 3 would not do."""
    new = convert(activation)
    if activation.weights and not new.built:
        new.build(tuple(activation.get_build_config()["input_shape"]))
    return new


def adjust(old: OldLayer, config: LayerConfig) -> None:
    """Edits `config` where the stock class of Keras 3 differs. It may raise `Lacking`."""
    for names, change in _CHANGES.items():
        if is_a(old, *names.split()):
            change(old, config)


def _recurrent(old: OldLayer, config: LayerConfig) -> None:
    config.pop("time_major", None)  # `calls` swaps the axes around the layer.
    config.pop("enable_caching_device", None)
    if config.pop("num_constants", None):
        raise Lacking("the recurrent layers of Keras 3 take no constants")
    if is_a(old.cell, "StackedRNNCells") and old.cell.reverse_state_order:
        raise Lacking("Keras 3 has no reverse_state_order")
    if is_a(old, "ConvLSTM"):
        for key in ("unroll", "zero_output_for_mask"):
            config.pop(key, None)
    elif old.zero_output_for_mask:
        config["zero_output_for_mask"] = True


def _convolution(old: OldLayer, config: LayerConfig) -> None:
    if is_a(old, "DepthwiseConv", "SeparableConv"):
        for key in ("kernel_initializer", "kernel_regularizer", "kernel_constraint"):
            config.pop(key, None)
    if is_a(old, "DepthwiseConv", "SeparableConv", *_TRANSPOSED):
        config.pop("groups", None)
    if is_a(old, "SeparableConv") and old.padding == "causal":
        config["padding"] = "valid"  # `calls` pads the layer's input.


def _batch_normalization(old: OldLayer, config: LayerConfig) -> None:
    if old.virtual_batch_size is not None or old.adjustment is not None:
        raise Lacking("Keras 3 has neither virtual_batch_size nor adjustment")
    if len(axes := tf.nest.flatten(old.axis)) > 1:
        raise Lacking(f"Keras 3 keeps statistics along one axis, not along {axes}")
    config.update(axis=axes[0], synchronized=old.synchronized)


def _vocabulary(old: OldLayer, config: LayerConfig) -> None:
    """Puts the words into the config, whether they were adapted, set, or read from a file."""
    lookup = keras2.lookup_of(old)
    config.pop("vocabulary_size", None)
    config.pop("has_input_vocabulary", None)
    if is_a(old, "StringLookup"):
        config.pop("vocabulary_dtype", None)
    words = lookup.get_vocabulary()
    config["vocabulary"] = [str(w) if isinstance(w, str) else int(w) for w in words]
    if lookup.output_mode == "tf_idf":
        config["idf_weights"] = lookup.idf_weights_const.numpy()[: len(words)].tolist()


def _normalization(old: OldLayer, config: LayerConfig) -> None:
    if old.input_mean is not None:  # Keras 3 wants the mean and the variance in one shape.
        axes = sorted(axis % old.mean.shape.rank for axis in old.axis)
        shape = [old.mean.shape[axis] for axis in axes]
        for key in ("mean", "variance"):
            config[key] = getattr(old, key).numpy().reshape(shape).tolist()


def _relu(old: OldLayer, config: LayerConfig) -> None:
    for key in ("max_value", "negative_slope", "threshold"):
        config[key] = None if config[key] is None else float(config[key])


def _embedding(old: OldLayer, config: LayerConfig) -> None:
    if old.sparse:
        raise Lacking("the embeddings of Keras 3 give no sparse tensors")


def _renamed(before: str, after: str) -> _Change:
    return lambda _, config: config.update({after: float(config.pop(before))})


def _without(*keys: str) -> _Change:
    return lambda _, config: [config.pop(key, None) for key in keys]


# Each change applies to the instances of the classes of tf_keras that its key lists.
_CHANGES: dict[str, _Change] = {
    "RNN": _recurrent,
    "LSTMCell GRUCell SimpleRNNCell": _without("enable_caching_device"),
    "Conv": _convolution,
    "BatchNormalizationBase": _batch_normalization,
    "IndexLookup TextVectorization": _vocabulary,
    "Embedding": _embedding,
    "Normalization": _normalization,
    "LeakyReLU": _renamed("alpha", "negative_slope"),
    "ThresholdedReLU": _renamed("theta", "threshold"),
    "ReLU": _relu,
    "SpatialDropout1D SpatialDropout2D SpatialDropout3D": _without("noise_shape"),
    "SpatialDropout2D SpatialDropout3D": lambda old, config: config.update(
        data_format=old.data_format
    ),
    "AlphaDropout": lambda old, config: config.update(noise_shape=old.noise_shape, seed=old.seed),
    "BaseDenseAttention": _without("causal"),  # `calls` passes this to the layer's call.
    "Discretization": lambda old, config: config.update(
        bin_boundaries=[float(edge) for edge in old.bin_boundaries], num_bins=None
    ),
    "LocallyConnected1D LocallyConnected2D": lambda old, config: config.update(
        implementation=old.implementation
    ),
    "RandomHeight": lambda _, config: config.update(axis=-3),
    "RandomWidth": lambda _, config: config.update(axis=-2),
}
