"""What a model takes as its input, and a made-up batch of that."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj.models.internals import Layer

_map = keras.tree.map_structure


def input_specs(model: Layer, sample: Any = None) -> Any:
    """Those that the model declares, or else those of `sample` with any batch size."""
    if declared := _declared(model):
        return _map(lambda x: tf.TensorSpec(x.shape, x.dtype), declared[0])
    if sample is not None:
        tensors = _map(lambda x: tf.convert_to_tensor(_narrowed(x)), sample)
        return _map(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), tensors)
    raise ValueError(f"{model.name!r} does not declare its inputs; give a batch of them as sample.")


def made_up(specs: Any, batch: int = 1, unknown: int = 32) -> Any:
    """Normal numbers, and for indices zeros and ones. Sizes that are not fixed are `unknown`."""
    rng = np.random.default_rng(0)

    def draw(spec: tf.TensorSpec) -> tf.Tensor:
        shape = [size or (unknown if axis else batch) for axis, size in enumerate(spec.shape)]
        values = rng.normal(size=shape) if spec.dtype.is_floating else rng.random(shape) < 0.8
        return tf.cast(values, spec.dtype)

    return _map(draw, specs)


def _declared(model: Layer) -> list[Any]:
    if isinstance(model, keras.Function):
        return [model.input]
    try:
        return model.inputs[:1] if isinstance(model, keras.Sequential) else []
    except (AttributeError, ValueError):  # It was never given a shape.
        return []


def _narrowed(x: Any) -> Any:
    return x.astype(np.float32) if isinstance(x, np.ndarray) and x.dtype == np.float64 else x
