"""Stages that are made of full blocks of weights."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.backend import einsum
from compressproj.backend.einsum import Product
from compressproj.structures.stages import rounding
from compressproj.structures.stages.base import Stage

_JOINED_SIDE = 64  # The most inputs or outputs that `SharedStage.joined` gives a matrix.


@dataclasses.dataclass(frozen=True, eq=False)
class DenseStage(Stage):
    """This stage multiplies by a full matrix, from `[..., inputs]` to `[..., outputs]`.

    Args:
        matrix: The weights, `[inputs, outputs]`.
        groups: The number of equal parts of the outputs, such as a cell's gates. It tells the
            native kernels where the parts lie, and does not change the product.

    Examples:
        >>> stage = cp.stages.DenseStage(tf.ones([8, 2]))
        >>> stage.sizes, stage.multiply_adds
        ((8, 2), 16)
    """

    matrix: tf.Tensor
    groups: int = 1

    @property
    def sizes(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.sizes)

    def einsum(self, transposed: bool) -> Product:
        matrix, equation = tf.convert_to_tensor(self.matrix), "O,IO->I" if transposed else "I,IO->O"
        return lambda x: einsum.contract(equation, x, matrix)

    def operand(self) -> kernels.Operand:
        return kernels.dense(self.matrix, self.groups)

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.convert_to_tensor(self.matrix), ids)

    def rounded(self) -> "DenseStage":
        return dataclasses.replace(self, matrix=rounding.rounded_along(self.matrix, 0))


@dataclasses.dataclass(frozen=True, eq=False)
class DiagonalStage(Stage):
    """This stage multiplies each of k equal runs of the inputs by a block of its own.

    The stage maps `[..., inputs]` to `[..., outputs]`, and run j is multiplied by `blocks[j]`.

    Args:
        blocks: The weights, `[k, inputs / k, outputs / k]`.
        groups: The number of equal parts of the outputs, such as a cell's gates. Block j gives run
            j of each part, and its columns run through the parts in turn.

    Examples:
        >>> stage = cp.stages.DiagonalStage(tf.constant([[[1.0, 2.0]], [[3.0, 4.0]]]))
        >>> multiply = stage.product("einsum", transposed=False)
        >>> print(multiply(tf.constant([1.0, 10.0])).numpy())
        [ 1.  2. 30. 40.]
    """

    blocks: tf.Tensor
    groups: int = 1

    @property
    def sizes(self) -> tuple[int, int]:
        k, inputs, outputs = self.blocks.shape
        return k * inputs, k * outputs

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.blocks.shape)

    def einsum(self, transposed: bool) -> Product:
        (k, inputs, outputs), groups = self.blocks.shape, self.groups
        units = outputs // groups
        blocks = tf.reshape(self.blocks, [k, inputs, groups, units])

        def forward(x: tf.Tensor) -> tf.Tensor:
            y = einsum.contract("KI,KIGU->GKU", einsum.reshape_last(x, 1, [k, inputs]), blocks)
            return einsum.reshape_last(y, 3, [k * outputs])

        def backward(dy: tf.Tensor) -> tf.Tensor:
            dy = einsum.reshape_last(dy, 1, [groups, k, units])
            dx = einsum.contract("GKU,KIGU->KI", dy, blocks)
            return einsum.reshape_last(dx, 2, [k * inputs])

        return backward if transposed else forward

    def operand(self) -> kernels.Operand:
        return kernels.block_diagonal(tf.convert_to_tensor(self.blocks), self.groups)

    def rounded(self) -> "DiagonalStage":
        return dataclasses.replace(self, blocks=rounding.rounded_along(self.blocks, 1))


@dataclasses.dataclass(frozen=True, eq=False)
class SharedStage(Stage):
    """This stage multiplies each of several equal runs of the inputs by the same small matrix.

    The last axis is read as `[runs, rows, stride]`, and the matrix acts on the middle one. That is
    the Kronecker product `I(runs) ⊗ matrix ⊗ I(stride)`, which maps `[..., runs · rows · stride]`
    to `[..., runs · columns · stride]`.

    Args:
        matrix: The shared weights, `[rows, columns]`.
        runs: The number of equal runs that the inputs are cut into.
        stride: The distance between the inputs that the matrix combines; 1 for neighbours.

    Examples:
        >>> stage = cp.stages.SharedStage(tf.ones([2, 1]), runs=2)
        >>> multiply = stage.product("einsum", transposed=False)
        >>> print(multiply(tf.constant([1.0, 2.0, 3.0, 4.0])).numpy())
        [3. 7.]
    """

    matrix: tf.Tensor
    runs: int
    stride: int = 1

    @property
    def sizes(self) -> tuple[int, int]:
        copies = self.runs * self.stride
        return copies * self.matrix.shape[0], copies * self.matrix.shape[1]

    @property
    def multiply_adds(self) -> int:
        return self.runs * self.stride * math.prod(self.matrix.shape)

    def einsum(self, transposed: bool) -> Product:
        return self._strided(transposed) if self.stride > 1 else self._by_run(transposed)

    def operand(self) -> kernels.Operand:
        if self.runs * self.stride == 1:
            return DenseStage(self.matrix).operand()
        return kernels.shared(tf.convert_to_tensor(self.matrix), self.runs, self.stride)

    def rounded(self) -> "SharedStage":
        joined = self.joined()
        return dataclasses.replace(joined, matrix=rounding.rounded_along(joined.matrix, 0))

    def joined(self) -> "SharedStage":
        """Returns the same map as exports hold it, with neighbouring runs joined into one.

        The runtime multiplies each run as a row of its own, and a row of a few features leaves most
        of a vector empty. At least four runs remain, which keeps the joined matrix small.
        """
        most = min(_JOINED_SIDE // max(self.matrix.shape), self.runs // 4)
        count = max((k for k in range(1, most + 1) if self.runs % k == 0), default=1)
        if count == 1 or self.stride > 1:
            return self
        diagonal = np.kron(np.eye(count), np.ones(self.matrix.shape)) > 0
        matrix = tf.where(diagonal, tf.tile(self.matrix, [count, count]), 0)
        return SharedStage(matrix, self.runs // count)

    def _by_run(self, transposed: bool) -> Product:
        matrix, runs = tf.convert_to_tensor(self.matrix), self.runs
        if runs == 1:
            return DenseStage(matrix).einsum(transposed)
        # The gradient of a shared matrix is a very long sum, which XLA may keep in a narrow float.
        dtype = tf.float32 if matrix.dtype.size == 2 else matrix.dtype
        product = DenseStage(tf.cast(matrix, dtype)).einsum(transposed)
        taken, given = matrix.shape[::-1] if transposed else matrix.shape

        def by_run(x: tf.Tensor) -> tf.Tensor:
            y = product(einsum.reshape_last(tf.cast(x, dtype), 1, [runs, taken]))
            return einsum.reshape_last(tf.cast(y, x.dtype), 2, [runs * given])

        return by_run

    def _strided(self, transposed: bool) -> Product:
        matrix, runs, stride = tf.convert_to_tensor(self.matrix), self.runs, self.stride
        taken, given = matrix.shape[::-1] if transposed else matrix.shape

        def strided(x: tf.Tensor) -> tf.Tensor:
            x = einsum.reshape_last(x, 1, [runs, taken, stride])
            y = einsum.contract("ROS,IO->RIS" if transposed else "RIS,IO->ROS", x, matrix)
            return einsum.reshape_last(y, 3, [runs * given * stride])

        return strided
