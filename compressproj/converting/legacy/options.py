"""The arguments of a tf_keras layer, as the Keras 3 layer in its place takes them."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj.converting.legacy import functions
from compressproj.converting.legacy.old import Old, all_layers, is_a, is_legacy, is_stock, patched

Config = dict[str, Any]

# Arguments that change no result, and that Keras 3 has dropped.
_DROPPED = {"batch_input_shape", "input_length", "implementation", "dynamic", "rng_type"}
_DROPPED |= {"query_shape", "key_shape", "value_shape"}
_FUNCTIONS = ("activation", "initializer", "regularizer", "constraint")
_SAME_IN_KERAS = {
    getattr(tf.nn, name): getattr(keras.activations, name)
    for name in ("elu", "relu", "selu", "sigmoid", "softplus", "softsign", "tanh")
}


class Lacking(ValueError):
    """An argument has a value for which the stock class of Keras 3 has nothing."""


class Options:
    """Gives Keras 3 objects for the activations, regularizers and the like that a layer holds."""

    def __init__(self, custom_objects: Mapping[str, Any]) -> None:
        self._custom = custom_objects

    def of(self, old: Old, cls: type, convert: Callable[[Old], Any]) -> Config:
        """The config of `old` for the class `cls`. `convert` is for a layer as an activation."""
        taken = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
        config = {k: v for k, v in _config(old).items() if k in taken or k not in _DROPPED}
        policy = old.dtype_policy.name
        config["dtype"] = None if policy == "_infer" else policy
        if not is_stock(type(old).get_config):
            return config  # The user's class has written it, for the user's class to read.
        if old.activity_regularizer is not None and not is_a(old, "ActivityRegularization"):
            config["activity_regularizer"] = None  # Most layers leave it out of their config.
        for key in list(config):
            kind, label = key.rpartition("_")[2], f"{old.name}_{key}"
            held = getattr(old, key, getattr(old, f"_{key}", None))
            if kind == "activation" and held is not None:
                is_layer = is_a(held, "Layer")
                config[key] = _built(held, convert) if is_layer else self.function(held, label)
            elif kind in ("regularizer", "constraint") and held is not None:
                config[key] = self._same(held, getattr(keras, f"{kind}s")) or self.function(
                    held, label
                )
            elif kind == "initializer":
                # The weights are copied, so any will do in place of one that Keras 3 lacks, or of
                # a whole pretrained matrix, which every file would hold a second time.
                small = np.ndim(getattr(held, "value", 0)) == 0
                config[key] = (small and self._same(held, keras.initializers)) or "zeros"
            elif key in ("standardize", "split") and callable(held):
                config[key] = self.function(held, label)
        return config

    def function(self, given: Any, label: str) -> Any:
        """`label` names it in `custom_objects` if it has no name of its own."""
        name = getattr(given, "__name__", type(given).__name__)
        name = label if name in ("<lambda>", "partial") else name
        if name in self._custom and not inspect.isclass(self._custom[name]):
            return functions.Function(self._custom[name], name)
        if is_stock(given) and name == "hard_sigmoid":
            return functions.hard_sigmoid
        if is_stock(given) and given.__module__.endswith(".activations"):
            return getattr(keras.activations, name)
        same = (new for op, new in _SAME_IN_KERAS.items() if op is given)
        return next(same, None) or functions.Function(given, name)

    def _same(self, given: Any, module: Any) -> Any:
        """The object of the same class in that module of Keras 3, or of the user's in its place."""
        name = type(given).__name__
        cls = self._custom.get(name) or (is_stock(type(given)) and getattr(module, name, None))
        return cls.from_config(given.get_config()) if cls and is_legacy(given) else None


def _config(old: Old) -> Config:
    """tf_keras cannot describe a function without a name, such as a `functools.partial`."""
    with contextlib.ExitStack() as stack:
        for part in all_layers(old) if is_stock(type(old).get_config) else ():
            for key, held in list(vars(part).items()):
                described = hasattr(held, "__name__") or hasattr(held, "get_config")
                if key.endswith(_FUNCTIONS) and callable(held) and not described:
                    stack.enter_context(patched(part, key, tf.nn.relu))  # `of` replaces it.
        return old.get_config()


