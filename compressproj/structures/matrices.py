"""A structure with its sizes (`Matrix`), and with its sizes and its values (`Held`)."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.backend import paths
from compressproj.core.checks import one_of
from compressproj.core.shapes import Patch, Shape
from compressproj.core.theta import TensorLike, Theta, cast
from compressproj.structures.base import Pruning, Structure
from compressproj.structures.dense import Dense
from compressproj.structures.parsing import as_structure
from compressproj.structures.stages.base import Chain, Stage, chain_operand
from compressproj.structures.stages.sparse import SparseStage

# One structure for all of a layer's matrices, or one for each by name. Text is parsed.
Structures = Structure | str | Mapping[str, Structure | str]


class Matrix(NamedTuple):
    structure: Structure
    shape: Shape


class Held(NamedTuple):
    """A matrix with its values."""

    structure: Structure
    shape: Shape
    theta: Theta
    source: keras.layers.Layer | keras.Variable = None  # what holds the values, in a model

    @classmethod
    def plain(cls, weight: TensorLike, groups: int = 1, patch: Patch | None = None) -> "Held":
        """The dense matrix of a tensor of rank 2 or more, whose last axis is the outputs."""
        shape = Shape(math.prod(weight.shape[:-1]), weight.shape[-1], groups, patch=patch)
        return cls(Dense(), shape, {"w": np.asarray(weight).reshape(-1, shape.outputs)}, weight)

    @classmethod
    def fitted(
        cls, structure: Structure, matrix: np.ndarray, shape: Shape, unpruned: np.ndarray | None
    ) -> "Held":
        """The best fit to `matrix`. A structure that prunes first drops what is not `unpruned`."""
        if isinstance(structure, Pruning):
            return cls(structure, shape, structure.refit(matrix, shape, unpruned))
        return cls(structure, shape, structure.from_dense(matrix, shape))

    def stages(self) -> Chain:
        return self.structure.stages(self.theta, self.shape)

    def only_stage(self) -> Stage | None:
        """The stage of a chain that has just one."""
        chain = self.stages()
        return chain[0] if len(chain) == 1 else None

    def operand(self) -> kernels.Operand | None:
        """The matrix as one native kernel reads it, if one can and it can be cut into gates."""
        stage = self.only_stage()
        operand = stage.operand() if stage else None
        return operand if operand and operand.has_gates else None

    def loop_operand(self, by_gate: bool) -> kernels.Operand | None:
        """The matrix as the native loop reads it: one stage, a chain, or else in full.

        `by_gate` asks for one that can be cut into gates. The answer is None if the structure's
        product is not one with its matrix, or is its own and so perhaps the faster.
        """
        chain, groups = self.stages(), self.shape.groups
        if not all(stage.LINEAR for stage in chain):
            return None
        operand = chain_operand(chain, groups)
        if operand and (not by_gate or (operand.has_gates and operand.layout.groups == groups)):
            return operand
        if not chain and type(self.structure).product is not Structure.product:
            return None
        return kernels.dense(self.structure.to_dense(self.theta, self.shape), groups)

    def rows(self, ids: tf.Tensor, path: str) -> tf.Tensor:
        """`Structure.lookup` for int32 ids, by the native op where that is the faster."""
        structure = self.structure
        dtype = next(t.dtype for t in self.theta.values() if t.dtype.is_floating)
        if type(structure).lookup is Structure.lookup and dtype == tf.float32:
            stage = self.only_stage()
            if isinstance(stage, SparseStage) and paths.resolve(path, dtype) == "native":
                return kernels.lookup(ids, stage.operand())
        return structure.lookup(self.theta, ids, self.shape)

    def unpruned(self) -> np.ndarray | None:
        """One flag a weight, or None for a structure that does not prune."""
        if isinstance(self.structure, Pruning):
            return self.structure.unpruned(self.theta, self.shape)
        return None

    def frozen(self) -> "Held":
        structure, theta = self.structure.freeze(self.theta, self.shape)
        return Held(structure, self.shape, theta)

    def dense(self) -> np.ndarray:
        values = {key: np.asarray(value) for key, value in self.theta.items()}
        wide = any(value.dtype == np.float64 for value in values.values())
        theta = cast(values, "float64" if wide else "float32")
        return np.asarray(self.structure.to_dense(theta, self.shape))


def arrange(structure: Structures, shapes: Mapping[str, Shape]) -> dict[str, Matrix]:
    """Gives all matrices one structure, or each its own from a dict; the others are dense."""
    given = structure if isinstance(structure, Mapping) else dict.fromkeys(shapes, structure)
    for name in given:
        one_of("matrix", name, shapes)
    return {n: Matrix(as_structure(given.get(n, Dense())), shape) for n, shape in shapes.items()}
