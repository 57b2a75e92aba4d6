"""Layer normalisation of a product inside a step, over each of its groups."""

from typing import NamedTuple

import tensorflow as tf

from compressproj.backend import einsum
from compressproj.core.shapes import Shape
from compressproj.core.theta import Tensors
from recurrent.cells.base import Step, Vector

EPSILON = 1e-5


class Normalization(NamedTuple):
    """Normalises each group of a product's result. Its gain is named after `name`."""

    name: str
    shape: Shape
    epsilon: float = EPSILON

    @property
    def vectors(self) -> dict[str, Vector]:
        return {f"{self.name}_gain": Vector((self.shape.outputs,), 1.0)}

    def apply(self, step: Step, y: tf.Tensor, extras: Tensors) -> tf.Tensor:
        """Adds to `extras` what `gradient` needs."""
        y, name = self._by_group(y), self.name
        centred = y - _mean(y)
        scale = extras[f"{name}_scale"] = tf.math.rsqrt(_mean(centred**2) + self.epsilon)
        unit = extras[f"{name}_unit"] = self._joined(centred * scale)
        return unit * step.constants[f"{name}_gain"]

    def gradient(
        self, step: Step, extras: Tensors, dy: tf.Tensor, dconstants: Tensors
    ) -> tf.Tensor:
        """Returns the gradient of its input, and adds that of the gain to `dconstants`."""
        name, unit = self.name, extras[f"{self.name}_unit"]
        dconstants[f"{name}_gain"] = tf.reduce_sum(dy * unit, 0)
        unit, dunit = self._by_group(unit), self._by_group(dy * step.constants[f"{name}_gain"])
        dcentred = dunit - _mean(dunit) - unit * _mean(dunit * unit)
        return self._joined(dcentred * extras[f"{name}_scale"])

    def _by_group(self, y: tf.Tensor) -> tf.Tensor:
        return einsum.reshape_last(y, 1, [self.shape.groups, self.shape.units])

    def _joined(self, y: tf.Tensor) -> tf.Tensor:
        return einsum.reshape_last(y, 2, [self.shape.outputs])


class StepProduct(NamedTuple):
    """One product of a step. If it is `normalized`, its gain and bias are named after `name`."""

    name: str
    matrix: str
    shape: Shape
    normalized: bool
    epsilon: float = EPSILON

    @property
    def vectors(self) -> dict[str, Vector]:
        bias = {f"{self.name}_bias": Vector((self.shape.outputs,))}
        return self._norm.vectors | bias if self.normalized else {}

    def apply(self, step: Step, x: tf.Tensor, extras: Tensors) -> tf.Tensor:
        """Adds to `extras` what `gradient` needs."""
        y = step.multiply(self.matrix, x)
        if not self.normalized:
            return y
        return self._norm.apply(step, y, extras) + step.constants[f"{self.name}_bias"]

    def gradient(
        self, step: Step, extras: Tensors, dy: tf.Tensor, dconstants: Tensors
    ) -> tf.Tensor:
        """Returns dx, and adds the gradients of the gain and the bias to `dconstants`."""
        if self.normalized:
            dconstants[f"{self.name}_bias"] = tf.reduce_sum(dy, 0)
            dy = self._norm.gradient(step, extras, dy, dconstants)
        return step.multiply(self.matrix, dy)

    @property
    def _norm(self) -> Normalization:
        return Normalization(self.name, self.shape, self.epsilon)


def _mean(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, -1, keepdims=True)
