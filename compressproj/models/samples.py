"""Tiny batches on which a converted model is compared with its original."""

import math
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import scipy.sparse
import tensorflow as tf
from keras.layers import Layer
from numpy.typing import ArrayLike

from compressproj.compat import keras2
from compressproj.core.nests import Nest
from compressproj.layers import EmbeddingLayer

ROWS = 3  # One row is whole, one is padded at its end, and one at its start.
# A size that is not fixed gets these. Convolutions and pooling may need the longer ones.
_LENGTHS = 6, 11, 40, 256, 2001
_LONG = 40  # A fixed length above this may be cut.
_MOST_FREE = 256 * 256  # The most positions that the free sizes of one example may make.
_MOST_NUMBERS = 2**24  # No made-up input holds more.

_map = keras.tree.map_structure


def few_then_all(batch: Nest) -> Iterator[Nest]:
    """The first rows of a batch, and then all of it."""
    given = keras.tree.flatten(batch)
    if all(isinstance(x, tf.Tensor) and x.shape.rank and len(x) > ROWS for x in given):
        yield _map(lambda x: x[:ROWS], batch)
    yield batch


def as_tensor(x: ArrayLike | None, dtype: str | None = None) -> tf.Tensor | None:
    """Without a `dtype`, NumPy's float64 becomes float32, as when a Keras model is called on it."""
    if x is None:
        return None
    if isinstance(x, scipy.sparse.spmatrix | scipy.sparse.sparray):
        return tf.sparse.from_dense(as_tensor(x.toarray(), dtype))
    tensor: tf.Tensor = x if tf.is_tensor(x) else tf.convert_to_tensor(np.asarray(x))
    if dtype is None:
        is_numpy_float64 = tensor is not x and tensor.dtype == tf.float64
        return tf.cast(tensor, tf.float32) if is_numpy_float64 else tensor
    if (tensor.dtype == tf.string) != (dtype == "string"):
        raise TypeError(f"{tensor.dtype.name} cannot be cast to {dtype}.")
    return tf.cast(tensor, dtype)


def seeded(specs: Nest, layers: Sequence[Layer], *, shorten: bool = False) -> Iterator[Nest]:
    """Padded batches that fit `specs`, to be tried in turn until the model takes one.

    `layers` are those of the model, of Keras 3 or of tf_keras. They tell which ids and words it
    knows, and what it takes for padding. With `shorten`, the first batches have short sequences
    even where `specs` fixes their length.
    """
    maker, seen = _Maker(layers), []
    flat = keras.tree.flatten(specs)
    free = max((list(spec.shape[1:]).count(None) for spec in flat), default=0)
    for unknown, cut in [(_LENGTHS[0], shorten), *((length, False) for length in _LENGTHS)]:
        shapes = [_shape(spec, unknown, cut, maker.reads_ids) for spec in flat]
        numbers = max(map(math.prod, shapes), default=0)
        if shapes in seen or numbers > _MOST_NUMBERS or unknown**free > _MOST_FREE:
            continue
        seen.append(shapes)
        for ids in (True, False) if maker.reads_ids else (False, True):
            pairs = zip(flat, shapes, strict=True)
            made = [maker.tensor(spec, shape, ids) for spec, shape in pairs]
            yield keras.tree.pack_sequence_as(specs, made)


def _shape(spec: tf.TypeSpec, unknown: int, cut: bool, reads_ids: bool) -> list[int]:
    sizes = [
        (unknown if axis else ROWS) if size is None else size
        for axis, size in enumerate(spec.shape)
    ]
    has_time = len(sizes) > 2 or (len(sizes) == 2 and reads_ids)
    if cut and has_time and sizes[1] > _LONG:
        sizes[1] = unknown
    return sizes


class _Maker:
    """Makes tensors of the ids, words and padding that these `layers` know."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._rng = np.random.default_rng(0)
        tables = [layer for layer in layers if isinstance(layer, EmbeddingLayer)]
        tables += _stock(layers, "Embedding")
        self.reads_ids = bool(tables)
        self._ids = min(100, *(table.input_dim for table in tables)) if tables else 2
        self._padding = next((layer.mask_value for layer in _stock(layers, "Masking")), 0)
        self._lookups = _stock(layers, "TextVectorization", "StringLookup")

    def tensor(self, spec: tf.TypeSpec, shape: list[int], ids: bool) -> tf.Tensor:
        """With `ids` a float input holds whole numbers too, as `keras.Input`'s default may."""
        if spec.dtype == tf.string:
            return tf.constant(self._rng.choice(self._words(), shape))
        values: np.ndarray
        if spec.dtype.is_floating and not (ids and len(shape) <= 2):
            values, padding = self._rng.normal(size=shape), self._padding
            values = np.abs(values) + 0.1 if ids else values  # A logarithm takes these.
        else:
            values, padding = self._rng.integers(min(1, self._ids - 1), self._ids, shape), 0
        if len(shape) > 1 and shape[1] > 2:
            values[1:2, -2:] = values[2:3, :1] = padding
        dense = tf.cast(values, spec.dtype)
        if isinstance(spec, tf.SparseTensorSpec):
            return tf.sparse.from_dense(dense)
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(dense)
        return dense

    def _words(self) -> list[str]:
        known = [word for layer in self._lookups for word in layer.get_vocabulary()[:8]]
        return [word for word in known if isinstance(word, str)] or ["a", "b"]


def _stock(layers: Sequence[Layer], *names: str) -> list[Layer]:
    """The instances of the classes that have these names in Keras 3 and in tf_keras."""
    classes = tuple(getattr(keras.layers, name) for name in names)
    return [layer for layer in layers if isinstance(layer, classes) or keras2.is_a(layer, *names)]
