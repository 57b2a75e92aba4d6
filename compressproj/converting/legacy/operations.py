"""The layers that run a tf op or a Python function between a model's other layers."""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from compressproj.converting.legacy import literals, symbols
from compressproj.converting.legacy.functions import register

Spec = dict[str, Any]  # the arguments of a KerasTensor


def spec_of(spec: tf.TypeSpec) -> Spec:
    """Keras 3 has no tensors of unknown rank. It does not hold a layer to the rank given here."""
    shape = [None] if spec.shape.rank is None else spec.shape.as_list()
    kinds = {"sparse": tf.SparseTensorSpec, "ragged": tf.RaggedTensorSpec}
    flags = {name: True for name, kind in kinds.items() if isinstance(spec, kind)}
    return {"shape": shape, "dtype": spec.dtype.name} | flags


@register
class TFOp(keras.layers.Layer):
    """Calls the function `symbol` of TensorFlow, and hands no mask on.

    `arguments` are the positional and the named ones as `literals.encoded` gives them, with slots
    for the layer's inputs. Several results come as a flat list, which `specs` describes.
    """

    def __init__(self, symbol: str, arguments: Any, specs: list[Spec], **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        symbols.function_of(symbol)
        self.symbol, self._config = symbol, _Untracked({"arguments": arguments, "specs": specs})

    def build(self, inputs_shape: Any) -> None:
        """It has no weights. Without this method Keras would run it on floats to find any."""

    def call(self, inputs: Any) -> Any:
        positional, named = literals.decoded(self._config.value["arguments"], _flat(inputs))
        return _one_or_list(symbols.function_of(self.symbol)(*positional, **named))

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None

    def compute_output_spec(self, inputs: Any) -> Any:
        return _outputs(self, self._config.value["specs"], inputs)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"symbol": self.symbol} | self._config.value


@register
class Lambda(keras.layers.Lambda):
    """Keras' layer takes all inputs and outputs for floats, and cannot load a `mask` function.

    With `specs`, it gives its results as `TFOp` does.
    """

    def __init__(self, function: Any, specs: list[Spec] | None = None, **kwargs: Any) -> None:
        super().__init__(function, **kwargs)
        self._specs, self.supports_masking = _Untracked(specs), True

    def build(self, inputs_shape: Any) -> None:
        """It has no weights. Without this method Keras would run it on floats to find any."""

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        if all(each is None for each in _flat(mask)):
            mask = None  # For several inputs, Keras 3 gives a list of None.
        outputs = super().call(inputs, mask, training)
        return outputs if self._specs.value is None else _one_or_list(outputs)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if any(map(keras.backend.is_keras_tensor, _flat(inputs))):
            return None  # The function may use tf ops, which take no symbolic tensors of Keras 3.
        return super().compute_mask(
            inputs, mask if any(m is not None for m in _flat(mask)) else None
        )

    def compute_output_spec(self, inputs: Any, **named: Any) -> Any:
        if self._specs.value is None:
            return keras.Operation.compute_output_spec(self, inputs, **named)
        return _outputs(self, self._specs.value, inputs, **named)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"specs": self._specs.value}

    @classmethod
    def from_config(cls, config: dict[str, Any], *more: Any, **named: Any) -> Any:
        mask = keras.saving.deserialize_keras_object(config.get("mask"))
        return super().from_config(config | {"mask": mask}, *more, **named)


class _Untracked:
    """Keeps Keras from turning the lists and dicts of a config into its own containers."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _outputs(layer: keras.layers.Layer, specs: list[Spec], inputs: Any, **named: Any) -> Any:
    """The tensors that tf_keras found, with any further sizes that these inputs fix.

    Tracing alone would lose the sizes that come from `tf.shape`, which only tf_keras follows.
    """
    shapes = [spec["shape"] for spec in specs]
    with contextlib.suppress(Exception):  # Keras cannot trace ragged tensors or unknown ranks.
        traced = _flat(keras.Operation.compute_output_spec(layer, inputs, **named))
        shapes = [
            [known if size is None else size for size, known in zip(x.shape, shape, strict=True)]
            for x, shape in zip(traced, shapes, strict=True)
        ]
    pairs = zip(specs, shapes, strict=True)
    return _one_or_list([keras.KerasTensor(**spec | {"shape": shape}) for spec, shape in pairs])


def _flat(nest: Any) -> list[Any]:
    return tf.nest.flatten(nest)


def _one_or_list(nest: Any) -> Any:
    leaves = _flat(nest)
    return leaves[0] if len(leaves) == 1 else leaves
