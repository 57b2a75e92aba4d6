"""Makes a Keras optimizer update only the weights that are kept, in one pass over them."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf
from keras.optimizers import SGD, Adam, Optimizer, RMSprop

from compressproj import kernels
from compressproj.backend import paths
from compressproj.compat.optimizers import (
    Gradient,
    OwnRates,
    OwnStep,
    steps_like,
    tensorflow_variable,
)
from compressproj.kernels import products, updates
from compressproj.pruning.grid import Grid
from compressproj.structures.masked import Masked
from compressproj.training import optimizers
from compressproj.training.optimizers import Given
from compressproj.training.updates import structured_layers


def kept_only(optimizer: Given, model: keras.layers.Layer) -> Given:
    """Makes an optimizer skip pruned weights, so that its steps take less time.

    The optimizer then updates only the weights that `model` keeps, and its own state for those.
    The model computes what it would have computed under the plain optimizer, to rounding. Pruned
    weights, which nothing reads, stay as they are. The optimizer's class, config and variables
    do not change, so one that is loaded from a file needs this call again.

    `kept_only` covers SGD, Adam, AdamW and RMSprop, and warns about any other optimizer. Where the
    native ops do not run, and under a distribution strategy, the optimizer takes its usual steps.

    Args:
        optimizer: A Keras optimizer, before its first step is traced. It may wrap others.
        model: The model or layer that the optimizer trains, which need not be built yet.

    Returns:
        The same optimizer, changed in place.

    Raises:
        ValueError: If `optimizer` is not a Keras optimizer, or `model` is not a Keras 3 layer.

    Examples:
        >>> model = keras.Sequential([keras.Input((8,)), cp.ProjectionLayer(8, cp.Pruned(0.75))])
        >>> model.compile(cp.kept_only(keras.optimizers.Adam(), model), "mse")
        >>> _ = model.fit(np.ones((4, 8)), np.ones((4, 8)), verbose=0)
    """
    optimizers.check(optimizer)
    structured_layers(model)  # It refuses what is no layer.
    for each in optimizers.unwrapped(optimizer):
        if earlier := _KeptSteps.of(each):
            earlier.models.append(model)
        elif any(steps_like(each, stock) for stock in (SGD, Adam, RMSprop)):
            _KeptSteps(each).models.append(model)
        else:
            warnings.warn(
                f"kept_only does not know the steps of {type(each).__name__}, which goes on "
                "updating every weight; use SGD, Adam, AdamW or RMSprop to gain from it.",
                stacklevel=2,
            )
    return optimizer


class _Rule(NamedTuple):
    """An optimizer's equations, by the name that the native update has for them."""

    name: str
    numbers: updates.Numbers


class _Mask(NamedTuple):
    bits: keras.Variable
    grid: Grid


