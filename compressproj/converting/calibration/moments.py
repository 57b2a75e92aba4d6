"""Sums over the rows that a matrix multiplies. Their size does not depend on the count of rows."""

import numpy as np
import tensorflow as tf

from compressproj.structures.objective import Gram

MOST_CORRELATED = 8192  # Of more inputs than these, only the diagonal of XᵀX is kept.

_DAMPING, _FLOOR = 1e-3, 1e-6
_REFINEMENTS = 3


class Moments:
    """Of the rows X of a changed model, and the rows Y that the original has in their place."""

    def __init__(self, inputs: int) -> None:
        self.inputs, self.count = inputs, 0
        self._sums: dict[str, np.ndarray] = {}

    def add(self, x: tf.Tensor, y: tf.Tensor | None = None) -> None:
        """Without `y`, the original has the same rows. Whole numbers are an embedding's ids."""
        self.count += len(x)
        if x.dtype.is_integer:
            self._add("XᵀX", np.bincount(x.numpy().ravel() % self.inputs, minlength=self.inputs))
            return
        x = tf.cast(x, tf.float32)
        if max(self.inputs, 0 if y is None else y.shape[1]) > MOST_CORRELATED:
            self._add("XᵀX", tf.reduce_sum(x * x, 0))
            return
        self._add("XᵀX", tf.matmul(x, x, transpose_a=True))
        self._add("X", tf.reduce_sum(x, 0))
        if y is not None:
            self._add("XᵀY", tf.matmul(x, tf.cast(y, tf.float32), transpose_a=True))
            self._add("Y", tf.reduce_sum(tf.cast(y, tf.float32), 0))

    def of_part(self, kept: np.ndarray) -> "Moments":
        """The moments if these rows are the original's, and X has only their features `kept`."""
        part, own = Moments(len(kept)), self._sums["XᵀX"]
        part.count, part._sums = self.count, {"XᵀX": own[kept]}
        if own.ndim == 2:
            sums = {"X": self._sums["X"][kept], "Y": self._sums["X"]}
            part._sums = sums | {"XᵀX": own[np.ix_(kept, kept)], "XᵀY": own[kept]}
        return part

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(total).all() for total in self._sums.values())

    def gram(self, centred: bool = False) -> Gram:
        """Damped, the more the fewer rows there are. `centred` takes out the inputs' means."""
        values = self._mean("XᵀX")
        if values.ndim == 1:  # An input that the sample lacks counts as seen once.
            return Gram(values + (values.sum() or 1) / max(self.count, self.inputs))
        diagonal = np.diag(values)
        floor = _FLOOR * (diagonal + (diagonal.mean() or 1))
        if centred:
            values = values - np.outer(self._mean("X"), self._mean("X"))
        damping = _DAMPING + 0.1 * self.inputs / self.count
        return Gram(values + np.diag(damping * np.abs(np.diag(values)) + floor))

    def regression(
        self, original: np.ndarray, start: np.ndarray, with_bias: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The W and b for which `X W + b` is nearest to `Y original`. Without a bias, b is zero.

        Where the rows do not decide, W stays at `start`.
        """
        from scipy import linalg

        w, zeros = start.astype(np.float64), np.zeros(start.shape[1], start.dtype)
        if "XᵀY" not in self._sums:
            return start, zeros
        x, y, own, cross = map(self._mean, ("X", "Y", "XᵀX", "XᵀY"))
        if with_bias:
            own, cross = own - np.outer(x, x), cross - np.outer(x, y)
        wanted, factor = cross @ original, linalg.cho_factor(self.gram(with_bias).values)
        for _ in range(_REFINEMENTS):  # Each takes away most of the damping's bias.
            w += linalg.cho_solve(factor, wanted - own @ w)
        shift = y @ original - x @ w if with_bias else zeros
        return w.astype(start.dtype), shift.astype(start.dtype)

    def _add(self, name: str, term: tf.Tensor | np.ndarray) -> None:
        self._sums[name] = self._sums.get(name, 0) + np.asarray(term, np.float64)

    def _mean(self, name: str) -> np.ndarray:
        return self._sums[name] / self.count
