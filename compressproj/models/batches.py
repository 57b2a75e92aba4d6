"""The one reader of a user's examples, which cuts arrays or a dataset into bounded batches."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.core.nests import Nest
from compressproj.models import samples, signatures, tree

POSITIONS = 8192  # A batch has about this many steps or pixels, over all its examples.
_MOST_NUMBERS = 2**21  # Nor has it more numbers than this, unless one example does.

_map = keras.tree.map_structure


class Batches:
    """The inputs of a `sample`, which can be gone through many times. Only one batch is copied.

    Each batch holds tensors, in the nest, the ranks and the dtypes that the model declares.
    """

    _sample: Nest

    def __init__(self, model: Layer, sample: Nest) -> None:
        sample = sample._sample if isinstance(sample, Batches) else sample
        endless = (
            sample.cardinality() == tf.data.INFINITE_CARDINALITY
            if isinstance(sample, tf.data.Dataset)
            else isinstance(sample, keras.utils.PyDataset) and sample.num_batches is None
        )
        if endless or isinstance(sample, Iterator):
            raise ValueError(
                f"The sample is read several times, which this {type(sample).__name__} does not "
                "allow; give arrays, or a dataset that ends, such as dataset.take(20)."
            )
        self._model, self._sample = model, sample
        self._declared = keras.tree.flatten(signatures.declared_inputs(model))[0]

    def __iter__(self) -> Iterator[Nest]:
        fixed = None if self._declared is None else self._declared.shape[0]
        stateful = any(map(tree.is_stateful, tree.layers(self._model)))
        for part in self._parts():
            total = count(part)
            if total is None or any(isinstance(x, tf.SparseTensor) for x in _flat(part)):
                yield _as_tensors(self._model, part)
                continue
            numbers = sum(math.prod(size or 1 for size in x.shape[1:]) for x in _flat(part))
            size = fixed or max(min(POSITIONS // positions(part), _MOST_NUMBERS // numbers), 1)
            if fixed and stateful:  # Such a model takes no shorter batch.
                total -= total % size
            for start in range(0, total, size):
                yield _as_tensors(self._model, rows(part, slice(start, start + size)))

    def first(self, *, cut: bool = True) -> Nest:
        """The first batch. Without `cut`, it is as large as the user made it."""
        found = self if cut else (_as_tensors(self._model, part) for part in self._parts())
        batch = next(iter(found), None)
        if batch is None:
            raise ValueError("The sample has no examples, or no whole batch; give at least one.")
        return batch

    def _parts(self) -> Iterator[Nest]:
        """The elements of a dataset, or else the whole sample, without any targets."""
        parts: Iterable[Nest] = [self._sample]
        if is_dataset(self._sample):
            parts = (unpacked(self._model, each)[0] for each in elements(self._sample))
        elif isinstance(self._sample, tuple) and self._declared is not None:
            parts = [unpacked(self._model, self._sample)[0]]
        arranged = (_arranged(self._model, part) for part in parts)
        return (part for part in arranged if count(part) != 0)


def first(model: Layer, sample: Nest) -> Nest:
    """The first batch of a sample, or None if there is no sample."""
    return None if sample is None else Batches(model, sample).first()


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
    declared = signatures.declared_inputs(model)
    element = _with_arrays(element, declared)
    if not isinstance(element, tuple if declared is None else (tuple, list)):
        return element, None, None
    if len(element) > 1 and len(keras.tree.flatten(element)) == len(_flat(declared)):
        wraps = isinstance(element[0], Mapping) and not (
            isinstance(declared, tuple | list) and isinstance(declared[0], Mapping)
        )
        if not wraps:
            return element, None, None
    if not 1 <= len(element) <= 3:
        raise ValueError(f"Give (inputs, targets) or inputs alone, got {len(element)} parts.")
    return keras.utils.unpack_x_y_sample_weight(tuple(element))


def as_inputs(model: Layer, inputs: Nest) -> Nest:
    """Tensors, in the nest, the ranks and the dtypes that the model declares."""
    return _as_tensors(model, _arranged(model, inputs))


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


def _flat(nest: Nest) -> list[Nest]:
    return [leaf for leaf in keras.tree.flatten(nest) if leaf is not None]


def _with_arrays(given: Nest, declared: Nest = None) -> Nest:
    """Python's lists of numbers or of strings become arrays, unless they list several inputs."""
    if isinstance(given, Mapping):
        return {key: _with_arrays(value) for key, value in given.items()}
    if not isinstance(given, list | tuple) or hasattr(given, "_fields"):
        return given
    leaf = given
    while isinstance(leaf, list) and leaf:
        leaf = leaf[0]
    if (np.isscalar(leaf) or isinstance(leaf, list)) and len(_flat(declared)) < 2:
        with contextlib.suppress(ValueError):  # The lists differ in length.
            return np.asarray(given)
    return type(given)(map(_with_arrays, given))


