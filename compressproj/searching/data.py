"""The data that `shrink` is given, as batches to train on and as a sample to calibrate with."""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.core import deadline, nests
from compressproj.core.nests import Nest
from compressproj.models import batches, samples, signatures

_TRAINED_POSITIONS, _FEWEST_EXAMPLES, _MOST_EXAMPLES = 1024, 4, 128  # in a batch cut from arrays
_MOST_SAMPLED = 2048  # examples
_MOST_JOINED, _MOST_FIXED = 256, 8  # batches. Each that cannot be joined takes an eager call.
_HELD_OUT = 10  # At most one example in this many is kept out of training.
_SWAPPED, _MOST_MIXED = 0.2, 0.5  # of an example's ids; of its floats
_REPLAYED_BYTES = 2**30  # This much of a generator is kept, to be used again once it ends.


class Batch(NamedTuple):
    inputs: Nest
    targets: Nest = None
    weights: Nest = None


class Data:
    """Arrays are shuffled and cut into batches. A dataset's own batches are used as they come."""

    def __init__(self, model: Layer, data: Nest, seed: int) -> None:
        self._model, self._rng = model, np.random.default_rng(seed)
        self._kept: list[Batch] = []
        self._count: int | None = None  # of the examples, if they are arrays
        self.passes = 0  # How often all the examples have been gone through.
        held_out: list[Batch] = []
        if batches.is_dataset(data):
            self._begin = functools.partial(self._repeated, data)
        else:
            parts = batches.unpacked(model, data)
            arrays = keras.tree.map_structure(lambda x: x if x is None else np.asarray(x), parts)
            held_out, rows = self._split(arrays)
            self._begin, self._count = functools.partial(self._shuffled, arrays, rows), len(rows)
        self._stream = self._begin()
        first = next(self._stream)
        examples = min(batches.POSITIONS // batches.positions(first.inputs), _MOST_SAMPLED)
        count = -(-max(examples, 1) // (batches.count(first.inputs) or 1))
        self._in_sample = min(count, _MOST_JOINED)
        others = itertools.islice(self._stream, min(count, _MOST_FIXED) - 1)
        self.fixed = held_out or [first, *others]  # Models are compared on these batches.
        self.has_targets = first.targets is not None

    def __next__(self) -> Batch:
        deadline.check()
        try:
            return next(self._stream)
        except Exception:
            self._stream = self._begin()  # A generator does not go on after an error.
            raise

    def perturbed(self, batch: Batch) -> Batch:
        """New inputs near those of the batch, for a teacher to label.

        Each example takes some of its neighbour's ids, or a share of its floats. A zero is neither
        replaced nor taken, since it may be padding.
        """
        share = self._rng.uniform(0, _MOST_MIXED)

        def mixed(given: tf.Tensor) -> tf.Tensor:
            if (
                not isinstance(given, tf.Tensor)
                or not given.shape.rank
                or not given.dtype.is_numeric
            ):
                return given
            x, other = given.numpy(), np.roll(given, 1, 0)
            if given.dtype.is_floating:
                taken = x + share * (other - x)
            else:
                taken = np.where(self._rng.random(x.shape) < _SWAPPED, other, x)
            return tf.constant(np.where((x != 0) & (other != 0), taken, x).astype(x.dtype))

        return batch._replace(inputs=keras.tree.map_structure(mixed, batch.inputs))

    def sample(self, times: int = 1) -> list[Nest]:
        """New inputs, of some thousand steps `times` over. Batches of one shape are joined."""
        found = []
        for _ in range(times):
            alike = collections.defaultdict(list)
            for index in range(self._in_sample):
                inputs = next(self).inputs
                shapes = tuple(tuple(x.shape[1:]) for x in keras.tree.flatten(inputs))
                alike[index if self._fixed_size() else shapes].append(inputs)
            for parts in list(alike.values())[:_MOST_FIXED]:
                found.append(keras.tree.map_structure(lambda *x: tf.concat(x, 0), *parts))
        return found

    def for_exports(self) -> Nest:
        """One batch to calibrate int8 on. It repeats no example, which would hide how they vary."""
        return batches.rows(self.sample()[0], slice(self._fixed_size() or self._count))

    def examples(self, count: int) -> Nest:
        """Always the same inputs, for timing a call."""
        inputs = keras.tree.map_structure(np.asarray, self.fixed[0].inputs)
        count = self._fixed_size() or count
        return batches.rows(inputs, np.arange(count) % (batches.count(inputs) or 1))

    def _fixed_size(self) -> int | None:
        """The batch size that the model declares, if it does."""
        first = keras.tree.flatten(signatures.declared_specs(self._model))[0]
        return None if first is None else first.shape[0]

    def _split(self, arrays: tuple[Nest, Nest, Nest]) -> tuple[list[Batch], np.ndarray]:
        """The batches that are kept out of training, if any can be spared, and the other rows."""
        if not (count := batches.count(arrays)):
            shapes = keras.tree.map_structure(lambda x: x if x is None else x.shape, arrays)
            raise ValueError(
                f"The data's arrays must have the same count of examples, above 0, got {shapes}."
            )
        order, spare = self._rng.permutation(count), count // _HELD_OUT
        size = self._batch_size(arrays, max(spare, _FEWEST_EXAMPLES))
        held, rows = np.split(order, [min(spare // size, _MOST_FIXED) * size])
        return [self._as_tensors(batches.rows(arrays, own)) for own in held.reshape(-1, size)], rows

    def _batch_size(self, arrays: tuple[Nest, Nest, Nest], most: int) -> int:
        size = _TRAINED_POSITIONS // batches.positions(arrays[0])
        return self._fixed_size() or min(max(size, _FEWEST_EXAMPLES), _MOST_EXAMPLES, most)

    def _shuffled(self, arrays: tuple[Nest, Nest, Nest], rows: np.ndarray) -> Iterator[Batch]:
        size = self._batch_size(arrays, len(rows))
        while True:
            order = np.resize(self._rng.permutation(rows), max(len(rows), size))
            for first in range(0, len(order) - size + 1, size):
                yield self._as_tensors(batches.rows(arrays, order[first : first + size]))
            self.passes += 1

    def _repeated(self, dataset: Nest) -> Iterator[Batch]:
        """The dataset's batches without end. A generator cannot start again, so it is replayed."""
        kept, size = self._kept, 0
        while True:
            batch = None
            for element in batches.elements(dataset):
                batch = self._as_tensors(batches.unpacked(self._model, element))
                if isinstance(dataset, Iterator) and size < _REPLAYED_BYTES:
                    kept.append(batch)
                    size += sum(
                        4 * x.shape.num_elements() for x in nests.leaves(tuple(batch), tf.Tensor)
                    )
                yield batch
            if batch is None and not kept:
                raise ValueError("The dataset is empty; give one with at least one batch.")
            self.passes += 1
            while kept:
                yield from kept
                self.passes += 1

    def _as_tensors(self, parts: tuple[Nest, Nest, Nest]) -> Batch:
        others = keras.tree.map_structure(samples.as_tensor, parts[1:])
        return Batch(batches.as_inputs(self._model, parts[0]), *others)
