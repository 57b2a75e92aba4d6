"""Pruning masks: the time of one update, and the masks that training leaves in a real LSTM."""

import functools
import pydoc_data.topics

import keras
import numpy as np
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj.reporting.timing import Traced

from .contenders import Job

_STEPS, _BATCH, _WINDOW = 400, 16, 24


def update(width: int) -> Job:
    """One update of a mask, which ranks all the weights."""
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


@functools.cache
def trained(units: int, sparsity: float) -> list[np.ndarray]:
    """The masks of an LSTM that has learnt Python's manual. They are far less even than random."""
    keras.utils.set_random_seed(0)
    text = np.frombuffer("".join(pydoc_data.topics.topics.values()).encode(), np.uint8)
    starts = np.random.default_rng(0).integers(len(text) - _WINDOW, size=(_STEPS * _BATCH, 1))
    windows = text[starts + np.arange(_WINDOW + 1)].astype(np.int32)
    schedule = cp.Polynomial(sparsity, begin_step=_STEPS // 2, end_step=_STEPS - 20, frequency=20)
    lstm = rc.LSTM(units, cp.Pruned(schedule), return_sequences=True)
    ids = keras.Input((_WINDOW,), dtype="int32")
    model = keras.Sequential(
        [ids, keras.layers.Embedding(256, units), lstm, keras.layers.Dense(256)]
    )
    model.compile(keras.optimizers.Adam(0.005), keras.losses.SparseCategoricalCrossentropy(True))
    model.fit(windows[:, :-1], windows[:, 1:], _BATCH, callbacks=[cp.PruningCallback()], verbose=0)
    return [np.asarray(kernel) != 0 for kernel in lstm.to_dense()[:2]]
