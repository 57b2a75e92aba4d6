"""The layers that run a tf op or a Python function between a model's other layers."""

import contextlib
import types
from collections.abc import Callable
from typing import Any, Self

import keras
import tensorflow as tf

from compressproj.importers.tf_keras.layers import adapters, literals, symbols
from compressproj.importers.tf_keras.layers.functions import register
from compressproj.importers.tf_keras.layers.tensors import (
    Concrete,
    Mask,
    Nest,
    Sizes,
    Symbolic,
    Tensor,
)

Spec = dict[str, Any]  # A spec holds the arguments of a `KerasTensor`, as a config stores them.
# Keras does not look into a namespace, and so leaves the lists and dicts of a config as they are.
_Untracked = types.SimpleNamespace


def spec_of(spec: tf.TypeSpec) -> Spec:
    """Returns the arguments of the `KerasTensor` that stands for `spec`.

    Keras 3 has no tensors of unknown rank, so such a tensor is given the rank 1. Keras does not
    hold a layer to that rank.
    """
    shape = [None] if spec.shape.rank is None else spec.shape.as_list()
    kinds = {"sparse": tf.SparseTensorSpec, "ragged": tf.RaggedTensorSpec}
    flags = {name: True for name, kind in kinds.items() if isinstance(spec, kind)}
    return {"shape": shape, "dtype": spec.dtype.name} | flags


@register
class TFOp(adapters.Adapter):
    """Calls the function `symbol` of TensorFlow, and hands no mask on.

    `arguments` are the positional and the named ones as `literals.encoded` gives them, with
    placeholders for the layer's inputs. Several results come as a flat list, which `specs`
    describes.
    """

    def __init__(
        self, symbol: str, arguments: dict[str, Any], specs: list[Spec], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        symbols.function_of(symbol)
        self.symbol, self._config = symbol, _Untracked(arguments=arguments, specs=specs)

    def call(self, inputs: Nest[Concrete]) -> Nest[Concrete]:
        positional, named = literals.decoded(self._config.arguments, tf.nest.flatten(inputs))
        return _one_or_list(symbols.function_of(self.symbol)(*positional, **named))

    def compute_output_spec(self, inputs: Nest[Symbolic]) -> Nest[Symbolic]:
        return _outputs(self, self._config.specs, inputs)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"symbol": self.symbol} | vars(self._config)


@register
class Lambda(keras.layers.Lambda):
    """Calls a Python function. With `specs`, it gives its results as `TFOp` does.

    Keras' own `Lambda` takes all inputs and outputs for floats, and cannot load a `mask` function.
    """

    def __init__(
        self,
        function: Callable[..., Nest[Concrete]],
        specs: list[Spec] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(function, **kwargs)
        self._config, self.supports_masking = _Untracked(specs=specs), True

    def build(self, inputs_shape: Nest[Sizes]) -> None:
        """Builds nothing. Without this method Keras would run the layer on floats to build it."""

    def call(
        self, inputs: Nest[Concrete], mask: Nest[Mask] = None, training: bool | None = None
    ) -> Nest[Concrete]:
        outputs = super().call(inputs, _any_mask(mask), training)
        return outputs if self._config.specs is None else _one_or_list(outputs)

    def compute_mask(self, inputs: Nest[Tensor], mask: Nest[Mask] = None) -> Nest[Mask]:
        if any(map(keras.backend.is_keras_tensor, tf.nest.flatten(inputs))):
            return None  # The function may use tf ops, which take no symbolic tensors of Keras 3.
        return super().compute_mask(inputs, _any_mask(mask))

    def compute_output_spec(self, inputs: Nest[Symbolic], **named: Any) -> Nest[Symbolic]:
        if self._config.specs is None:
            return keras.Operation.compute_output_spec(self, inputs, **named)
        return _outputs(self, self._config.specs, inputs, **named)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"specs": self._config.specs}

    @classmethod
    def from_config(cls, config: dict[str, Any], *more: Any, **named: Any) -> Self:
        mask = keras.saving.deserialize_keras_object(config.get("mask"))
        return super().from_config(config | {"mask": mask}, *more, **named)


def _outputs(
    layer: keras.layers.Layer, specs: list[Spec], inputs: Nest[Symbolic], **named: Any
) -> Nest[Symbolic]:
    """Returns the tensors that tf_keras found, with any further sizes that these inputs fix.

    Tracing alone would lose the sizes that come from `tf.shape`, which only tf_keras follows.
    """
    shapes = [spec["shape"] for spec in specs]
    with contextlib.suppress(Exception):  # Keras cannot trace ragged tensors or unknown ranks.
        traced = tf.nest.flatten(keras.Operation.compute_output_spec(layer, inputs, **named))
        shapes = [
            [known if size is None else size for size, known in zip(x.shape, shape, strict=True)]
            for x, shape in zip(traced, shapes, strict=True)
        ]
    pairs = zip(specs, shapes, strict=True)
    return _one_or_list([keras.KerasTensor(**spec | {"shape": shape}) for spec, shape in pairs])


def _any_mask(mask: Nest[Mask]) -> Nest[Mask]:
    """For several inputs without masks, Keras 3 gives a list of None, where tf_keras gave None."""
    return None if all(each is None for each in tf.nest.flatten(mask)) else mask


def _one_or_list(nest: Nest[Tensor]) -> Tensor | list[Tensor]:
    leaves = tf.nest.flatten(nest)
    return leaves[0] if len(leaves) == 1 else leaves
