"""What a run needs of a task, and what the built-in tasks share."""

import abc
import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
from pydantic import Field

from compressproj import kernels
from compressproj.backend import paths
from compressproj.core.checks import within_limit

from .. import limits

SPLITS = ("train", "valid", "test")


class Task(abc.ABC):
    """A task gives an experiment its data, its model, its loss and its metric.

    A subclass takes the keys of the config's `[data]` table as the arguments of `__init__`, where
    it sets `splits`. It takes the keys of `[model]` as the arguments of `model`. The config's
    values are checked against the arguments' annotations, and a `Path` in `[data]` is relative to
    the folder of the data. The other methods classify from logits, unless they are overridden.

    Attributes:
        splits: A dict from `"train"`, `"valid"` and `"test"` to `(inputs, labels)`, two arrays
            with a row for each example. A subclass that overrides the methods may hold other data.
        batch_of_run: The size of a training batch, which a run sets before it evaluates.
        METRIC: The name of what `evaluate` returns, by default `"accuracy"`.
        HIGHER_IS_BETTER: Whether a higher metric is a better one, as it is by default.
        LOGITS: Whether the model's outputs are logits, as they are by default. If false,
            distillation compares them as plain values.
        PARTS: The glob of the layers that get a structure for which the config gives no glob. By
            default it matches all layers.
        REDRAW: Whether a structure draws its own initial weights. By default it is fitted to the
            weights of the model that `model` returns.

    Examples:
        >>> from compressproj_experiments import Task
        >>> class Signs(Task):
        ...     def __init__(self, count: int = 100):
        ...         x = np.random.default_rng(0).normal(size=(3, count, 1)).astype("float32")
        ...         pairs = [(rows, np.int32(rows[:, 0] > 0)) for rows in x]
        ...         self.splits = dict(zip(["train", "valid", "test"], pairs))
        ...     def model(self):
        ...         return keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])
        >>> Signs().steps_in_epoch(32)
        3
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
        """Builds a new model for the task. Every subclass defines this method.

        Args:
            *arguments: A run passes none. A subclass declares named parameters instead.
            **options: The keys of the config's `[model]` table.

        Returns:
            A built Keras model, which Keras must be able to save.
        """

    @property
    def built_in(self) -> bool:
        """Whether the task is one of ours, which a user's subclass of one is not.

        Our models need no AutoGraph, which is slow, and are known to save.
        """
        return type(self).__module__.startswith(f"{__package__}.")

    def recorded_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Returns those of all keys of [model] that a run records, and builds its model from."""
        return options

    def default_glob(self, options: Mapping[str, Any]) -> str:
        """Returns `PARTS` for the model of those keys of [model]."""
        return self.PARTS

    def steps_in_epoch(self, batch: int) -> int:
        """Counts the training steps in one pass over the training split.

        Args:
            batch: The number of examples in a batch.

        Returns:
            The number of whole batches. The examples that are left over differ in each epoch.

        Raises:
            ValueError: If `batch` is more than the number of training examples.
        """
        if (count := len(self.splits["train"][0])) < batch:
            raise ValueError(f"batch = {batch} is more than the {count} examples; lower it.")
        return count // batch

    def batch(self, step: int, size: int, seed: int) -> Sequence[np.ndarray]:
        """Returns the training batch for a step.

        The batch must follow from the arguments alone, so that a run can resume. By default, each
        epoch goes through the training split in another shuffled order.

        Args:
            step: The training step, counted from 0.
            size: The number of examples in the batch.
            seed: The run's seed.

        Returns:
            Arrays with `size` rows each, by default the inputs and the labels.
        """
        epoch, index = divmod(step, self.steps_in_epoch(size))
        rows = shuffled(len(self.splits["train"][0]), seed, epoch)[index * size :][:size]
        return [np.asarray(array)[rows] for array in self.splits["train"]]

    def loss(self, model: keras.Model, batch: Sequence[tf.Tensor]) -> tf.Tensor:
        """Computes the training loss, by default the cross-entropy of the logits and the labels.

        Args:
            model: The model that is being trained.
            batch: The arrays from the method `batch`, as tensors.

        Returns:
            One loss for each example, of shape `[batch]`. Training lowers their mean.
        """
        inputs, labels = batch
        return cross_entropy(labels, model(inputs, training=True))

    def evaluate(self, model: keras.Model, split: str) -> float:
        """Measures a model's quality on one split, by default as its accuracy in per cent.

        Args:
            model: The model to score. It may be an exported file, which is called like a model.
            split: `"valid"` or `"test"`.

        Returns:
            The value of the metric that `METRIC` names.
        """
        inputs, labels = self.splits[split]
        return accuracy(model, inputs, labels, min(self.batch_of_run or 1000, 1000))

    def inputs(self, batch: Sequence[tf.Tensor]) -> Any:
        """Picks out the part of a batch that the model is called on.

        Args:
            batch: The arrays from the method `batch`, as tensors.

        Returns:
            The model's inputs, by default the batch's first tensor.
        """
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

    def default_training(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the keys of [training] for the default arms, given those of [model]."""
        return {}

    def facts(self) -> dict[str, Any]:
        """Returns what a run records about the task's data.

        Override this method if `splits` does not hold arrays.

        Returns:
            A dict that can be written as JSON, with a `sha256` of the data. A run resumes only if
                that hash is the same. By default, `examples` also counts each split's examples.
        """
        digest = hashlib.sha256()
        for array in (np.ascontiguousarray(a) for split in SPLITS for a in self.splits[split]):
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(repr(array.tolist()).encode() if array.dtype == object else array.data)
        examples = {split: len(self.splits[split][0]) for split in SPLITS}
        return {"sha256": digest.hexdigest(), "examples": examples}

    def describe(self) -> tuple[str, str]:
        """The subject of a report's title, and what its reader should know of the data."""
        return type(self).__name__, f"There are {len(self.splits['train'][0]):,} training examples."


GRADUAL = "Polynomial(0.9, begin_step=10%, end_step=60%, frequency=1.6667%)"

Hidden = Annotated[int, Field(ge=1, le=limits.HIDDEN)]
Layers = Annotated[int, Field(ge=1, le=limits.LAYERS)]
Words = Annotated[int, Field(ge=4, le=limits.VOCABULARY)]

_SMALL = 2**22  # This many numbers take 16 MB, which any machine has.


def check_weights(count: int) -> None:
    remedy = "lower hidden, layers or vocabulary, or give smaller inputs"
    within_limit("The weights of the dense model", count, limits.WEIGHTS, remedy)


def examples_at_once(model: keras.Model, each: int, most: int) -> int:
    """Returns how many examples to evaluate together, if one takes `each` numbers to compute.

    Together they take no more memory than a gradient of the weights, or than one example. Training
    needs both of those anyway.
    """
    weights = sum(math.prod(weight.shape) for weight in model.weights)
    return min(max(max(weights, _SMALL) // each, 1), most)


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
