"""Writes a model that `from_tfmot` converted, with a layer from each file of the importer's layers.

It was run when those layers were in `compressproj.converting.legacy`, which the file names:
`python -m tests.stored.make_tf_keras NEW_FOLDER`.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras
from tf_keras import layers

import compressproj as cp


def build():
    ids = tf_keras.Input((4,), dtype="int32")
    h = layers.Embedding(5, 2, mask_zero=True)(ids)
    h = layers.Add()([h, layers.MultiHeadAttention(1, 2)(h, h)])
    h = layers.Attention()([h, layers.TimeDistributed(layers.Dense(2, tf.math.sin))(h)])
    h = layers.SimpleRNN(2, time_major=True)(tf.transpose(h, (1, 0, 2)))
    h = layers.LocallyConnected1D(2, 2, activation="hard_sigmoid")(layers.RepeatVector(4)(h))
    shared = layers.Dense(2)
    inner = tf_keras.Sequential([tf_keras.Input((3, 2)), shared])
    return tf_keras.Model(ids, inner(shared(h)))


def main(folder):
    tf_keras.utils.set_random_seed(0)
    old, inputs = build(), np.int32([[1, 2, 3, 4], [4, 2, 0, 0]])
    folder.mkdir()
    cp.save(cp.from_tfmot(old), folder / "model.keras")
    np.savez(folder / "model.npz", inputs=inputs, outputs=old(inputs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
