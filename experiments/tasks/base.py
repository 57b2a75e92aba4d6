"""What a run needs of a task."""

import abc
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import keras
import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.backend import paths

SPLITS = ("train", "valid", "test")
_BUILT_IN: set[type["Task"]] = set()


class Task(abc.ABC):
    """Data, a model, a loss and a metric. As it stands, it classifies.

    A subclass takes the keys of [data] in `__init__`, where it sets `splits`, and those of [model]
    in `model`. Annotations are checked, and a `Path` starts from the folder of the data.
    """

    METRIC: ClassVar[str] = "accuracy"
    HIGHER_IS_BETTER: ClassVar[bool] = True
    LOGITS: ClassVar[bool] = True  # If false, distillation compares outputs as plain values.
    PARTS: ClassVar[str] = "*"  # A structure without a glob applies to these layers.
    REDRAW: ClassVar[bool] = False  # If true, a structure draws weights, and does not fit them.

    splits: Mapping[str, Any]  # Each of `SPLITS` is (inputs, labels), unless overridden.
    batch_of_run: int | None = None  # A run sets this before it evaluates.

    @abc.abstractmethod
    def model(self, *arguments: Any, **options: Any) -> keras.Model:
        """A new, built model."""

    @property
    def built_in(self) -> bool:
        """Whether the task is one of ours, which a user's subclass of one is not.

        Our models need no AutoGraph, which is slow, and are known to save.
        """
        return type(self) in _BUILT_IN

    def steps_in_epoch(self, batch: int) -> int:
        """The whole batches in the training split. Each epoch leaves other examples over."""
        if (count := len(self.splits["train"][0])) < batch:
            raise ValueError(f"batch = {batch} is more than the {count} examples; lower it.")
        return count // batch

    def batch(self, step: int, size: int, seed: int) -> Sequence[np.ndarray]:
        """Arrays of `size` rows. They must follow from the arguments alone, for a run to resume."""
        epoch, index = divmod(step, self.steps_in_epoch(size))
        rows = shuffled(len(self.splits["train"][0]), seed, epoch)[index * size :][:size]
        return [np.asarray(array)[rows] for array in self.splits["train"]]

    def loss(self, model: keras.Model, batch: Sequence[tf.Tensor]) -> tf.Tensor:
        """One number for each example. Training lowers their mean."""
        inputs, labels = batch
        return cross_entropy(labels, model(inputs, training=True))

    def evaluate(self, model: keras.Model, split: str) -> float:
        """The metric on "valid" or "test"."""
        inputs, labels = self.splits[split]
        return accuracy(model, inputs, labels, min(self.batch_of_run or 1000, 1000))

    def inputs(self, batch: Sequence[tf.Tensor]) -> Any:
        """The part of a batch that the model is called on."""
        return batch[0]

    def carry(self, model: keras.Model, size: int) -> list[np.ndarray]:
        """Returns the initial value of the state that training hands from batch to batch."""
        return []

    def loss_and_carry(
        self, model: keras.Model, batch: Sequence[tf.Tensor], carry: list[tf.Tensor]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        return self.loss(model, batch), carry

    def default_arms(self, **options: Any) -> list[dict[str, Any]]:
        """Returns the arms for a config that has none, as [[arm]] tables would give them."""
        return [{"name": "pruned 1×1", "structure": f"Pruned({GRADUAL})"}]

    def facts(self) -> dict[str, Any]:
        """What a run records of its data. It resumes only if `sha256` is the same."""
        digest = hashlib.sha256()
        for array in (np.ascontiguousarray(a) for split in SPLITS for a in self.splits[split]):
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(repr(array.tolist()).encode() if array.dtype == object else array.data)
        examples = {split: len(self.splits[split][0]) for split in SPLITS}
        return {"sha256": digest.hexdigest(), "examples": examples}

    def describe(self) -> tuple[str, str]:
        """The subject of a report's title, and what its reader should know of the data."""
        return type(self).__name__, f"There are {len(self.splits['train'][0]):,} training examples."


_Ours = TypeVar("_Ours", bound=Task)


def built_in(cls: type[_Ours]) -> type[_Ours]:
    """Registers a task as one of ours."""
    _BUILT_IN.add(cls)
    return cls


GRADUAL = "Polynomial(0.9, begin_step=10%, end_step=60%, frequency=1.6667%)"


@functools.lru_cache(maxsize=1)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def accuracy(model: keras.Model, inputs: np.ndarray, labels: np.ndarray, at_once: int) -> float:
    """Returns the accuracy in per cent."""
    starts = range(0, len(labels), at_once)
    guesses = [np.argmax(model(inputs[i : i + at_once], training=False), -1) for i in starts]
    return 100 * float(np.mean(np.concatenate(guesses) == labels))


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    if logits.dtype == tf.float32 and paths.resolve("auto", logits.dtype) == "native":
        return kernels.cross_entropy(labels, logits)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(labels, tf.int32), logits)