def _arranged(model: Layer, given: Nest) -> Nest:
    """The user's arrays, not yet copied, in the nest that the model declares."""
    declared = signatures.declared_inputs(model)
    given = _with_arrays(given, declared)
    if declared is None:
        return given
    arrays, wanted = _in_order(given, declared), keras.tree.flatten(declared)
    if len(arrays) != len(wanted):
        raise ValueError(
            f"{model.name!r} takes {[x.name for x in wanted]}, and the sample has {len(arrays)} "
            "arrays; give one for each input, with the examples on its first axis."
        )
    return keras.tree.pack_sequence_as(declared, arrays)


def _in_order(given: Nest, declared: Nest) -> list[Nest]:
    """The given arrays, in the order of the declared inputs.

    A dict is read by the model's own keys or by its inputs' names. As in Keras, it may hold more.
    """
    if not isinstance(given, Mapping):
        lists = isinstance(given, list | tuple) and isinstance(declared, list | tuple)
        if not lists or len(given) != len(declared):
            return keras.tree.flatten(given)
        return [x for pair in zip(given, declared, strict=True) for x in _in_order(*pair)]
    names = [x.name for x in keras.tree.flatten(declared)]
    keys = names
    if isinstance(declared, Mapping):
        keys = list(dict.fromkeys(path[0] for path, _ in keras.tree.flatten_with_path(declared)))
        if all(key in given for key in keys):
            return [x for key in keys for x in _in_order(given[key], declared[key])]
    if all(name in given for name in names):
        return [given[name] for name in names]
    raise ValueError(
        f"The sample has {list(given)}, and lacks {[key for key in keys if key not in given]}; "
        f"give an array for each of the model's inputs {keys}."
    )


def _as_tensors(model: Layer, arranged: Nest) -> Nest:
    if (declared := signatures.declared_inputs(model)) is None:
        return _map(samples.as_tensor, arranged)
    pairs = zip(keras.tree.flatten(arranged), keras.tree.flatten(declared), strict=True)
    return keras.tree.pack_sequence_as(declared, list(itertools.starmap(_as_input, pairs)))


def _as_input(given: Nest, declared: keras.KerasTensor) -> Nest:
    """The tensor for one input. As in Keras, a last axis of size 1 may be missing or spare."""
    if given is None:  # The input is optional.
        return None
    try:
        x = samples.as_tensor(given, declared.dtype)
    except (ValueError, TypeError):
        raise ValueError(
            f"The input {declared.name!r} takes {declared.dtype}, and the sample has "
            f"{getattr(given, 'dtype', type(given).__name__)} for it; give an array of that type."
        ) from None
    assert x is not None
    spare = x.shape.rank - len(declared.shape)
    if spare == 1 and x.shape[-1] == 1:
        return x[..., 0]
    if spare == -1 and declared.shape[-1] == 1:
        return x[..., None]
    if spare:
        raise ValueError(
            f"The input {declared.name!r} takes the shape {declared.shape}, and the sample has "
            f"{tuple(x.shape)} for it; put the examples on the first axis, as dataset.batch does."
        )
    return x
