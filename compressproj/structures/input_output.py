"""Input and output compression: Lingvo's compression option 9."""

import dataclasses

import numpy as np
import tensorflow as tf

from compressproj.core.checks import whole_number
from compressproj.core.shapes import Shape, require_divisible
from compressproj.core.theta import Arrays, Draw, Theta, Variable
from compressproj.structures.base import Structure
from compressproj.structures.factored import Factored
from compressproj.structures.stages import DenseStage, SharedStage
from compressproj.structures.stages.base import Chain

_FITTING_ROUNDS = 8


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class InputOutput(Structure):
    """This structure shrinks the inputs, multiplies by a smaller matrix, and widens the result.

    The matrix is `W = (I ⊗ B) C (I ⊗ D)`, where ⊗ is the Kronecker product. B (`b_matrix`) shrinks
    each run of `input_block` inputs, and C (`c_matrix`) maps the result. D (`d_matrix`) widens each
    run of that to `output_block` outputs. C is `[inputs / input_factor, outputs / output_factor]`,
    and all the gates of a cell share B and D. This is Lingvo's compression option 9.

    Args:
        input_block: The number of inputs in each run that B shrinks, or None to leave B out.
        input_factor: The factor by which B shrinks a run.
        output_block: The number of outputs in each run that D gives, or None to leave D out.
        output_factor: The factor by which D widens a run.

    Raises:
        ValueError: If a number is not positive and whole, or a factor above 1 has no block that it
            divides. Building a layer raises it if `input_block` does not divide the inputs, or
            `output_block` the outputs of each gate.

    Examples:
        >>> structure = cp.InputOutput(input_block=8, input_factor=2)
        >>> {name: v.shape for name, v in structure.variables(cp.Shape(32, 64)).items()}
        {'c_matrix': (16, 64), 'b_matrix': (8, 4)}
    """

    input_block: int | None = None
    input_factor: int = 1
    output_block: int | None = None
    output_factor: int = 1

    def __post_init__(self) -> None:
        for side in ("input", "output"):
            factor = whole_number(f"{side}_factor", getattr(self, f"{side}_factor"))
            block = getattr(self, f"{side}_block")
            if block is not None:
                block = whole_number(f"{side}_block", block)
            if (block or 1) % factor:
                raise ValueError(
                    f"{side}_factor={factor} needs an {side}_block that it divides, got {block}; "
                    f"use for example {side}_block={8 * factor}."
                )
            self._set(**{f"{side}_block": block, f"{side}_factor": factor})

    def variables(self, shape: Shape) -> dict[str, Variable]:
        inputs, outputs = shape.inputs // self.input_factor, shape.outputs // self.output_factor
        variables = {"c_matrix": Variable((inputs, outputs), scale=self.input_factor**0.5)}
        if block := self.input_block:
            require_divisible(self, shape, [shape.inputs], block, "input_block")
            narrow = block // self.input_factor
            variables["b_matrix"] = Variable((block, narrow), power=0)
        if block := self.output_block:
            require_divisible(self, shape, [shape.units], block, "output_block")
            narrow = block // self.output_factor
            variables["d_matrix"] = Variable((narrow, block), power=0)
        return variables

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        matrix = tf.convert_to_tensor(theta["c_matrix"])
        if self.input_block:
            runs = tf.reshape(matrix, [shape.inputs // self.input_block, -1, matrix.shape[1]])
            matrix = tf.einsum("ip,rpo->rio", tf.convert_to_tensor(theta["b_matrix"]), runs)
        if self.output_block:
            runs = tf.reshape(matrix, [-1, self.output_block // self.output_factor])
            matrix = tf.matmul(runs, theta["d_matrix"])
        return tf.reshape(matrix, [shape.inputs, shape.outputs])

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        """B and D are orthogonal: a random draw of so few entries would miss the variance."""
        theta = super().init(shape, draw)
        if self.input_block:
            theta["b_matrix"] = np.linalg.qr(theta["b_matrix"])[0]
        if self.output_block:
            theta["d_matrix"] = np.linalg.qr(theta["d_matrix"].T)[0].T * self.output_factor**0.5
        return theta

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        """A Tucker decomposition, by alternating the best B for D and the best D for B."""
        height, width = self.input_block or 1, self.output_block or 1
        tiles = matrix.astype(np.float64).reshape(shape.inputs // height, height, -1, width)
        d = np.eye(width)
        for _ in range(_FITTING_ROUNDS if height > 1 and width > 1 else 1):
            b = _principal_axes(np.moveaxis(tiles @ d, 1, -1), height // self.input_factor)
            shrunk = np.einsum("rico,ip->rpco", tiles, b, optimize=True)
            d = _principal_axes(shrunk, width // self.output_factor)
        fitted = {"b_matrix": b, "c_matrix": shrunk @ d, "d_matrix": d.T}
        return {
            name: fitted[name].reshape(variable.shape).astype(matrix.dtype)
            for name, variable in self.variables(shape).items()
        }

    def stages(self, theta: Theta, shape: Shape) -> Chain:
        chain: Chain = (DenseStage(theta["c_matrix"]),)
        if self.input_block:
            chain = (SharedStage(theta["b_matrix"], shape.inputs // self.input_block), *chain)
        if self.output_block:
            chain = (*chain, SharedStage(theta["d_matrix"], shape.outputs // self.output_block))
        return chain

    def compact(self, theta: Arrays, shape: Shape) -> Factored:
        b, d = (theta.get(name, np.ones((1, 1))) for name in ("b_matrix", "d_matrix"))
        c = theta["c_matrix"].reshape(shape.inputs // len(b), b.shape[1], -1, len(d))
        return Factored("ap,jpiq,qu->ja,iu", b, c, d)


def _principal_axes(vectors: np.ndarray, count: int) -> np.ndarray:
    """Orthonormal columns that span the most of the vectors along the last axis."""
    rows = vectors.reshape(-1, vectors.shape[-1])
    return np.linalg.eigh(rows.T @ rows)[1][:, ::-1][:, :count]