def _built(activation: Old, convert: Callable[[Old], Any]) -> Any:
    """Keras 3 does not build a layer that serves as an activation."""
    new = convert(activation)
    if activation.weights and not new.built:
        new.build(tuple(activation._build_input_shape))
    return new


def adjust(old: Old, config: Config) -> None:
    """Changes what a stock class of Keras 3 spells otherwise. It may raise `Lacking`."""
    for names, change in _CHANGES.items():
        if is_a(old, *names.split()):
            change(old, config)


def _recurrent(old: Old, config: Config) -> None:
    config.pop("time_major", None)  # The graph swaps the axes around it.
    config.pop("enable_caching_device", None)
    if config.pop("num_constants", None):
        raise Lacking("the recurrent layers of Keras 3 take no constants")
    if getattr(old.cell, "reverse_state_order", False):
        raise Lacking("Keras 3 has no reverse_state_order")
    if is_a(old, "ConvLSTM"):
        for key in ("unroll", "zero_output_for_mask"):
            config.pop(key, None)
    elif old.zero_output_for_mask:
        config["zero_output_for_mask"] = True


def _convolution(old: Old, config: Config) -> None:
    if is_a(old, "DepthwiseConv", "SeparableConv"):
        for key in ("kernel_initializer", "kernel_regularizer", "kernel_constraint"):
            config.pop(key, None)
    if is_a(old, "DepthwiseConv", "SeparableConv") or type(old).__name__.endswith("Transpose"):
        config.pop("groups", None)
    if is_a(old, "SeparableConv") and old.padding == "causal":
        config["padding"] = "valid"  # The graph pads its input.


def _batch_normalization(old: Old, config: Config) -> None:
    if old.virtual_batch_size is not None or old.adjustment is not None:
        raise Lacking("Keras 3 has neither virtual_batch_size nor adjustment")
    if len(axes := tf.nest.flatten(old.axis)) > 1:
        raise Lacking(f"Keras 3 keeps statistics along one axis, not along {axes}")
    config.update(axis=axes[0], synchronized=old.synchronized)


def _vocabulary(old: Old, config: Config) -> None:
    """The words go into the config, whether they were adapted, set, or read from a file."""
    lookup: Old = getattr(old, "_lookup_layer", old)
    config.pop("vocabulary_size", None)
    config.pop("has_input_vocabulary", None)
    if is_a(old, "StringLookup"):
        config.pop("vocabulary_dtype", None)
    words = lookup.get_vocabulary()
    config["vocabulary"] = [str(w) if isinstance(w, str) else int(w) for w in words]
    if lookup.output_mode == "tf_idf":
        config["idf_weights"] = lookup.idf_weights_const.numpy()[: len(words)].tolist()


def _normalization(old: Old, config: Config) -> None:
    if old.input_mean is not None:  # Keras 3 wants the two in one shape.
        shape = [old.mean.shape[axis] for axis in old._keep_axis]
        for key in ("mean", "variance"):
            config[key] = getattr(old, key).numpy().reshape(shape).tolist()


def _relu(old: Old, config: Config) -> None:
    for key in ("max_value", "negative_slope", "threshold"):
        config[key] = None if config[key] is None else float(config[key])


def _embedding(old: Old, config: Config) -> None:
    if old.sparse:
        raise Lacking("the embeddings of Keras 3 give no sparse tensors")


def _renamed(before: str, after: str) -> Callable[[Old, Config], None]:
    return lambda _, config: config.update({after: float(config.pop(before))})


def _without(*keys: str) -> Callable[[Old, Config], Any]:
    return lambda _, config: [config.pop(key, None) for key in keys]


_CHANGES: dict[str, Callable[[Old, Config], Any]] = {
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
    "BaseDenseAttention": _without("causal"),  # The graph gives it to the call.
    "Discretization": lambda old, config: config.update(
        bin_boundaries=[float(edge) for edge in old.bin_boundaries], num_bins=None
    ),
    "LocallyConnected1D LocallyConnected2D": lambda old, config: config.update(
        implementation=old.implementation
    ),
    "RandomHeight": lambda _, config: config.update(axis=-3),
    "RandomWidth": lambda _, config: config.update(axis=-2),
}
