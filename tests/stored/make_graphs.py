"""Writes small graphs that hold every native op: `python -m tests.stored.make_graphs NEW_FOLDER`.

Run it only when an op's signature changes. The folders of earlier versions stay as they are. Each
is written by the version that it is named after, on a processor with AVX-512.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj import kernels


def main(folder: Path) -> None:
    """The two loops differ in their cell, their activation, their direction and their axes."""
    keras.utils.set_random_seed(0)
    lstm = rc.LSTMCell(4, 6, cp.BlockSparse(0.5), projection=4)
    gru, rng = kernels.Gates("reset-first gru", "sigmoid"), np.random.default_rng(0)
    theta = {name: np.asarray(value) for name, value in lstm.init().items()}
    x, w = (np.float32(rng.normal(0, 2, shape)) for shape in [(3, 2, 4), (4, 12)])

    def losses(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
        y, _ = rc.unroll(lstm, tf.nest.map_structure(tf.constant, theta), x, path="native")
        arguments = tf.tile(y, [1, 1, 3]), tf.zeros(12), (tf.ones([3, 4]),), kernels.dense(w, 3)
        y, _ = kernels.loop(gru, *arguments, reverse=True, time_major=False)
        return kernels.cross_entropy(tf.ones([3, 2], tf.int32), y)

    def gradients(x: tf.Tensor, w: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            result = losses(x, w)
        return tape.gradient(result, [x, w])

    module, given = tf.Module(), (tf.constant(x), tf.constant(w))
    for function in losses, gradients:  # A trace made during the saving would hold stock ops.
        traced = tf.function(function, autograph=False).get_concrete_function(*given)
        setattr(module, function.__name__, traced)
    tf.saved_model.save(module, str(folder / "saved_model"), signatures={})
    dx, dw = gradients(*given)
    np.savez(folder / "values.npz", x=x, w=w, losses=losses(*given), dx=dx, dw=dw)

    with tf.Graph().as_default() as graph:  # Lingvo's inference graphs are of this kind.
        fed = tf.compat.v1.placeholder(tf.float32, x.shape, "x")
        tf.identity(losses(fed, tf.constant(w)), "losses")
    (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
