"""Tells what an object of tf_keras or tfmot is, without importing either package."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

import tensorflow as tf

from compressproj.importers.tf_keras.tensors import Nest

if TYPE_CHECKING:
    import tf_keras

OldLayer: TypeAlias = "tf_keras.layers.Layer"
OldModel: TypeAlias = "tf_keras.Model"
OldNode: TypeAlias = "tf_keras.src.engine.node.Node"  # A node is one call of a layer in a graph.
OldTensor: TypeAlias = "tf_keras.src.engine.keras_tensor.KerasTensor"

_ENGINE, _LAYERS = "tf_keras.src.engine", "tf_keras.src.layers"
_TFMOT = "tensorflow_model_optimization.python.core"
# `is_a` finds these classes in these modules, and all others in `tf_keras.layers`.
_MODULES = {
    **dict.fromkeys(("Model", "Sequential"), "tf_keras"),
    **dict.fromkeys(("AddLoss", "AddMetric"), f"{_ENGINE}.base_layer"),
    **dict.fromkeys(("KerasTensor", "RaggedKerasTensor"), f"{_ENGINE}.keras_tensor"),
    **dict.fromkeys(
        ("ClassMethod", "InstanceMethod", "InstanceProperty", "SlicingOpLambda", "TFOpLambda"),
        f"{_LAYERS}.core.tf_op_layer",
    ),
    "BaseDenseAttention": f"{_LAYERS}.attention.base_dense_attention",
    "BatchNormalizationBase": f"{_LAYERS}.normalization.batch_normalization",
    "Conv": f"{_LAYERS}.convolutional.base_conv",
    "ConvLSTM": f"{_LAYERS}.rnn.base_conv_lstm",
    "DepthwiseConv": f"{_LAYERS}.convolutional.base_depthwise_conv",
    "DropoutRNNCellMixin": f"{_LAYERS}.rnn.dropout_rnn_cell_mixin",
    "IndexLookup": f"{_LAYERS}.preprocessing.index_lookup",
    "SeparableConv": f"{_LAYERS}.convolutional.base_separable_conv",
    "ClusterWeights": f"{_TFMOT}.clustering.keras.cluster_wrapper",
    "PruneLowMagnitude": f"{_TFMOT}.sparsity.keras.pruning_wrapper",
    "QuantizeLayer": f"{_TFMOT}.quantization.keras.quantize_layer",
    "QuantizeWrapper": f"{_TFMOT}.quantization.keras.quantize_wrapper",
}


class Refusal(ValueError):
    """A layer cannot be converted. The message names that layer."""


def is_a(value: object, *names: str) -> bool:
    """Says whether `value` is an instance of one of these classes of tf_keras or tfmot.

    A class whose module has not been imported has no instances, so nothing is imported to ask.
    """
    for name in names:
        module = sys.modules.get(_MODULES.get(name, "tf_keras.layers"))
        if module is not None and isinstance(value, getattr(module, name)):
            return True
    return False


def is_legacy(model: object) -> bool:
    """Says whether `model` is a model or a layer of tf_keras."""
    return is_a(model, "Layer")


def is_stock(defined: Callable[..., object]) -> bool:
    """Says whether tf_keras defined this class or function, and not the user.

    The name of the module is Python's only record of that. A user's subclass passes every
    `isinstance` that a stock class passes, and tf_keras keeps no list of its classes and methods.
    """
    return (getattr(defined, "__module__", None) or "").startswith("tf_keras.")


def stock_name(old: OldLayer) -> str | None:
    """Returns the name of the stock class that computes what `old` does, if there is one.

    A user's subclass still counts as stock if all it does is choose which weights are pruned. The
    name is all that ties a class of tf_keras to its counterpart in Keras 3.
    """
    for cls in type(old).__mro__:
        if is_stock(cls):
            return cls.__name__
        inherited = (name for name in vars(cls) if not name.startswith("__") or name == "__call__")
        if any(callable(getattr(cls, n)) and n != "get_prunable_weights" for n in inherited):
            return None
    return None


def is_wrapper(layer: OldLayer) -> bool:
    """Says whether `layer` is the wrapper in which tfmot prunes a layer."""
    return is_a(layer, "PruneLowMagnitude")


def unwrapped(layer: OldLayer) -> OldLayer:
    return unwrapped(layer.layer) if is_wrapper(layer) else layer


def is_graph(layer: OldLayer) -> bool:
    """Says whether `layer` is a Sequential or functional model that knows its inputs."""
    return bool(getattr(layer, "_is_graph_network", False)) and is_stock(type(layer).call)


def all_layers(layer: OldLayer) -> list[OldLayer]:
    """Returns `layer` and all layers inside it, including cells and wrapped layers."""
    return list(layer._flatten_layers())


def nodes(model: OldModel) -> Iterator[OldNode]:
    """Yields the calls that a graph makes, in the order in which tf_keras makes them."""
    for depth in sorted(model._nodes_by_depth, reverse=True):
        yield from (node for node in model._nodes_by_depth[depth] if not node.is_input)


def has_mask(nest: Nest[OldTensor]) -> bool:
    return any(getattr(x, "_keras_mask", None) is not None for x in tf.nest.flatten(nest))


def is_symbolic(x: object) -> bool:
    return is_a(x, "KerasTensor")


def is_ragged(x: object) -> bool:
    return is_a(x, "RaggedKerasTensor")


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute for a while. It avoids `setattr`, where tf_keras would track the value."""
    held = vars(owner)
    before = {name: held[name]} if name in held else {}
    held[name] = value
    try:
        yield
    finally:
        del held[name]
        held.update(before)
