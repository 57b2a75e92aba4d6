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
    gru = rc.GRUCell(4, 5, cp.Pruned(0.5), activation="sigmoid", reset_after=False)
    first, second = lstm.init(), gru.init()

    def losses(x: tf.Tensor) -> tf.Tensor:
        y, _ = rc.unroll(lstm, first, x, path="native")
        y, _ = rc.unroll(gru, second, y, reverse=True, time_major=False, path="native")
        return kernels.cross_entropy(tf.ones([3, 2], tf.int32), y)

    def gradients(x: tf.Tensor) -> list[tf.Tensor]:
        sources = [x, second["recurrent_kernel/w"]]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            total = losses(x)
        return tape.gradient(total, sources)

    x = tf.constant(np.random.default_rng(0).normal(0, 3, (3, 2, 4)), tf.float32)
    signature = [tf.TensorSpec(x.shape, name="x")]
    module = tf.Module()
    for function in losses, gradients:  # A trace made during the saving would hold stock ops.
        traced = tf.function(function, signature, autograph=False).get_concrete_function()
        setattr(module, function.__name__, traced)
    tf.saved_model.save(module, str(folder / "saved_model"), signatures={})
    dx, dw = gradients(x)
    np.savez(folder / "values.npz", x=x, losses=losses(x), dx=dx, dw=dw)

    with tf.Graph().as_default() as graph:  # Lingvo's inference graphs are of this kind.
        first, second = (
            {name: tf.constant(value.numpy()) for name, value in theta.items()}
            for theta in (first, second)
        )
        tf.identity(losses(tf.compat.v1.placeholder(tf.float32, x.shape, "x")), "losses")
    (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
