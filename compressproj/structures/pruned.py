"""Magnitude pruning: a full matrix under a mask that a schedule shrinks."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from compressproj import kernels, tracing
from compressproj.pruning import masks
from compressproj.pruning.grid import Grid, block_shape
from compressproj.pruning.schedules import Schedule
from compressproj.structures.base import (
    Arrays,
    Cost,
    Draw,
    Shape,
    Structure,
    Theta,
    Variable,
    arrays,
)
from compressproj.structures.block_sparse import BlockSparse, gather_blocks
from compressproj.values import fraction

LAST_STEP = 2**31 - 1


@dataclasses.dataclass(frozen=True, repr=False)
class Pruned(Structure):
    """Keeps the blocks of largest mean magnitude, ranked across all groups.

    `sparsity` is a schedule, or a number that holds from the start. `block` is
    `(inputs, outputs)`. No product reads a weight under the mask, so whatever an optimizer does
    to it has no effect, and a pruned block never returns.
    """

    sparsity: float | Schedule
    block: tuple[int, int] = (1, 1)

    def __post_init__(self) -> None:
        self._set(block=block_shape(self.block))
        if not isinstance(self.sparsity, Schedule):
            self._set(sparsity=fraction("sparsity", self.sparsity))

    def grid(self, shape: Shape) -> Grid:
        return Grid(shape.inputs, shape.groups, shape.units, self.block)

    def target(self, step: Any) -> Any:
        """The sparsity that the mask has at `step`."""
        return self.sparsity.target(step) if isinstance(self.sparsity, Schedule) else self.sparsity

    def variables(self, shape: Shape) -> dict[str, Variable]:
        grid = self.grid(shape)
        return {
            "w": Variable((shape.inputs, shape.outputs)),
            "mask": Variable((grid.rows, masks.words(grid.columns)), "int32", trainable=False),
            "step": Variable((), "int32", trainable=False),
        }

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        w = tf.convert_to_tensor(theta["w"])
        return tf.where(self._kept_weights(theta["mask"], shape), w, tf.zeros([], w.dtype))

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        matrix = draw.matrix(shape)
        theta = self.from_dense(matrix, shape)
        if norm := np.linalg.norm(theta["w"]):
            theta["w"] = theta["w"] * (np.linalg.norm(matrix) / norm)
        return theta

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        grid = self.grid(shape)
        with tracing.eagerly():
            w = tf.constant(matrix)
            flags = masks.keep_largest(grid.magnitudes(w), grid.kept(self.target(step)))
            theta = {"w": w, "mask": masks.pack(flags), "step": np.int32(step)}
            return arrays(theta | {"w": self.to_dense(theta, shape)})

    def operand(self, theta: Theta, shape: Shape) -> kernels.Operand:
        return kernels.masked(theta["w"], theta["mask"], shape.groups, self.block)

    def lookup(self, theta: Theta, ids: tf.Tensor, shape: Shape) -> tf.Tensor:
        rows = tf.gather(theta["w"], ids)
        kept = self._kept_weights(theta["mask"], shape, tf.convert_to_tensor(ids))
        return tf.where(kept, rows, tf.zeros([], rows.dtype))

    def update(self, theta: Theta, step: Any, shape: Shape) -> dict[str, tf.Tensor]:
        step = tf.cast(tf.minimum(tf.cast(step, tf.int64), LAST_STEP), tf.int32)
        if not isinstance(self.sparsity, Schedule):
            return {"step": step}
        grid, mask = self.grid(shape), tf.convert_to_tensor(theta["mask"])
        kept = grid.kept(self.target(step))

        def prune() -> tf.Tensor:
            scores = grid.magnitudes(tf.convert_to_tensor(theta["w"]))
            return masks.pack(masks.keep_largest(scores, kept, masks.unpack(mask, grid.columns)))

        # Counts decide, not steps, so an update that fell between two calls is made up for.
        return {"mask": tf.cond(kept < masks.count(mask), prune, lambda: mask), "step": step}

    def shortfall(self, theta: Theta, shape: Shape) -> str | None:
        grid, kept = self.grid(shape), int(masks.count(theta["mask"]))
        final = self.target(LAST_STEP)
        if kept <= grid.kept(final):
            return None
        reached = 1 - kept / (grid.rows * grid.columns)
        return f"{reached:.1%} sparse at step {int(theta['step'])}, short of its target {final:.1%}"

    def freeze(self, theta: Theta, shape: Shape) -> tuple[Structure, Arrays]:
        grid, values = self.grid(shape), arrays(theta)
        with tracing.eagerly():
            flags = masks.unpack(values["mask"], grid.columns).numpy()
        sparsity, kept = self.target(int(values["step"])), int(flags.sum())
        if grid.kept(sparsity) != kept:
            sparsity = (
                1 - max(kept, 0.25) / flags.size
            )  # A sparsity is below 1 even with none kept.
        return BlockSparse(sparsity, self.block), gather_blocks(values["w"], flags, grid)

    def encode(self, theta: Theta, shape: Shape) -> Arrays:
        """`w` becomes `kept`: the weights that are not masked, row by row."""
        stored = arrays(theta)
        with tracing.eagerly():
            stored["kept"] = stored.pop("w")[self._kept_weights(stored["mask"], shape).numpy()]
        return stored

    def decode(self, stored: Arrays, shape: Shape) -> Arrays:
        mask, expected = stored["mask"], self.variables(shape)["mask"]
        if mask.shape != expected.shape or mask.dtype != expected.dtype:
            raise ValueError(f"The mask is not that of a {shape} matrix in {self}.")
        with tracing.eagerly():
            flags = self._kept_weights(mask, shape).numpy()
        if stored["kept"].shape != (flags.sum(),):
            raise ValueError(f"The mask keeps {flags.sum()} weights, not {stored['kept'].size}.")
        w = np.zeros(flags.shape, stored["kept"].dtype)
        w[flags] = stored["kept"]
        return {"w": w, "mask": mask, "step": stored["step"]}

    def cost(self, theta: Theta, shape: Shape) -> Cost:
        """The cost of the frozen matrix: a mask and the weights under it are training state."""
        structure, frozen = self.freeze(theta, shape)
        return structure.cost(frozen, shape)

    def _kept_weights(self, mask: Any, shape: Shape, ids: tf.Tensor | None = None) -> tf.Tensor:
        """One flag a weight, for the rows `ids` of the matrix or for all of them."""
        grid = self.grid(shape)
        rows = (tf.range(shape.inputs) if ids is None else ids) // self.block[0]
        return grid.spread(masks.unpack(tf.gather(mask, rows), grid.columns))
