"""The initial values of a structure's variables, as ops that compute them.

As constants they would be a part of the GraphDef, which cannot exceed 2 GB. The ops are stateless,
so a matrix's variables fit together whenever and wherever each is initialized.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from lingvo.core import cluster_factory, py_utils

from compressproj.compat import tracing
from compressproj.core.shapes import Shape
from compressproj.core.theta import Draw, Tensors, Variable
from compressproj.lingvo.layouts import Layout
from compressproj.pruning import masks
from compressproj.pruning.scores import Score
from compressproj.structures import (
    BlockDiagonal,
    BlockSparse,
    Clustered,
    LowRank,
    Pruned,
    Structure,
)

_LARGEST_CONSTANT = 2**18  # bytes

Ops = Callable[[], tf.Tensor]


def theta(
    structure: Structure,
    shape: Shape,
    layout: Layout,
    init: py_utils.WeightInit,
    name: str,
    seed: int,
) -> Tensors:
    """A random `init` sets the output variance; any other gives the matrix to fit."""
    sizes = list(layout.sizes)

    def dense() -> tf.Tensor:
        pair = py_utils._GenerateStatelessRngSeed(name, seed)
        draw = py_utils._CreateVarInitStateless(
            name, init.method, sizes, sizes[0], pair, init.scale, tf.float32, init.custom_v_init
        )
        weight = draw(sizes, tf.float32) if callable(draw) else draw
        return layout.matrix(tf.cast(weight, tf.float32))

    with tracing.eagerly():
        matrix = dense().numpy()
    rng = np.random.default_rng([seed, py_utils.GenerateSeedFromName(name)])
    draw = _Draw(rng, float(np.sqrt(np.mean(matrix**2))), matrix.copy, dense, [(matrix, dense)])
    if init.method.startswith(("constant", "custom", "category", "uniform_positive")):
        with tracing.eagerly():
            arrays = structure.from_dense(draw.matrix(shape), shape)
        return {key: draw.as_ops(array) for key, array in arrays.items()}
    return _drawn(structure, shape, draw)


@dataclasses.dataclass(frozen=True)
class _Draw(Draw):
    """Remembers the ops that give each array which it hands to a structure."""

    matrix_ops: Ops = None  # type: ignore[assignment]
    drawn: list[tuple[np.ndarray, Ops]] = dataclasses.field(default_factory=list)

    def uniform(self, sizes: tuple[int, ...], limit: float = 1.0) -> Ops:
        seed = self.rng.integers(2**31, size=2, dtype=np.int32)
        return lambda: tf.random.stateless_uniform(sizes, seed, -limit, limit)

    def variable_ops(self, variable: Variable) -> Ops:
        return self.uniform(variable.shape, self.limit(variable))

    def variable(self, variable: Variable) -> np.ndarray:
        ops = self.variable_ops(variable)
        self.drawn.append((ops().numpy(), ops))
        return self.drawn[-1][0].copy()

    def as_ops(self, array: np.ndarray) -> tf.Tensor:
        """What NumPy computed comes from Python, if it is large and the graph runs here."""
        array = np.asarray(array)
        if tf.executing_eagerly() or array.nbytes <= _LARGEST_CONSTANT:
            return tf.constant(array)
        if ops := next((ops for drawn, ops in self.drawn if np.array_equal(drawn, array)), None):
            return ops()
        if array.min() == array.max():
            return tf.fill(array.shape, array.flat[0])
        worker = cluster_factory.Current().params.worker.name
        if tracing.exporting() or worker not in ("/job:local", "/job:localhost"):
            return tf.constant(array)
        return tf.ensure_shape(tf.numpy_function(array.copy, [], array.dtype), array.shape)


def _drawn(structure: Structure, shape: Shape, draw: _Draw) -> Tensors:
    """`Structure.init`. Where that computes large arrays in NumPy, ops do the like."""
    if (in_ops := _IN_OPS.get(type(structure))) and (theta := in_ops(structure, shape, draw)):
        return theta
    with tracing.eagerly():
        arrays = structure.init(shape, draw)
    return {key: draw.as_ops(array) for key, array in arrays.items()}


def _pruned(structure: Pruned, shape: Shape, draw: _Draw) -> Tensors | None:
    score, grid, matrix = structure.score, structure.grid(shape), draw.matrix_ops()
    if type(score).start.__module__ != Score.__module__:  # A user's may depend on the weights.
        return None
    copies = ["w", *score.EARLIER, *(["early"] if structure.rewind_to is not None else [])]
    theta = {key: tf.zeros(v.shape, v.dtype) for key, v in structure.variables(shape).items()}
    theta |= {key: draw.as_ops(array) for key, array in score.start(draw.matrix(shape)).items()}
    theta |= {"w": matrix, "mask": masks.pack(tf.ones([grid.rows, grid.columns], tf.bool))}
    if structure.budget == "uniform":
        theta["mask"] = structure.update(theta, 0, shape)["mask"]
    w = structure.visible(theta, shape)
    return theta | dict.fromkeys(copies, w * tf.math.divide_no_nan(tf.norm(matrix), tf.norm(w)))


def _block_sparse(structure: BlockSparse, shape: Shape, draw: _Draw) -> Tensors | None:
    if structure.pattern != "random":
        return None
    grid, values = structure.grid(shape), structure.variables(shape)["values"]
    each, extra = divmod(values.shape[0], grid.columns)
    counts = each + tf.cast(tf.argsort(draw.uniform((grid.columns,))()) < extra, tf.int64)
    chosen = tf.math.top_k(draw.uniform((grid.columns, grid.rows))(), each + bool(extra)).indices
    taken = tf.sequence_mask(counts, each + bool(extra))
    return {
        "values": draw.variable_ops(values)(),
        "rows": tf.boolean_mask(tf.sort(tf.where(taken, chosen, grid.rows)), taken),
        "starts": tf.pad(tf.cumsum(counts), [(1, 0)]),
    }


def _clustered(structure: Clustered, shape: Shape, draw: _Draw) -> Tensors:
    """Random codes, for a codebook that has the mean and the variance of the weights."""
    variables, size = structure.variables(shape), structure.num_clusters
    sparse = BlockSparse(structure.sparsity, (1, structure.width))
    theta = _drawn(sparse, shape, draw) if structure.sparsity else {}
    codebook = draw.uniform(variables["codebook"].shape)()
    codebook -= tf.reduce_mean(codebook, 0)
    stddev = draw.stddev * math.sqrt(1 / (1 - structure.sparsity))
    seed = draw.rng.integers(2**31, size=2, dtype=np.int32)
    theta["codebook"] = codebook * stddev / tf.math.reduce_std(codebook)
    theta["codes"] = tf.random.stateless_uniform(variables["codes"].shape, seed, 0, size, tf.int32)
    theta["scales"] = tf.ones([shape.outputs])
    return {key: theta[key] for key in variables}


def _low_rank(structure: LowRank, shape: Shape, draw: _Draw) -> Tensors | None:
    """The factors count for nothing until α first falls, and are fitted then."""
    if not structure.hand_over:
        return None
    dense = {"w": draw.matrix_ops(), "alpha": tf.constant(1.0), "step": tf.constant(0)}
    return _drawn(LowRank(structure.rank), shape, draw) | dense


def _block_diagonal(structure: BlockDiagonal, shape: Shape, draw: _Draw) -> Tensors | None:
    if structure.method != "mask":
        return None
    looped = BlockDiagonal(structure.num_blocks)
    blocks = draw.variable_ops(looped.variables(shape)["c_matrix"])()
    both = {"c_matrix": blocks, "c_mask": tf.ones_like(blocks)}
    return {key: looped.to_dense({"c_matrix": value}, shape) for key, value in both.items()}


# A subclass of these may have other variables, so it is not looked up by its base.
_IN_OPS: dict[type, Callable[[Any, Shape, _Draw], Tensors | None]] = {
    Pruned: _pruned,
    BlockSparse: _block_sparse,
    Clustered: _clustered,
    LowRank: _low_rank,
    BlockDiagonal: _block_diagonal,
}
