"""The mean and covariance of the rows that a matrix multiplies, gathered batch by batch.

The sums are taken about the rows' mean, and in float64: a reading of 1000 ± 0.3, or a saturated
unit, varies by less than float32 can show of its square.
"""

import copy

import numpy as np
import tensorflow as tf

from compressproj.core import deadline
from compressproj.structures.objective import Gram

MOST_CORRELATED = 8192  # Of more inputs than these, only the diagonal of XᵀX is kept.

_DAMPING = 1e-3
_FLOOR = 1e-6  # No input counts for less than this share of what the average one adds.
_ROUNDING = 1e-5  # An input that varies by less than this share of its mean is a constant.
_REFINEMENTS = 3


class Moments:
    """The moments of a matrix's input rows X, and of the rows Y that it gets in the original."""

    def __init__(self, inputs: int) -> None:
        self.inputs, self.count = inputs, 0
        self.mean = self.original_mean = np.zeros(inputs)  # of X, and of Y
        self._own = np.zeros(())  # XᵀX, or its diagonal
        self._cross: np.ndarray | None = None  # XᵀY

    @classmethod
    def assumed(cls, mean: np.ndarray, variances: np.ndarray) -> "Moments":
        """The moments that a great many rows of uncorrelated inputs would have."""
        moments = cls(len(mean))
        moments.count, moments.mean, moments.original_mean = 2**40, mean, mean
        moments._own = variances * float(moments.count)
        return moments

    def add(self, x: tf.Tensor, y: tf.Tensor | None = None) -> None:
        """Adds rows of X, and of Y in every call or in none. Integers are an embedding's ids."""
        if not len(x):
            return
        before, self.count = self.count, self.count + len(x)
        if x.dtype.is_integer:
            self._own = self._own + np.bincount(x.numpy().ravel() % self.inputs, None, self.inputs)
            return
        rows, self.mean = _centred(x, self.mean, before)
        if y is None:
            others, self.original_mean = rows, self.mean
        else:
            others, self.original_mean = _centred(y, self.original_mean, before)
        if max(self.inputs, others.shape[1]) > MOST_CORRELATED:
            self._own = self._own + np.sum(rows * rows, 0)
            return
        self._own = self._own + rows.T @ rows
        if y is not None:
            self._cross = rows.T @ others + (0 if self._cross is None else self._cross)

    def of_part(self, kept: np.ndarray) -> "Moments":
        """The moments after narrowing: Y is these rows, and X is their columns `kept`."""
        part = copy.copy(self)
        part.inputs, part.mean, part._own = len(kept), self.mean[kept], self._own[kept]
        if self._own.ndim == 2:
            part._cross, part._own = part._own, part._own[:, kept]
        return part

    @property
    def norms(self) -> np.ndarray:
        """The root mean square of each input."""
        own = self._own if self._own.ndim == 1 else np.diag(self._own)
        return np.sqrt(own / self.count + self.mean**2)

    def gram(self, matrix: np.ndarray, centred: bool) -> Gram:
        """XᵀX over the count of rows, damped more where the rows are few.

        `centred` leaves out the inputs' means. The weights of `matrix` tell the scale of each
        input, and so which ones hardly vary.
        """
        own = self._own / self.count
        if own.ndim == 1:  # An input that the sample lacks counts as seen once.
            floor = (own.sum() or 1) / max(self.count, self.inputs)
            return Gram(own + floor + (0 if centred else self.mean**2))
        variances, weights = np.diag(own), np.sum(np.square(matrix, dtype=np.float64), 1)
        weights = np.where(weights > 1e-14 * weights.mean(), weights, weights.mean() or 1)
        typical = (np.mean(variances * weights) or 1) / weights
        damping = _DAMPING + (0.1 * self.inputs + 4) / self.count
        floor = _FLOOR + (2 / self.count) ** 3  # An input may be quiet in a few rows by chance.
        own += np.diag(damping * variances + floor * typical + (_ROUNDING * self.mean) ** 2)
        return Gram(own if centred else own + np.outer(self.mean, self.mean))

    def regression(self, original: np.ndarray, start: np.ndarray, centred: bool) -> np.ndarray:
        """The W for which `X W` is nearest to `Y original`, or with `centred` `X W + shift`.

        Where the rows do not decide, W stays at `start`.
        """
        from scipy import linalg

        if self._cross is None:
            return start
        deadline.check()
        w, own, cross = start.astype(np.float64), self._own / self.count, self._cross / self.count
        wanted, factor = cross @ original, linalg.cho_factor(self.gram(start, centred).values)
        # Each round takes away most of the damping's bias, if there are rows enough to show it.
        for _ in range(_REFINEMENTS if self.count > self.inputs else 1):
            missing = 0 if centred else np.outer(self.mean, self.shift(original, w))
            w += linalg.cho_solve(factor, wanted - own @ w + missing)
        return w.astype(start.dtype)

    def shift(self, original: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """What a bias must gain for `X matrix` to have the mean of `Y original`."""
        return self.original_mean @ original - self.mean @ matrix


def _centred(x: tf.Tensor, mean: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `x` about their mean, and the mean of them and of `count` earlier rows.

    One more row stands for the distance between the two means (Chan, Golub and LeVeque, 1979).
    """
    rows = np.asarray(x, np.float64)
    own, share = rows.mean(0), len(rows) / (count + len(rows))
    step = own - mean if count else np.zeros_like(own)
    return np.vstack([rows - own, step * np.sqrt(count * share)]), own - step * (1 - share)
