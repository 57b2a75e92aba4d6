"""Training that empties whole units, so that `narrow` then removes them at no loss."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import callbacks
from compressproj.converting.narrowing.groups import Group
from compressproj.converting.narrowing.narrow import remaining_width, shares_by_group
from compressproj.converting.narrowing.unit_dependencies import Units
from compressproj.core.checks import whole_number
from compressproj.layers import StructuredLayer
from compressproj.models import tree
from compressproj.pruning.schedules import LAST_STEP, Schedule, as_schedule
from compressproj.structures import LowRank
from compressproj.structures.masked import Masked
from compressproj.structures.matrices import Held
from compressproj.training import optimizers


class _Outgoing(NamedTuple):
    """The weights with which one matrix reads a group."""

    variable: keras.Variable
    rows: np.ndarray  # `[unit, rows of each]`, of the variable as a matrix
    held: Held

    def squares(self) -> tf.Tensor:
        structure, shape, theta, _ = self.held
        w = structure.visible(theta, shape) if isinstance(structure, Masked) else self.variable
        w = tf.reshape(tf.cast(w, tf.float32), [shape.inputs, -1])
        return tf.reduce_sum(tf.gather(tf.reduce_sum(w * w, 1), self.rows), 1)

    def scale(self, factors: tf.Tensor) -> None:
        """Multiplies each unit's weights by its factor."""
        ones = tf.ones([self.held.shape.inputs])
        spread = tf.repeat(factors, self.rows.shape[1])
        by_row = tf.tensor_scatter_nd_update(ones, self.rows.reshape(-1, 1), spread)
        matrix = tf.reshape(self.variable, [self.held.shape.inputs, -1])
        scaled = matrix * tf.cast(by_row[:, None], matrix.dtype)
        self.variable.assign(tf.reshape(scaled, self.variable.shape))


def group_lasso(model: Layer, *, sample: Any = None) -> Callable[[], tf.Tensor]:
    """Returns a penalty that drives whole units towards zero, for a training loop of your own.

    The penalty is the sum, over the units that `cp.narrow` can remove, of the Euclidean norm of
    each unit's outgoing weights (Wen et al., 2018). A head of attention counts as one unit. Add a
    small multiple of the penalty to the loss. With `fit`, use `cp.NarrowingCallback` instead.

    Args:
        model: The built Keras 3 model that is being trained.
        sample: Inputs, as for `cp.narrow`, needed only if the model does not declare its inputs.

    Returns:
        A function without arguments, which gives the penalty for the current weights as a scalar.

    Raises:
        ValueError: If the model cannot be traced or has no units that can be removed, or a matrix
            that reads the units has a structure without weights for each unit, such as `LowRank`.

    Examples:
        >>> head = keras.layers.Dense(4, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(3), head])
        >>> penalty = cp.group_lasso(model)
        >>> round(float(penalty()), 3)  # Each of the 3 units has outgoing weights of norm 2.
        6.0
    """
    units = Units(model, sample)
    groups = [_outgoing(units, group) for group in shares_by_group(model, units, 0.0)]
    return lambda: tf.add_n([tf.reduce_sum(_norms(readers)) for readers in groups])