class _KeptSteps(OwnStep):
    """Steps by the native update, which clips, decays and updates a weight in one pass."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self.models: list[keras.layers.Layer] = []

    def step(
        self, gradients: Sequence[Gradient], variables: Sequence[keras.Variable], rate: tf.Tensor
    ) -> None:
        if not _runs_natively():
            self.stock_step(self.stock_clip(gradients), variables, rate)
            return
        masks, rule = self._masks(), _rule_of(self.optimizer, rate)
        own = [masks.get(id(tensorflow_variable(variable))) for variable in variables]
        matrices = [
            _as_matrix(gradient, mask) if _is_plain(gradient) else None
            for gradient, mask in zip(gradients, own, strict=True)
        ]
        scale = self._global_scale(gradients, matrices)
        left = []  # for the optimizer itself
        for gradient, matrix, variable, mask in zip(
            gradients, matrices, variables, own, strict=True
        ):
            if tensorflow_variable(variable).dtype != tf.float32 or gradient.dtype != tf.float32:
                left.append((self._clipped(gradient, scale), variable))
            elif matrix:
                self._native_step(rule, variable, matrix, self._clipping(matrix, scale))
            elif mask and (
                self.slots(variable) or self.optimizer.weight_decay or scale is not None
            ):
                self._rows_step(rule, variable, self._clipped(gradient, scale), mask)
            else:  # Plain SGD touches just the rows that were looked up.
                left.append((self._clipped(gradient, scale), variable))
        if left:
            self.stock_step([g for g, _ in left], [v for _, v in left], rate)

    def _native_step(
        self,
        rule: _Rule,
        variable: keras.Variable,
        gradient: kernels.Operand,
        clipping: dict[str, float | tf.Tensor],
        squares: tf.Tensor | None = None,
    ) -> None:
        decay = rule.numbers.decay if self.decays(variable) else 0.0
        rate = OwnRates.rate(self.optimizer, variable, rule.numbers.rate)
        numbers = rule.numbers._replace(decay=decay, rate=rate, **clipping)
        written = list(map(tensorflow_variable, [variable, *self.slots(variable)]))
        updates.update(rule.name, numbers, gradient, written, squares)

    def _rows_step(
        self, rule: _Rule, variable: keras.Variable, clipped: Gradient, mask: _Mask
    ) -> None:
        """Where a row was looked up twice, Keras squares its two gradients before it adds them."""
        squares = tf.convert_to_tensor(keras.ops.square(clipped)) if self.slots(variable) else None
        matrix = _as_matrix(tf.ensure_shape(clipped, variable.shape), mask)
        self._native_step(rule, variable, matrix, {}, squares)

    def _global_scale(
        self, gradients: Sequence[Gradient], matrices: Sequence[kernels.Operand | None]
    ) -> tf.Tensor | None:
        """What `global_clipnorm` multiplies all gradients by. It is NaN unless they are finite."""
        if not (limit := self.optimizer.global_clipnorm) or limit < 0:
            return None
        norm = tf.sqrt(tf.add_n(list(map(_squared_norm, gradients, matrices))))
        return limit / tf.maximum(norm, limit) + (norm - norm)

    def _clipping(
        self, gradient: kernels.Operand, scale: tf.Tensor | None
    ) -> dict[str, float | tf.Tensor]:
        if (limit := self.optimizer.clipnorm) and limit > 0:
            return {"scale": limit / tf.maximum(tf.sqrt(updates.squared_norm(gradient)), limit)}
        return {"clip": self.optimizer.clipvalue or 0.0} if scale is None else {"scale": scale}

    def _clipped(self, gradient: Gradient, scale: tf.Tensor | None) -> Gradient:
        if scale is None:
            return self.stock_clip([gradient])[0]
        return gradient * tf.cast(scale, gradient.dtype)

    def _masks(self) -> dict[int, _Mask]:
        """The pruning masks, by the `id` of their weights.

        A subclass with its own `to_dense` may read under its mask, and so is left out.
        """
        layers = [layer for model in self.models for layer in structured_layers(model)]
        matrices = [layer.held(name) for layer in layers for name in layer.matrices]
        return {
            id(tensorflow_variable(m.theta["w"])): _Mask(m.theta["mask"], m.structure.grid(m.shape))
            for m in matrices
            if isinstance(m.structure, Masked) and type(m.structure).stages is Masked.stages
        }


def _runs_natively() -> bool:
    native = not tf.distribute.has_strategy() and paths.resolve("auto", tf.float32) == "native"
    return native and kernels.load().can_update


def _rule_of(optimizer: Optimizer, learning_rate: tf.Tensor) -> _Rule:
    """The step that a built SGD, Adam or RMSprop is about to take."""
    rate = _float(learning_rate)
    numbers = updates.Numbers(rate=rate, decay=rate * _float(optimizer.weight_decay or 0))
    if isinstance(optimizer, Adam):
        steps, beta_1, beta_2 = _float(optimizer.iterations + 1), optimizer.beta_1, optimizer.beta_2
        correction = tf.sqrt(1 - _float(beta_2) ** steps) / (1 - _float(beta_1) ** steps)
        numbers = numbers._replace(
            rate=rate * correction,
            momentum=1 - beta_1,
            forgetting=1 - beta_2,
            epsilon=optimizer.epsilon,
        )
        return _Rule("adam", numbers)
    numbers = numbers._replace(momentum=optimizer.momentum)
    if isinstance(optimizer, SGD):
        return _Rule("nesterov" if optimizer.momentums and optimizer.nesterov else "sgd", numbers)
    numbers = numbers._replace(forgetting=1 - optimizer.rho, epsilon=optimizer.epsilon)
    return _Rule("centered rmsprop" if optimizer.centered else "rmsprop", numbers)


def _float(value: float | tf.Tensor | keras.Variable) -> tf.Tensor:
    return keras.ops.cast(value, "float32")


def _is_plain(gradient: Gradient) -> bool:
    """Whether the native ops can read the gradient as it is."""
    plain = isinstance(gradient, tf.Tensor) and gradient.dtype == tf.float32
    return plain and gradient.shape.num_elements() not in (None, 0)


def _as_matrix(gradient: tf.Tensor, mask: _Mask | None) -> kernels.Operand:
    if mask is None:
        return kernels.flat(gradient)
    bits = tensorflow_variable(mask.bits)
    return products.kept_part(kernels.masked(gradient, bits, mask.grid.groups, mask.grid.block))


def _squared_norm(gradient: Gradient, matrix: kernels.Operand | None) -> tf.Tensor:
    if matrix:
        return updates.squared_norm(matrix)
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    return tf.reduce_sum(tf.square(tf.cast(values, tf.float32)))
