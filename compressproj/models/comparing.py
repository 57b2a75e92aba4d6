"""Whether two results are the same but for rounding, and where two computations first differ."""

from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import symbolic
from compressproj.core.nests import Nest

Place = TypeVar("Place")


class Comparison(NamedTuple, Generic[Place]):
    """What two computations give at one `place`, such as a layer's path or a graph's node.

    The results are nests of tensors or arrays. `found` may be the error that took their place.
    """

    place: Place
    found: Nest | Exception
    expected: Nest
    tolerance: float


def first_difference(
    comparisons: Iterable[Comparison[Place]], *, masks: bool = False
) -> Place | None:
    """The first place that failed or deviates. Later comparisons are not asked for."""
    for place, found, expected, allowed in comparisons:
        if isinstance(found, Exception) or deviation(found, expected, masks=masks) > allowed:
            return place
    return None


def tolerance(layers: Iterable[Layer]) -> float:
    """The deviation that rounding explains, in the narrowest float that `layers` compute in."""
    narrow = any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers)
    return 5e-2 if narrow else 1e-3


def deviation(found: Nest, expected: Nest, *, masks: bool = False) -> float:
    """The largest difference, as a share of the largest entry of that expected array.

    It is infinite where the two nests differ in length, in a shape, or in anything but floats.
    With `masks`, those that Keras has hung on the tensors count too.
    """
    ours, theirs = _arrays(found, masks), _arrays(expected, masks)
    if len(ours) != len(theirs):
        return np.inf
    return max(map(_deviation, ours, theirs), default=0.0)


def is_finite(outputs: Nest) -> bool:
    return all(np.isfinite(a).all() for a in _arrays(outputs, False) if a.dtype.kind == "f")


def describe(deviation: float) -> str:
    """The deviation as a part of a message, which begins with "its outputs"."""
    if np.isfinite(deviation):
        return f"its outputs are off by {deviation:.1%} of their size"
    return "its outputs, or the masks on them, are others"


def _arrays(nest: Nest, masks: bool) -> list[np.ndarray]:
    """A sparse or ragged tensor gives several arrays, and a leaf such as None gives none."""
    leaves = keras.tree.flatten(nest)
    leaves += [symbolic.mask_of(leaf) for leaf in leaves if masks]
    tensors = [leaf for leaf in leaves if tf.is_tensor(leaf) or isinstance(leaf, np.ndarray)]
    arrays = map(np.asarray, tf.nest.flatten(tensors, expand_composites=True))
    return [a.astype(np.float64) if "float" in a.dtype.name else a for a in arrays]


def _deviation(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape:
        return np.inf
    if expected.dtype.kind not in "fc":
        return 0.0 if np.array_equal(found, expected) else np.inf
    finite = np.isfinite(expected)
    if not np.isfinite(found[finite]).all():
        return np.inf
    size = max(np.abs(expected[finite]).max(initial=0), 1e-6)
    return float(np.abs(found[finite] - expected[finite]).max(initial=0) / size)