class NarrowingCallback(keras.callbacks.Callback):
    """This callback empties units during `fit`, so that `cp.narrow` can remove them at no loss.

    As the schedule rises, the units with the smallest outgoing weights have those weights set to
    zero, and kept there, in the optimizer's moving average too. After training, call `cp.narrow`
    with the schedule's final share. The schedule counts the steps of the model's optimizer, and the
    callback warns if `fit` ends with fewer units emptied than that share.

    Args:
        share: A schedule for the share of units to empty, such as
            `cp.Polynomial(0.5, end_step=1000)`, or a dict from globs of layers to schedules. With
            None, only the penalty acts.
        penalty: The weight of a group lasso. After each step, the norm of each unit's outgoing
            weights shrinks by `penalty` times the learning rate.
        sample: Inputs, as for `cp.narrow`, needed only if the model does not declare its inputs.
        multiple: The final widths are rounded to a multiple of this number, as in `cp.narrow`.
            Give both the same value.

    Raises:
        ValueError: If `share` is not a schedule, or `penalty` is negative. Before its first
            step, `fit` raises it if the model cannot be narrowed, if a layer normalises the units
            to be emptied together with the others, or if a matrix that reads the units has a
            structure without weights for each unit, such as `LowRank`.

    Examples:
        >>> layers = [keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(2)]
        >>> model, x = keras.Sequential(layers), np.ones((4, 4))
        >>> model.compile("sgd", "mse")
        >>> emptying = cp.NarrowingCallback(cp.Polynomial(0.5, end_step=2, frequency=1))
        >>> _ = model.fit(x, np.ones((4, 2)), batch_size=1, callbacks=[emptying], verbose=0)
        >>> np.allclose(cp.narrow(model, 0.5)(x), model(x), atol=1e-4)
        True
    """

    def __init__(
        self,
        share: Schedule | Mapping[str, Schedule] | None = None,
        *,
        penalty: float = 0.0,
        sample: Any = None,
        multiple: int | None = None,
    ) -> None:
        super().__init__()
        for given in share.values() if isinstance(share, Mapping) else [share]:
            if given is not None and as_schedule(given) is None:
                raise ValueError(f"share must be a schedule such as cp.Polynomial, got {given!r}.")
        if not isinstance(penalty, int | float) or not 0 <= penalty < np.inf:
            raise ValueError(f"penalty must be a number from 0 up, got {penalty!r}.")
        self.share, self.penalty, self.sample = share, penalty, sample
        self.multiple = None if multiple is None else whole_number("multiple", multiple)

    def on_train_begin(self, logs: Any = None) -> None:
        units = Units(self.model, self.sample)
        shares = shares_by_group(self.model, units, self.share)
        self._schedules = {group: as_schedule(share) for group, share in shares.items()}
        for group, path in units.normalised.items():
            if self._final_count(group):
                raise ValueError(
                    f"Cannot empty units of {group.owners[0]}: {path} normalises the others by "
                    "them, so removing them would change the outputs. Give a dict of schedules "
                    "without that layer, or use cp.narrow with a sample and then fine-tune."
                )
        self._readers = {group: _outgoing(units, group) for group in shares}
        self._alive = {
            group: tf.Variable(tf.cast(_squares(own) > 0, tf.float32))
            for group, own in self._readers.items()
        }
        self._shrink = tf.function(self._shrink_all, autograph=False)
        # Other callbacks must find the units emptied, and may put earlier weights back at the end.
        if running := callbacks.running_list(self):
            others = [other for other in running.callbacks if other is not self]
            last = keras.callbacks.LambdaCallback(on_train_end=self._warn_if_unfinished)
            running.callbacks = [self, *others, last]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        step = int(self.model.optimizer.iterations)
        for group, schedule in self._schedules.items():
            if schedule and (share := schedule.target(step)):
                going = self._final_count(group) * share / schedule.target(LAST_STEP)
                self._empty(group, int(going + 0.5))
        self._shrink(tf.cast(self.model.optimizer.learning_rate * self.penalty, tf.float32))

    def _final_count(self, group: Group) -> int:
        """How many units `narrow` removes at the schedule's final share."""
        schedule = self._schedules.get(group)
        final = schedule.target(LAST_STEP) if schedule else 0
        return group.width - remaining_width(group, final, self.multiple) if final else 0

    def _warn_if_unfinished(self, logs: Any = None) -> None:
        short = [
            f"{group.owners[0]} has {count} of {self._final_count(group)} units emptied."
            for group, readers in self._readers.items()
            if (count := np.count_nonzero(_squares(readers) == 0)) < self._final_count(group)
        ]
        if short:
            warnings.warn(
                "Training ended before narrowing did, so cp.narrow would change the outputs. "
                f"{' '.join(short)} Train for longer or lower end_step, and let no callback "
                "restore weights from before end_step.",
                stacklevel=2,
            )

    def _empty(self, group: Group, count: int) -> None:
        alive = self._alive[group].numpy()
        if np.count_nonzero(alive == 0) < count:
            alive[np.argsort(_norms(self._readers[group]) * alive, kind="stable")[:count]] = 0
            self._alive[group].assign(alive)

    def _shrink_all(self, amount: tf.Tensor) -> None:
        for group, readers in self._readers.items():
            factors = tf.nn.relu(1 - amount / _norms(readers)) * self._alive[group]
            for reader in readers:
                reader.scale(factors)
                for copy in self._copies(reader.variable):
                    reader._replace(variable=copy).scale(self._alive[group])

    def _copies(self, weight: keras.Variable) -> list[keras.Variable]:
        """The averages of a weight, which an optimizer may put in its place."""
        slots = [s for own in optimizers.held_by(self.model) for s in optimizers.slots(own, weight)]
        return [slot.variable for slot in slots if slot.slope]


def _squares(readers: list[_Outgoing]) -> tf.Tensor:
    return tf.add_n([reader.squares() for reader in readers])


def _norms(readers: list[_Outgoing]) -> tf.Tensor:
    return tf.sqrt(_squares(readers) + 1e-20)


def _outgoing(units: Units, group: Group) -> list[_Outgoing]:
    layers = {dependent.path: dependent.layer for dependent in units.dependents.values()}
    found = []
    for reader in units.readers.values():
        if not (rows := reader.rows_of(group)).size:
            continue
        path, _, name = reader.name.rpartition("/")
        layer, held = layers[path], tree.matrices(layers[path])[name]
        variable = held.theta.get("w") if isinstance(layer, StructuredLayer) else held.source
        if variable is None or len(held.stages()) > 1 or isinstance(held.structure, LowRank):
            raise ValueError(
                f"{reader.name} is in {held.structure}, which has no weights of one unit alone; "
                "narrow the model first, and compress it afterwards."
            )
        if variable.ndim == 3:  # Keras' convolution has all channels of one tap after another's.
            rows = rows % reader.taps * variable.shape[1] + rows // reader.taps
        found.append(_Outgoing(variable, rows, held))
    return found
