"""The types of the values that pass between the layers of a converted model."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

import keras
import tensorflow as tf

_Leaf = TypeVar("_Leaf")

# A `Nest[tf.Tensor]` is one tensor, or lists, tuples and dicts of tensors to any depth.
Nest: TypeAlias = _Leaf | Sequence["Nest[_Leaf]"] | Mapping[str, "Nest[_Leaf]"]

# A layer's `call` gets concrete tensors, and its `compute_output_spec` gets symbolic ones. Keras
# calls `compute_mask` with both kinds.
Concrete: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor
Symbolic: TypeAlias = keras.KerasTensor
Tensor: TypeAlias = Concrete | Symbolic

Mask: TypeAlias = tf.Tensor | Symbolic | None  # A mask is false at the padding.
Sizes: TypeAlias = tuple[int | None, ...]  # A tensor's shape has None for an unknown size.
