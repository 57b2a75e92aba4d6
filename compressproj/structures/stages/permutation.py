"""The stage that only changes the order of its inputs."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.backend import einsum
from compressproj.backend.einsum import Product
from compressproj.structures.stages.base import Stage


@dataclasses.dataclass(frozen=True, eq=False)
class PermutationStage(Stage):
    """This stage changes the order of its inputs, and has no weights.

    The stage reads the last axis as an array of the shape `axes`, transposes that array, and
    flattens it again. The output has the shape of the input.

    Args:
        axes: The shape to read the last axis as. Its product is the number of inputs.
        order: The new order of those axes, as for `np.transpose`.

    Raises:
        ValueError: If `order` does not name each axis once, counting from 0.

    Examples:
        >>> stage = cp.stages.PermutationStage(axes=(2, 3), order=(1, 0))
        >>> permute = stage.product("einsum", transposed=False)
        >>> print(permute(tf.range(6.0)).numpy())
        [0. 3. 1. 4. 2. 5.]
    """

    axes: tuple[int, ...]
    order: tuple[int, ...]

    def __post_init__(self) -> None:
        if sorted(self.order) != list(range(len(self.axes))):
            raise ValueError(
                f"order must name each of the {len(self.axes)} axes once, from 0, got {self.order}."
            )

    @property
    def sizes(self) -> tuple[int, int]:
        return math.prod(self.axes), math.prod(self.axes)

    @property
    def multiply_adds(self) -> int:
        return 0

    def operand(self) -> kernels.Operand:
        """The last axes that stay in their places move together, as spans."""
        moved = max(
            (axis + 1 for axis, source in enumerate(self.order) if axis != source), default=0
        )
        spans = np.arange(math.prod(self.axes[:moved])).reshape(self.axes[:moved])
        sources = spans.transpose(self.order[:moved]).ravel()
        return kernels.permutation(sources, math.prod(self.axes[moved:]))

    def rounded(self) -> "PermutationStage":
        return self

    def einsum(self, transposed: bool) -> Product:
        axes, order = list(self.axes), list(self.order)
        if transposed:  # The transpose of a permutation is its inverse.
            axes, order = [axes[i] for i in order], [order.index(i) for i in range(len(order))]

        def permute(x: tf.Tensor) -> tf.Tensor:
            leading = x.shape.rank - 1
            whole_order = [*range(leading), *(leading + axis for axis in order)]
            moved = tf.transpose(einsum.reshape_last(x, 1, axes), whole_order)
            return einsum.reshape_last(moved, len(axes), [math.prod(axes)])

        return permute
