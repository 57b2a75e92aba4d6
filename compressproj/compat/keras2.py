"""Reads the models of Keras 2, which is the package tf_keras, and the wrappers of tfmot.

Every use of their private names is here. Neither package is imported.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import tensorflow as tf

from compressproj.compat import patching, symbolic
from compressproj.compat.tracking import patched
from compressproj.core.nests import Nest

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
    **dict.fromkeys(("AddLoss", "AddMetric", "BaseRandomLayer"), f"{_ENGINE}.base_layer"),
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


def is_a(value: object, *names: str) -> bool:
    """Says whether `value` is an instance of one of these classes of tf_keras or tfmot.

    The classes of a package that has not been imported have no instances, so it stays unimported.
    """
    for name in names:
        module = _MODULES.get(name, "tf_keras.layers")
        is_imported = sys.modules.get(module.partition(".")[0]) is not None
        if is_imported and isinstance(value, patching.find(f"{module}:{name}")):
            return True
    return False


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
    return is_a(layer, "Model") and layer._is_graph_network and is_stock(type(layer).call)


def all_layers(layer: OldLayer) -> list[OldLayer]:
    """Returns `layer` and all layers inside it, including cells and wrapped layers."""
    return list(layer._flatten_layers())


def nodes(model: OldModel) -> Iterator[OldNode]:
    """Yields the calls that a graph makes, in the order in which tf_keras makes them."""
    for depth in sorted(model._nodes_by_depth, reverse=True):
        yield from (node for node in model._nodes_by_depth[depth] if not node.is_input)


def has_mask(nest: Nest) -> bool:
    return any(symbolic.mask_of(x) is not None for x in tf.nest.flatten(nest))


def is_symbolic(x: object) -> bool:
    return is_a(x, "KerasTensor")


def is_ragged(x: object) -> bool:
    return is_a(x, "RaggedKerasTensor")


def has_loss_functions(model: OldModel) -> bool:
    """Says whether `add_loss` was given a function."""
    return bool(model._callable_losses)


def takes_constants(recurrent: OldLayer) -> bool:
    return bool(recurrent._num_constants)


def lookup_of(layer: OldLayer) -> OldLayer:
    """Returns the layer that holds the vocabulary of a `TextVectorization`, or else `layer`."""
    return layer._lookup_layer if is_a(layer, "TextVectorization") else layer


def argument(layer: OldLayer, key: str) -> Any:
    """Returns the object that an entry of the layer's config describes, or None if it is not kept.

    Most layers keep it under the entry's key. Attention and text layers put an underscore first.
    """
    return getattr(layer, key, getattr(layer, f"_{key}", None))


def input_spec(model: OldModel, x: OldTensor) -> tf.TypeSpec:
    """Returns what a graph takes for its input `x`."""
    if is_a(model, "Sequential") and not model._has_explicit_input_shape and not model.stateful:
        # A Sequential without an Input remembers the size of its first batch, but takes any.
        return x.type_spec._unbatch()._batch(None)
    return x.type_spec


def symbol_name(function: Callable[..., Any]) -> str | None:
    """Returns the name in `tf` by which tf_keras knows an op, such as "math.abs"."""
    name_of = patching.find("tensorflow.python.util.tf_export:get_canonical_name_for_symbol")
    return name_of(function, add_prefix_to_v1_names=True)


def symbol_named(name: str) -> object:
    """Returns the member of `tf` that has this among its names, or None."""
    return patching.find("tensorflow.python.util.tf_export:get_symbol_from_name")(name)


def generators(model: OldModel) -> list[tf.random.Generator]:
    """Returns those of the layers that draw from a generator, and not from an op with a seed."""
    built = [randomness for randomness in _randomness(model) if randomness._built]
    return [randomness._generator for randomness in built if randomness._generator is not None]


def other_global_seed() -> contextlib.AbstractContextManager[None]:
    """An op that has a seed counts its draws, under that seed and the global one.

    Draws inside this block therefore leave the counts of the user's ops as they are.
    """
    return patched(patching.find("tensorflow.python.eager.context:context")(), "_seed", 0x5EED)


@contextlib.contextmanager
def attributes_preserved(model: OldModel) -> Iterator[None]:
    """Undoes what a call of `model` changes outside its variables: seeds, caches and losses."""
    with contextlib.ExitStack() as stack:
        for randomness in _randomness(model):
            stack.enter_context(patched(randomness, "_seed", randomness._seed))
        for layer in all_layers(model):
            stack.callback(setattr, layer, "_eager_losses", list(layer._eager_losses))
            if is_a(layer, "Sequential") and is_graph(layer):
                # Without an Input, it would rebuild its graph for this batch.
                stack.enter_context(patched(layer, "_has_explicit_input_shape", True))
            if is_a(layer, "DropoutRNNCellMixin"):
                for name in ("_dropout_mask_cache", "_recurrent_dropout_mask_cache"):
                    cache = getattr(layer, name)  # A ConvLSTM never empties this cache.
                    stack.enter_context(patched(layer, name, type(cache)(cache.default_factory)))
        yield


def _randomness(model: OldModel) -> list[Any]:
    """Returns the objects through which the layers draw random numbers."""
    return [lr._random_generator for lr in all_layers(model) if is_a(lr, "BaseRandomLayer")]
