"""No compression."""

import dataclasses

import numpy as np
import tensorflow as tf

from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Draw, Theta, Variable
from compressproj.structures.base import Structure
from compressproj.structures.objective import Objective
from compressproj.structures.stages import DenseStage
from compressproj.structures.stages.base import Chain


@dataclasses.dataclass(frozen=True, repr=False)
class Dense(Structure):
    """This structure stores an ordinary, uncompressed matrix, and serves as the baseline.

    Its one variable is `w`, `[inputs, outputs]`.

    Examples:
        >>> layer = cp.ProjectionLayer(16, cp.Dense(), input_dim=8)
        >>> tuple(layer.theta["kernel/w"].shape)
        (8, 16)
    """

    def variables(self, shape: Shape) -> dict[str, Variable]:
        return {"w": Variable((shape.inputs, shape.outputs))}

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        return tf.convert_to_tensor(theta["w"])

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        return {"w": draw.matrix(shape)}

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        return {"w": matrix}

    def calibrated(self, theta: Arrays, shape: Shape, objective: Objective) -> Arrays:
        return {"w": objective.target}

    def stages(self, theta: Theta, shape: Shape) -> Chain:
        return (DenseStage(theta["w"], shape.groups),)
