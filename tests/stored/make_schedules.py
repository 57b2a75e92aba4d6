"""Writes files that leave out `frequency` and hold int32 variables, as version 0.2 did.

It was run with that version: `python -m tests.stored.make_schedules NEW_FOLDER`.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from experiments.study import checkpoints
from experiments.study import folder as layout
from tests.experiments import runs

RUN = """\
data = {text = "text.txt", window = 4}
model = {hidden = 4}
training = {steps = 8, batch = 2}
arm = [{train = false}, {structure = "Pruned(Polynomial(0.75, end_step=75%))"}]
"""


def build():
    ramp = cp.Polynomial(0.8, end_step=90)
    structures = [
        cp.Pruned(ramp, score=cp.AccumulatedGradient()),
        cp.Pruned(cp.Window(ramp, begin_step=5), score=cp.Random()),
        cp.Pruned(0.5, regrow=cp.SET(end_step=90)),
        cp.LowRank(2, hand_over=cp.HandOver(end_step=90)),
        cp.Clustered(4, sparsity=0.5),
        cp.BlockDiagonal(2, method="mask"),
    ]
    x = y = keras.Input((3, 4))
    for index, structure in enumerate(structures):
        y = y + cp.ProjectionLayer(4, structure, name=f"p{index}")(y)
    y = rc.GRU(32, {"kernel": cp.Pruned(ramp), "recurrent_kernel": cp.BlockSparse(0.99)})(y)
    y = keras.layers.Reshape((8, 4))(y)
    y = keras.layers.MultiHeadAttention(1, 4, name="attention")(y, y)
    return cp.compress(keras.Model(x, y), {"attention": cp.Pruned(ramp)})


def main(folder):
    keras.utils.set_random_seed(0)
    model = build()
    cp.update(model, 95, optimizer=keras.optimizers.SGD())
    folder.mkdir()
    cp.save(model, folder / "model.keras")
    tf.train.Checkpoint(model=model).write(str(folder / "objects"))
    inputs = np.float32(np.random.default_rng(0).normal(size=(2, 3, 4)))
    np.savez(folder / "model.npz", inputs=inputs, outputs=model(inputs))
    with tempfile.TemporaryDirectory() as place:
        interrupted_run(Path(place), folder)


def interrupted_run(place, folder):
    """The run as it stood after three steps, and the model that it went on to."""
    save = checkpoints.save

    def keep(file, trainer, progress):
        save(file, trainer, progress)
        if progress["step"] == 3:
            shutil.copytree(place / "out", folder / "run", ignore=shutil.ignore_patterns("events*"))

    with mock.patch.object(checkpoints, "save", keep):
        runs.run(runs.write(place, RUN), "--set=checkpoint_seconds=0", "--out", place / "out")
    (folder / "run/.lock").unlink()
    shutil.copy(next(place.rglob(layout.MODEL)), folder / "finished.keras")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
