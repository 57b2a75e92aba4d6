"""One update of a mask, which ranks all the weights."""

import numpy as np
import tensorflow as tf

import compressproj as cp
from compressproj.reporting.timing import Traced

from .contenders import Job


def run(width: int) -> Job:
    structure, shape = cp.Pruned(cp.OneShot(0.9, 1), (1, width)), cp.Shape(1024, 4096, 4)
    # Each block has its own whole number, so that no rounding decides which block is kept.
    order = np.random.default_rng(0).permutation(shape.inputs * shape.outputs // width)
    matrix = np.repeat(order, width).reshape(shape.inputs, -1).astype(np.float32)
    theta = {key: tf.Variable(value) for key, value in structure.from_dense(matrix, shape).items()}
    call = Traced(lambda step: [structure.update(theta, step, shape)["mask"]], tf.constant(1))

    def expected() -> list[np.ndarray]:
        scores = np.abs(matrix).reshape(len(matrix), -1, width).mean(-1, np.float64)
        kept = scores >= np.sort(scores, None)[round(0.9 * scores.size)]
        return [np.packbits(kept, 1, "little").view(np.int32)]

    return Job(call, expected, 0.0)
