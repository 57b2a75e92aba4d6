"""What a model takes as its input, and a made-up batch of that."""

from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracking
from compressproj.core.nests import Nest
from compressproj.models import samples, tree

_map = keras.tree.map_structure


class Arguments(NamedTuple):
    """The inputs of a layer whose `call` takes several, such as attention's query and value."""

    by_name: dict[str, Nest]


def call(model: Layer, inputs: Nest, training: bool = False) -> Nest:
    if isinstance(inputs, Arguments):
        return model(**inputs.by_name, training=training)
    return model(inputs, training=training)


def accept_any_length(model: Layer) -> None:
    """From now on, no functional model in `model` insists on the length that it was built for."""
    for functional in tracking.functional_models(tree.layers(model)):
        functional.input_spec = []


def declared_inputs(model: Layer) -> Nest:
    """The model's `keras.Input`s, nested as it takes them. None if it declares none."""
    if isinstance(model, keras.Function):
        return model.input
    try:
        return model.inputs[0] if isinstance(model, keras.Sequential) else None
    except (AttributeError, ValueError):  # The model was never given a shape.
        return None


def declared_specs(model: Layer) -> Nest:
    """The specs of the model's `keras.Input`s, or None if it declares none."""
    declared = declared_inputs(model)
    return None if declared is None else _map(_spec, declared)


def input_specs(model: Layer, sample: Nest = None) -> Nest:
    """The specs that the model declares, or else those of a batch with any number of examples."""
    if (declared := declared_inputs(model)) is not None:
        return _map(lambda x: tf.TensorSpec(x.shape, x.dtype), declared)
    if sample is not None:
        tensors = _map(samples.as_tensor, sample)
        return _map(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), tensors)
    raise ValueError(f"{model.name!r} does not declare its inputs; give a batch of them as sample.")


def guessed_specs(model: Layer) -> list[Nest]:
    """The specs that the model declares. Or else its built shapes, with floats and with ids."""
    if (declared := declared_specs(model)) is not None:
        return [declared]
    shapes = tracking.built_shapes(model)

    def specs(dtype: str) -> Nest:
        by_name = {
            name: keras.tree.map_shape_structure(lambda s: tf.TensorSpec(s, dtype), shape)
            for name, shape in shapes.items()
        }
        return Arguments(by_name) if len(by_name) > 1 else next(iter(by_name.values()))

    return [specs("float32"), specs("int32")] if shapes else []


def fit(inputs: Nest, specs: Nest) -> bool:
    """Whether each of `inputs` has the shape and the dtype of its spec."""
    given, wanted = keras.tree.flatten(inputs), keras.tree.flatten(specs)
    pairs = zip(wanted, given, strict=False)
    return len(given) == len(wanted) and all(spec.is_compatible_with(x) for spec, x in pairs)


def made_up(specs: Nest, batch: int = 1, unknown: int = 32) -> Nest:
    """Normal numbers, and for indices zeros and ones. Sizes that are not fixed are `unknown`."""
    rng = np.random.default_rng(0)

    def draw(spec: tf.TensorSpec) -> tf.Tensor:
        shape = [size or (unknown if axis else batch) for axis, size in enumerate(spec.shape)]
        values = rng.normal(size=shape) if spec.dtype.is_floating else rng.random(shape) < 0.8
        return tf.cast(values, spec.dtype)

    return _map(draw, specs)


def _spec(x: keras.KerasTensor) -> tf.TypeSpec:
    if x.sparse:
        return tf.SparseTensorSpec(x.shape, x.dtype)
    if x.ragged:
        return tf.RaggedTensorSpec(x.shape, x.dtype, x.ragged_rank, x.row_splits_dtype)
    return tf.TensorSpec(x.shape, x.dtype)
