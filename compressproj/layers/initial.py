"""Carries a Keras initializer over to a structure."""

import contextlib
import contextvars
import math
from collections.abc import Iterator

import keras
import numpy as np

from compressproj.compat import tracing
from compressproj.core.checks import check_stored
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Draw
from compressproj.structures.matrices import Matrix

_skipping = contextvars.ContextVar("skipping", default=False)


@contextlib.contextmanager
def skipped() -> Iterator[None]:
    """Layers built inside start as zeros, for a caller that is about to set their weights."""
    token = _skipping.set(True)
    try:
        yield
    finally:
        _skipping.reset(token)


def initial_theta(matrix: Matrix, initializer: keras.Initializer, dtype: str) -> Arrays:
    """A random initializer sets the output variance; any other gives the matrix to fit."""
    structure, shape = matrix
    if _skipping.get():
        return {key: np.zeros(v.shape, v.dtype) for key, v in structure.variables(shape).items()}

    def draw(*sizes: int) -> np.ndarray:
        return np.asarray(initializer(sizes, dtype="float64" if dtype == "float64" else "float32"))

    with tracing.eagerly():
        stddev = _stddev(initializer, shape)
        if stddev is None:
            check_stored(shape.inputs * shape.outputs, shape)  # It is drawn in full, and fitted.
            return structure.from_dense(draw(shape.inputs, shape.outputs), shape)
        # Seeding from a small draw follows the initializer's seed, and Keras' global one.
        rng = np.random.default_rng(np.frombuffer(draw(2, 2).tobytes(), np.uint32))
        return structure.init(shape, Draw(rng, stddev, lambda: draw(shape.inputs, shape.outputs)))


def _stddev(initializer: keras.Initializer, shape: Shape) -> float | None:
    """The deviation of a zero-mean random initializer, found without drawing a dense matrix."""
    kinds = keras.initializers
    if isinstance(initializer, kinds.VarianceScaling):
        fans = {"fan_in": shape.inputs, "fan_out": shape.outputs}
        fan = fans.get(initializer.mode, (shape.inputs + shape.outputs) / 2)
        return math.sqrt(initializer.scale / fan)
    if isinstance(initializer, kinds.Orthogonal):
        return abs(initializer.gain) / math.sqrt(max(shape.inputs, shape.outputs))
    if isinstance(initializer, kinds.RandomUniform) and initializer.minval == -initializer.maxval:
        return initializer.maxval / math.sqrt(3)
    if isinstance(initializer, kinds.RandomNormal) and initializer.mean == 0:
        return initializer.stddev
    if isinstance(initializer, kinds.TruncatedNormal) and initializer.mean == 0:
        return 0.87962566 * initializer.stddev  # A normal cut at two deviations.
    return None
