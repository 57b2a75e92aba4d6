"""A matrix in NumPy, in a form that can be measured without ever being held whole."""

import abc
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # SciPy is slow to import.
    from scipy.sparse import sparray

BAND = 2**20  # the numbers that are computed at a time


class Form(abc.ABC):
    shape: tuple[int, int]
    stored: int  # the numbers that it holds

    @abc.abstractmethod
    def rows(self, band: slice) -> np.ndarray:
        """Some neighbouring rows, in float64."""

    def bands(self) -> Iterator[slice]:
        return runs(*self.shape)

    def squared_norm(self) -> float:
        return sum(sum_of_squares(self.rows(band)) for band in self.bands())


class Full(Form):
    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix, self.shape, self.stored = matrix, matrix.shape, matrix.size

    def rows(self, band: slice) -> np.ndarray:
        return self.matrix[band].astype(np.float64)


class Compact(Form):
    """A form that holds fewer numbers than the matrix has."""

    @abc.abstractmethod
    def entries(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The weight at each pair of a row and a column."""

    @abc.abstractmethod
    def nonzeros(self, down: np.ndarray, across: np.ndarray) -> np.ndarray:
        """Counts nonzeros by cell. Weight (i, j) lies in the cell (`down[i]`, `across[j]`)."""

    def inner(self, other: "Compact") -> float | None:
        """`Σ self · other`, or None if this form knows no short way to it."""
        return None


class Sparse(Compact):
    """The form of an array of `scipy.sparse`."""

    def __init__(self, matrix: "sparray") -> None:
        self.matrix = matrix.tocsr()
        self.matrix.sum_duplicates()
        self.shape, self.stored = self.matrix.shape, self.matrix.nnz

    def rows(self, band: slice) -> np.ndarray:
        return self.matrix[band].toarray()

    def squared_norm(self) -> float:
        return self.inner(self)  # Rounded as that is, so that equal matrices differ by exactly 0.

    def entries(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.ravel(self.matrix[rows, columns])

    def nonzeros(self, down: np.ndarray, across: np.ndarray) -> np.ndarray:
        cells = np.zeros([down.max() + 1, across.max() + 1], np.int64)
        for rows, columns, values in self._listed():
            np.add.at(cells, (down[rows[values != 0]], across[columns[values != 0]]), 1)
        return cells

    def inner(self, other: Compact) -> float:
        return float(sum(values @ other.entries(i, j) for i, j, values in self._listed()))

    def _listed(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        for run in runs(self.stored, 4):
            rows = np.searchsorted(self.matrix.indptr, np.arange(run.start, run.stop), "right") - 1
            yield rows, self.matrix.indices[run], self.matrix.data[run]


def runs(count: int, size: int) -> Iterator[slice]:
    """Cuts `count` things of `size` numbers each into bands."""
    edges = [*range(0, count, math.ceil(BAND / size)), count]
    return itertools.starmap(slice, itertools.pairwise(edges))


def sum_of_squares(values: np.ndarray) -> float:
    return float(np.vdot(values, values))
