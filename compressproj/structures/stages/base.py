"""What every stage can do, and what a chain of them can."""

import abc
import functools
from collections.abc import Sequence
from typing import ClassVar

import tensorflow as tf

from compressproj import kernels
from compressproj.backend.einsum import Product


class Stage(abc.ABC):
    """One linear map of the last axis."""

    # A stage that only passes for linear, as rounding does, cannot be folded into a matrix.
    LINEAR: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def sizes(self) -> tuple[int, int]:
        """The numbers of its inputs and of its outputs."""

    @property
    @abc.abstractmethod
    def multiply_adds(self) -> int:
        """The work for one input vector."""

    @abc.abstractmethod
    def einsum(self, transposed: bool) -> Product:
        """The product in stock ops."""

    def operand(self) -> kernels.Operand | None:
        """The stage as the native kernels read it, or None if they have no layout for it."""
        return None

    def native(self, transposed: bool) -> Product:
        """The product in the native ops, or in stock ops for a stage that has no `operand`."""
        operand = self.operand()
        if operand is None:
            return self.einsum(transposed)
        return functools.partial(kernels.product, operand=operand, transposed=transposed)

    def product(self, path: str, transposed: bool) -> Product:
        """The product on the "native" or the "einsum" path."""
        return self.native(transposed) if path == "native" else self.einsum(transposed)

    def rows(self, ids: tf.Tensor) -> tf.Tensor | None:
        """The rows `ids` of its matrix, or None if those would take the whole matrix to make."""
        return None

    def rounded(self) -> "Stage | None":
        """The stage with its weights as int8 holds them, or None if it knows no such form."""
        return None


Chain = tuple[Stage, ...]


def composed(products: Sequence[Product], transposed: bool = False) -> Product:
    """The product of a chain, from those of its stages. A transpose takes them last first."""
    if len(products) == 1:
        return products[0]

    def multiply(x: tf.Tensor) -> tf.Tensor:
        for product in products[::-1] if transposed else products:
            x = product(x)
        return x

    return multiply


def native_product(chain: Chain, transposed: bool = False) -> Product:
    return composed([stage.native(transposed) for stage in chain], transposed)


def chain_operand(chain: Chain, groups: int = 1) -> kernels.Operand | None:
    """The whole chain as the native loop reads it, or None if that has no layout for it."""
    own = [operand for stage in chain if (operand := stage.operand())]
    if not own or len(own) < len(chain):
        return None
    return own[0] if len(own) == 1 and own[0].has_gates else kernels.chain(own, groups)


def chain_rows(chain: Chain, ids: tf.Tensor) -> tf.Tensor | None:
    """The rows of the first stage, after the other stages; None where that stage gives None."""
    rows = chain[0].rows(ids) if chain else None
    if rows is None:
        return None
    multiply = composed([stage.einsum(transposed=False) for stage in chain[1:]])
    return multiply(rows)


def chain_multiply_adds(chain: Chain) -> int:
    return sum(stage.multiply_adds for stage in chain)
