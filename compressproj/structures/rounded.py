"""Another structure with int8's rounding in its forward pass, for fine-tuning."""

import dataclasses

import numpy as np
import tensorflow as tf

from compressproj.backend.einsum import Product
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Draw, Number, Theta, Variable, with_role
from compressproj.structures.base import Cost, Pruning, Structure
from compressproj.structures.objective import Objective
from compressproj.structures.stages import DenseStage, PermutationStage, SharedStage
from compressproj.structures.stages.base import Chain, composed
from compressproj.structures.stages.rounding import RoundingStage


@dataclasses.dataclass(frozen=True, repr=False)
class Rounded(Pruning):
    """Has the variables of `structure`, and multiplies as the runtime does in int8.

    The weights are rounded, and with `inputs` so is each row that they multiply.
    """

    structure: Structure
    _: dataclasses.KW_ONLY
    inputs: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.structure, Structure) or isinstance(self.structure, Rounded):
            raise ValueError(f"Rounded takes a structure such as Dense(), got {self.structure!r}.")

    def variables(self, shape: Shape) -> dict[str, Variable]:
        variables = self.structure.variables(shape)
        if with_role("step", variables) or with_role("mask", variables):
            raise ValueError(
                f"{self.structure} has a mask or a schedule, and cannot be rounded; train it "
                "first, and then use cp.with_rounding(model)."
            )
        return variables

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        chain = self._weights(theta, shape)
        dtype = next(
            t.dtype for t in map(tf.convert_to_tensor, theta.values()) if t.dtype.is_floating
        )
        multiply = composed([stage.einsum(transposed=False) for stage in chain])
        return multiply(tf.eye(shape.inputs, dtype=dtype))

    def stages(self, theta: Theta, shape: Shape) -> Chain:
        chain: Chain = ()
        for stage in self._weights(theta, shape):
            if self.inputs and not isinstance(stage, PermutationStage):
                parts = (stage.runs, stage.stride) if isinstance(stage, SharedStage) else ()
                chain += (RoundingStage(stage.sizes[0], *parts),)
            chain += (stage,)
        return chain

    def product(self, theta: Theta, shape: Shape, path: str, transposed: bool = False) -> Product:
        """The dense matrix alone would leave out the rounding of the inputs."""
        return super().product(theta, shape, "einsum" if path == "reference" else path, transposed)

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        return self.structure.init(shape, draw)

    def unpruned(self, theta: Theta, shape: Shape) -> np.ndarray | None:
        inner = self.structure
        return inner.unpruned(theta, shape) if isinstance(inner, Pruning) else None

    def emptied_on_purpose(self, shape: Shape) -> list[int]:
        inner = self.structure
        return inner.emptied_on_purpose(shape) if isinstance(inner, Pruning) else []

    def refit(self, matrix: np.ndarray, shape: Shape, unpruned: np.ndarray | None) -> Arrays:
        if isinstance(self.structure, Pruning):
            return self.structure.refit(matrix, shape, unpruned)
        return self.structure.from_dense(matrix, shape)

    def calibrated(self, theta: Arrays, shape: Shape, objective: Objective) -> Arrays:
        return self.structure.calibrated(theta, shape, objective)

    def fan_in(self, theta: Theta, shape: Shape, key: str) -> Number:
        return self.structure.fan_in(theta, shape, key)

    def encode(self, theta: Theta, shape: Shape) -> Arrays:
        return self.structure.encode(theta, shape)

    def decode(self, stored: Arrays, shape: Shape) -> Arrays:
        return self.structure.decode(stored, shape)

    def scale_owners(self, stored: Arrays, shape: Shape) -> Arrays:
        return self.structure.scale_owners(stored, shape)

    def cost(self, theta: Theta, shape: Shape) -> Cost:
        return self.structure.cost(theta, shape)

    def _weights(self, theta: Theta, shape: Shape) -> Chain:
        """As in an export, a matrix with no stages or with unknown ones is rounded in full."""
        chain = [stage.rounded() for stage in self.structure.stages(theta, shape)]
        if chain and None not in chain:
            return tuple(filter(None, chain))
        return (DenseStage(self.structure.to_dense(theta, shape), shape.groups).rounded(),)
