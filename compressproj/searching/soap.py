"""SOAP (Vyas et al., 2024): Adam in the basis in which a matrix's gradients are uncorrelated."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from compressproj.core import deadline

_BETA_1, _BETA_2 = 0.9, 0.99
_LARGEST_SIDE = 512  # A longer side of a matrix keeps its own basis, as in Adam.
_STEPS_A_BASIS = 50
_LEAST_SIZE = 0.05  # Biases start at or near zero, and must be able to move all the same.


class Soap:
    """A variable's learning rate is the given rate times the size of its entries.

    So one rate suits all of a model's layers, and about the same one suits all models.
    """

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._each = [_Rotated(variable) for variable in variables]
        self._steps = tf.Variable(0.0)

    @property
    def state(self) -> list[tf.Variable]:
        return [self._steps, *(variable for each in self._each for variable in each.state)]

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None:
        """A batch whose gradient is not finite counts as one with no gradient."""
        gradients = [tf.cast(tf.convert_to_tensor(gradient), tf.float32) for gradient in gradients]
        # Adam ignores the gradients' common scale, so giving each batch the same only tames spikes.
        norm, steps = tf.linalg.global_norm(gradients), self._steps.assign_add(1)
        is_sound = tf.math.is_finite(norm) & (norm > 0)
        rate *= tf.sqrt(1 - _BETA_2**steps) / (1 - _BETA_1**steps)
        for each, gradient in zip(self._each, gradients, strict=True):
            deadline.check()  # Tracing takes long for a model of many layers.
            each.apply(tf.where(is_sound, gradient / norm, 0.0), rate)

    def turn_if_due(self) -> None:
        """Call it between steps. The bases follow the gradients closely at first."""
        steps = int(self._steps)
        if steps % _STEPS_A_BASIS == 0 or steps in (1, 4, 10, 25):
            for each in self._each:
                deadline.check()
                each.turn()


class _Rotated:
    """One variable, as a matrix whose columns are its last axis. Both moments are in the bases."""

    def __init__(self, variable: keras.Variable) -> None:
        self._variable = variable
        magnitudes = np.abs(np.asarray(variable, np.float32))
        size = float(magnitudes.sum() / max(np.count_nonzero(magnitudes), 1))
        is_matrix = variable.ndim > 1 and "bias" not in variable.name
        self._size = size if is_matrix and size else max(size, _LEAST_SIZE)
        self._shape = (
            magnitudes.reshape(-1, *variable.shape[-1:]).shape if is_matrix else variable.shape
        )
        sides = {i: n for i, n in enumerate(self._shape) if is_matrix and n <= _LARGEST_SIDE}
        self._bases = {axis: tf.Variable(tf.eye(n)) for axis, n in sides.items()}
        self._covariances = {axis: tf.Variable(tf.zeros([n, n])) for axis, n in sides.items()}
        self._mean, self._square = (tf.Variable(tf.zeros(self._shape)) for _ in range(2))
        self.state = [self._mean, self._square, *self._bases.values(), *self._covariances.values()]

    def apply(self, gradient: tf.Tensor, rate: tf.Tensor) -> None:
        g, variable = tf.reshape(gradient, self._shape), self._variable
        for axis, covariance in self._covariances.items():
            covariance.assign_add(tf.matmul(g, g, transpose_a=axis == 1, transpose_b=axis == 0))
        g = self._into_bases(g)
        mean = self._mean.assign(_BETA_1 * self._mean + (1 - _BETA_1) * g)
        square = self._square.assign(_BETA_2 * self._square + (1 - _BETA_2) * g * g)
        step = self._out_of_bases(mean * tf.math.rsqrt(square + 1e-16)) * (rate * self._size)
        variable.assign_sub(tf.cast(tf.reshape(step, variable.shape), variable.dtype))
        if variable.constraint:
            variable.assign(variable.constraint(variable))

    def turn(self) -> None:
        """Takes the covariances' eigenvectors as the bases, and carries the moments over."""
        for axis, basis in self._bases.items():
            covariance = self._covariances[axis]
            new = tf.constant(np.linalg.eigh(covariance.numpy())[1])
            change = tf.matmul(basis, new, transpose_a=True)
            self._mean.assign(_times(self._mean, change, axis))
            self._square.assign(_times(self._square, change * change, axis))
            basis.assign(new)
            covariance.assign(covariance * 0.7)

    def _into_bases(self, x: tf.Tensor) -> tf.Tensor:
        for axis, basis in self._bases.items():
            x = _times(x, basis, axis)
        return x

    def _out_of_bases(self, x: tf.Tensor) -> tf.Tensor:
        for axis, basis in self._bases.items():
            x = tf.matmul(x, basis, transpose_b=True) if axis else tf.matmul(basis, x)
        return x


def _times(x: tf.Tensor, matrix: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.matmul(x, matrix) if axis else tf.matmul(matrix, x, transpose_a=True)
