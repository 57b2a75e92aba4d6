"""Layer normalisation of a product inside a step, over each of its groups."""

from typing import NamedTuple

import tensorflow as tf

from compressproj.backend import einsum
from compressproj.core.shapes import Shape
from recurrent.cells.base import Step, Tensors, Vector

EPSILON = 1e-5


class StepProduct(NamedTuple):
    """One product of a step. If it is `normalized`, its gain and bias are named after `name`."""

    name: str
    matrix: str
    shape: Shape
    normalized: bool

    @property
    def vectors(self) -> dict[str, Vector]:
        size, name = (self.shape.outputs,), self.name
        norm = {f"{name}_gain": Vector(size, 1.0), f"{name}_bias": Vector(size)}
        return norm if self.normalized else {}

    def apply(self, step: Step, x: tf.Tensor, extras: Tensors) -> tf.Tensor:
        """Adds to `extras` what `gradient` needs."""
        y, name = step.multiply(self.matrix, x), self.name
        if not self.normalized:
            return y
        y = self._by_group(y)
        centred = y - _mean(y)
        scale = extras[f"{name}_scale"] = tf.math.rsqrt(_mean(centred**2) + EPSILON)
        unit = extras[f"{name}_unit"] = self._joined(centred * scale)
        return unit * step.constants[f"{name}_gain"] + step.constants[f"{name}_bias"]

    def gradient(
        self, step: Step, extras: Tensors, dy: tf.Tensor, dconstants: Tensors
    ) -> tf.Tensor:
        """Returns dx, and adds the gradients of the gain and the bias to `dconstants`."""
        if self.normalized:
            name, unit = self.name, extras[f"{self.name}_unit"]
            dconstants[f"{name}_gain"] = tf.reduce_sum(dy * unit, 0)
            dconstants[f"{name}_bias"] = tf.reduce_sum(dy, 0)
            unit, dunit = self._by_group(unit), self._by_group(dy * step.constants[f"{name}_gain"])
            dcentred = dunit - _mean(dunit) - unit * _mean(dunit * unit)
            dy = self._joined(dcentred * extras[f"{name}_scale"])
        return step.multiply(self.matrix, dy)

    def _by_group(self, y: tf.Tensor) -> tf.Tensor:
        return einsum.reshape_last(y, 1, [self.shape.groups, self.shape.units])

    def _joined(self, y: tf.Tensor) -> tf.Tensor:
        return einsum.reshape_last(y, 2, [self.shape.outputs])


def _mean(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, -1, keepdims=True)
