"""A user's examples, as arrays or as a dataset, cut into batches of a bounded size."""

import itertools
import math
from collections.abc import Iterable, Iterator

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.models import samples, signatures
from compressproj.models.nests import Nest

POSITIONS = 8192  # A batch has about this many steps or pixels, over all its examples.

_map = keras.tree.map_structure


def is_dataset(data: object) -> bool:
    return isinstance(data, tf.data.Dataset | keras.utils.PyDataset | Iterator)


def elements(dataset: Iterable[Nest]) -> Iterator[Nest]:
    """One pass over a dataset."""
    if isinstance(dataset, keras.utils.PyDataset):
        count = dataset.num_batches
        return (dataset[i] for i in (itertools.count() if count is None else range(count)))
    return iter(dataset)


def unpacked(model: Layer, element: Nest) -> tuple[Nest, Nest, Nest]:
    """The inputs, targets and sample weights in what `fit` takes, or in inputs alone."""
    declared = signatures.declared_specs(model)
    count = len(keras.tree.flatten(element))
    if declared is not None and count == len(keras.tree.flatten(declared)):
        return (
            element[0] if isinstance(element, tuple) and len(element) == 1 else element,
            None,
            None,
        )
    if declared is not None and isinstance(element, list):
        element = tuple(element)
    if not isinstance(element, tuple):
        return element, None, None
    if not 1 <= len(element) <= 3:
        raise ValueError(f"Give (inputs, targets) or inputs alone, got {len(element)} parts.")
    return keras.utils.unpack_x_y_sample_weight(element)


def as_inputs(model: Layer, inputs: Nest) -> Nest:
    """Tensors, in the dtypes and the nest that the model declares."""
    specs = signatures.declared_specs(model)
    *_, whole = samples.from_sample(inputs, specs)
    flat = keras.tree.flatten(whole)
    if specs is None or isinstance(whole, dict) or len(flat) != len(keras.tree.flatten(specs)):
        return whole
    return keras.tree.pack_sequence_as(specs, flat)


def count(arrays: Nest) -> int | None:
    """The number of examples, or None if the arrays do not agree on one."""
    shapes = [list(getattr(x, "shape", ())) for x in keras.tree.flatten(arrays) if x is not None]
    counts = {shape[0] if len(shape) else None for shape in shapes}
    return counts.pop() if len(counts) == 1 else None


def positions(inputs: Nest) -> int:
    """The steps or pixels of one example. Whole numbers are ids, each of which is a step."""

    def of(x: np.ndarray | tf.Tensor) -> int:
        sizes = [size or 1 for size in getattr(x, "shape", ())]
        return math.prod(sizes[1:] if "int" in str(getattr(x, "dtype", "")) else sizes[1:-1])

    return max(map(of, keras.tree.flatten(inputs)), default=1)


def rows(arrays: Nest, taken: slice | np.ndarray) -> Nest:
    return _map(lambda x: None if x is None else x[taken], arrays)


class Batches:
    """The inputs of a `sample`, which can be gone through many times. Only one batch is copied."""

    def __init__(self, model: Layer, sample: Nest) -> None:
        endless = isinstance(sample, tf.data.Dataset) and (
            sample.cardinality() == tf.data.INFINITE_CARDINALITY
        )
        if endless or isinstance(sample, Iterator):
            raise ValueError(
                f"The sample is read several times, which this {type(sample).__name__} does not "
                "allow; give arrays, or a dataset that ends, such as dataset.take(20)."
            )
        self._model, self._sample = model, sample
        specs = keras.tree.flatten(signatures.declared_specs(model))
        self._fixed_size = getattr(specs[0], "shape", [None])[0] if specs else None

    def __iter__(self) -> Iterator[Nest]:
        parts: Iterable[Nest] = [self._sample]
        if is_dataset(self._sample):
            parts = (unpacked(self._model, each)[0] for each in elements(self._sample))
        for part in parts:
            total = count(part)
            size = self._fixed_size or max(POSITIONS // positions(part), 1)
            if total is None or total <= size or total % (self._fixed_size or 1):
                yield as_inputs(self._model, part)
                continue
            for first in range(0, total, size):
                yield as_inputs(self._model, rows(part, slice(first, first + size)))

    def first(self) -> Nest:
        batch = next(iter(self), None)
        if batch is None or count(batch) == 0:
            raise ValueError("The sample has no examples; give at least one.")
        return batch
