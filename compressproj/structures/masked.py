"""A full matrix under a pruning mask: how `Pruned` is stored, multiplied and shipped."""

import dataclasses

import numpy as np
import tensorflow as tf

from compressproj.compat import tracing
from compressproj.compat.tracing import arrays
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Number, Theta
from compressproj.pruning import masks, misses
from compressproj.pruning.grid import WHOLE, Grid
from compressproj.pruning.schedules import Sparsity
from compressproj.structures import indices
from compressproj.structures.base import Cost, Pruning, Structure
from compressproj.structures.block_sparse import BlockSparse, gather_blocks
from compressproj.structures.stages.base import Chain
from compressproj.structures.stages.sparse import MaskedStage, kept_weights


@dataclasses.dataclass(frozen=True, repr=False)
class Masked(Pruning):
    """`theta` holds `w`, and a `mask` of one bit a block. No product reads a weight under it."""

    sparsity: Sparsity | tuple[Sparsity, ...]
    block: tuple[int, int] = (1, 1)

    def grid(self, shape: Shape) -> Grid:
        height, width = self.block
        block = (
            shape.inputs if height == WHOLE else height,
            shape.units if width == WHOLE else width,
        )
        return Grid(shape.inputs, shape.groups, shape.units, block, shape.patch)

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        return self.visible(theta, shape)

    def stages(self, theta: Theta, shape: Shape) -> Chain:
        return (MaskedStage(self.grid(shape), theta["w"], theta["mask"]),)

    def visible(self, theta: Theta, shape: Shape) -> tf.Tensor:
        """`w` with zeros under the mask, whatever a subclass makes of that in `to_dense`."""
        return MaskedStage(self.grid(shape), theta["w"], theta["mask"]).matrix()

    def unpruned(self, theta: Theta, shape: Shape) -> np.ndarray:
        with tracing.eagerly():
            return kept_weights(np.asarray(theta["mask"]), self.grid(shape)).numpy()

    def fan_in(self, theta: Theta, shape: Shape, key: str) -> Number:
        grid, kept = self.grid(shape), masks.count(tf.convert_to_tensor(theta["mask"]))
        return kept / (grid.rows * grid.columns) * shape.inputs

    @property
    def sparsities(self) -> tuple[Sparsity, ...]:
        """One sparsity or schedule, or one a gate."""
        return self.sparsity if isinstance(self.sparsity, tuple) else (self.sparsity,)

    def emptied_on_purpose(self, shape: Shape) -> list[int]:
        """A sparsity is below 1, so one asks for an empty gate by giving that gate nearly 1."""
        aims = [misses.aim(sparsity) for sparsity in self.sparsities]
        return [gate for gate, aim in enumerate(aims) if aim >= 0.99 and aim > min(aims)]

    def freeze(self, theta: Theta, shape: Shape) -> tuple[Structure, Arrays]:
        grid, values = self.grid(shape), arrays({key: theta[key] for key in ("w", "mask")})
        with tracing.eagerly():
            flags = masks.unpack(values["mask"], grid.columns).numpy()
        return BlockSparse.keeping(int(flags.sum()), grid), gather_blocks(values["w"], flags, grid)

    def encode(self, theta: Theta, shape: Shape) -> Arrays:
        """The frozen matrix, beside whatever else the method remembers."""
        structure, frozen = Masked.freeze(self, theta, shape)
        others = {key: value for key, value in theta.items() if key not in ("w", "mask")}
        return structure.encode(frozen, shape) | arrays(others)

    def decode(self, stored: Arrays, shape: Shape) -> Arrays:
        grid = self.grid(shape)
        sparse = BlockSparse(0, grid.block)
        frozen = sparse.decode(stored, shape)
        if frozen["values"].shape != (len(frozen["rows"]), *grid.block):
            raise ValueError(f"The stored weights of {self} do not fit their indices.")
        flags = grid.flags(indices.to_places(frozen["rows"], frozen["starts"], grid))
        with tracing.eagerly():
            own = arrays(
                {"w": sparse.to_dense(frozen, shape), "mask": masks.pack(tf.constant(flags))}
            )
        return {key: (stored | own)[key] for key in self.variables(shape)}

    def scale_owners(self, stored: Arrays, shape: Shape) -> Arrays:
        return BlockSparse(0, self.grid(shape).block).scale_owners(stored, shape)

    def cost(self, theta: Theta, shape: Shape) -> Cost:
        """The cost of the frozen matrix: a mask and the weights under it are training state."""
        structure, frozen = Masked.freeze(self, theta, shape)
        return structure.cost(frozen, shape)
