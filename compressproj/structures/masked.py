"""A full matrix under a mask: how `Pruned` is stored, multiplied and shipped."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.backend import tracing
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Theta
from compressproj.pruning import masks
from compressproj.pruning.grid import Grid
from compressproj.structures import indices
from compressproj.structures.base import Cost, Structure, arrays
from compressproj.structures.block_sparse import BlockSparse, gather_blocks, sparsity_of


@dataclasses.dataclass(frozen=True, repr=False)
class Masked(Structure):
    """`theta` holds `w`, and a `mask` of one bit a block. No product reads a weight under it."""

    sparsity: Any
    block: tuple[int, int] = (1, 1)

    def grid(self, shape: Shape) -> Grid:
        return Grid(shape.inputs, shape.groups, shape.units, self.block, shape.patch)

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        return self.stored_matrix(theta, shape)

    def stored_matrix(self, theta: Theta, shape: Shape) -> tf.Tensor:
        w = tf.convert_to_tensor(theta["w"])
        return tf.where(self.kept_weights(theta["mask"], shape), w, tf.zeros([], w.dtype))

    def unpruned(self, theta: Theta, shape: Shape) -> np.ndarray:
        with tracing.eagerly():
            return self.kept_weights(np.asarray(theta["mask"]), shape).numpy()

    def operand(self, theta: Theta, shape: Shape) -> kernels.Operand:
        return kernels.masked(theta["w"], theta["mask"], shape.groups, self.block)

    def lookup(self, theta: Theta, ids: tf.Tensor, shape: Shape) -> tf.Tensor:
        rows = tf.gather(theta["w"], ids)
        kept = self.kept_weights(theta["mask"], shape, tf.convert_to_tensor(ids))
        return tf.where(kept, rows, tf.zeros([], rows.dtype))

    def freeze(self, theta: Theta, shape: Shape) -> tuple[Structure, Arrays]:
        grid, values = self.grid(shape), arrays({key: theta[key] for key in ("w", "mask")})
        with tracing.eagerly():
            flags = masks.unpack(values["mask"], grid.columns).numpy()
        frozen = BlockSparse(sparsity_of(int(flags.sum()), flags.size), self.block)
        return frozen, gather_blocks(values["w"], flags, grid)

    def encode(self, theta: Theta, shape: Shape) -> Arrays:
        """The frozen matrix, beside whatever else the method remembers."""
        structure, frozen = Masked.freeze(self, theta, shape)
        others = {key: value for key, value in theta.items() if key not in ("w", "mask")}
        return structure.encode(frozen, shape) | arrays(others)

    def decode(self, stored: Arrays, shape: Shape) -> Arrays:
        grid, sparse = self.grid(shape), BlockSparse(0, self.block)
        frozen = sparse.decode(stored, shape)
        if frozen["values"].shape != (len(frozen["rows"]), *self.block):
            raise ValueError(f"The stored weights of {self} do not fit their indices.")
        flags = grid.flags(indices.to_places(frozen["rows"], frozen["starts"], grid))
        with tracing.eagerly():
            own = arrays(
                {"w": sparse.to_dense(frozen, shape), "mask": masks.pack(tf.constant(flags))}
            )
        return {key: (stored | own)[key] for key in self.variables(shape)}

    def cost(self, theta: Theta, shape: Shape) -> Cost:
        """The cost of the frozen matrix: a mask and the weights under it are training state."""
        structure, frozen = Masked.freeze(self, theta, shape)
        return structure.cost(frozen, shape)

    def kept_weights(self, mask: Any, shape: Shape, ids: tf.Tensor | None = None) -> tf.Tensor:
        """One flag a weight, for the rows `ids` of the matrix or for all of them."""
        grid = self.grid(shape)
        rows = (tf.range(shape.inputs) if ids is None else ids) // self.block[0]
        return grid.spread(masks.unpack(tf.gather(mask, rows), grid.columns))
