"""What a calibrated fit minimises: the error of a matrix's outputs on its real inputs."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from compressproj.core import deadline


@dataclasses.dataclass(frozen=True, eq=False)
class Gram:
    """XᵀX over the count of rows, for a matrix's inputs X. It is positive definite.

    `values` may be the diagonal alone, for inputs that are taken to be uncorrelated. Inputs that
    lie far from zero are all but parallel, so only float64 can tell them apart.
    """

    values: np.ndarray

    @functools.cached_property
    def norms(self) -> np.ndarray:
        """The root mean square of each input, as a column."""
        diagonal = self.values if self.values.ndim == 1 else np.diag(self.values)
        return np.sqrt(diagonal, dtype=np.float64)[:, None]

    @functools.cached_property
    def correlation(self) -> np.ndarray | None:
        """The same for inputs divided by their norms. None stands for the identity."""
        return None if self.values.ndim == 1 else self.values / self.norms / self.norms.T

    def correlated(self, x: np.ndarray) -> np.ndarray:
        return x if self.correlation is None else self.correlation @ x

    def through(self, function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
        """`f(correlation) x`, where f acts on the eigenvalues, in the precision of x."""
        if self.correlation is None:
            return function(np.ones((), np.float32)) * x
        values, vectors = (part.astype(x.dtype, copy=False) for part in self._spectrum)
        return vectors @ (function(values)[:, None] * (vectors.T @ x))

    @functools.cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.correlation is not None
        deadline.check()
        values, vectors = np.linalg.eigh(self.correlation)
        return np.maximum(values, 1e-12), vectors


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """The error of a matrix W is `Σ_j importance[j] · mean((X (W − target))[:, j]²)`.

    A structure that prunes may keep only the weights `allowed`, if that is given. `rounds` is how
    long an iterative fit goes on. X may be the inputs less their means, if the caller moves a bias
    by what those add; `input_norms` is the root mean square of each input as it comes.
    """

    target: np.ndarray
    gram: Gram
    importance: np.ndarray
    allowed: np.ndarray | None = None
    rounds: int = 30
    input_norms: np.ndarray | None = None

    @functools.cached_property
    def scales(self) -> np.ndarray:
        """The root of the error of moving one weight alone by 1, up to a common factor."""
        scales = self.gram.norms * np.sqrt(self.importance)
        return (scales / scales.mean()).astype(np.float32)

    def error(self, matrix: np.ndarray) -> float:
        off = (matrix - self.target) * self.gram.norms
        return float(np.sum(off * self.gram.correlated(off), 0) @ self.importance)

    def relative_error(self, matrix: np.ndarray) -> float:
        """The norm of the outputs' error, over that of the outputs."""
        return float(np.sqrt(self.error(matrix) / (self.error(np.zeros_like(matrix)) or 1)))
