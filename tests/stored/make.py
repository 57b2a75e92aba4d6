"""Writes one small file of each stored format: `python -m tests.stored.make NEW_FOLDER`.

Run it only when a format gains a version. The folders of earlier versions stay as they are.
`bench.json` is from `compressproj bench --case frame`, and `tests/lingvo/test_task.py` says how the
Lingvo checkpoint is made.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np

import compressproj as cp
import recurrent as rc
from experiments.study import checkpoints
from tests.experiments import runs
from tests.helpers import STRUCTURES


def main(folder):
    keras.utils.set_random_seed(0)
    x = y = keras.Input((3, 8))
    half_pruned = cp.Pruned(cp.Polynomial(0.75, end_step=8, frequency=2), score=cp.FirstOrder())
    for structure in [*STRUCTURES, cp.BlockSparse(0.97), half_pruned]:
        y = y + cp.ProjectionLayer(8, structure, activation="tanh")(y)
    for kind in (rc.LSTM, rc.GRU, rc.Elman, rc.MultiplicativeLSTM):
        y = y + kind(8, cp.BlockSparse(0.5), return_sequences=True)(y)
    y = keras.layers.Conv1D(8, 2, padding="causal", name="convolution")(y)
    y = keras.layers.MultiHeadAttention(2, 4, name="attention")(y, y)
    model = cp.compress(
        keras.Model(x, y), dict.fromkeys(["convolution", "attention"], cp.Pruned(0.5))
    )
    cp.update(model, 4)
    folder.mkdir()
    cp.save(model, folder / "model.keras")
    inputs = np.float32(np.random.default_rng(0).normal(size=(2, 3, 8)))
    np.savez(folder / "model.npz", inputs=inputs, outputs=model(inputs))
    layer = cp.ProjectionLayer(8, cp.Pruned(0.5), input_dim=8)
    cp.report(layer, sample=inputs).write(folder)
    for name in ("report.md", "report.html", "report.csv"):
        (folder / name).unlink()
    run_folder(folder / "run")
    in_training(folder)


def in_training(folder):
    """Keras' own file, with an optimizer, a gradient probe, padding and a carried state."""
    keras.utils.set_random_seed(0)
    stack = [
        keras.Input(batch_shape=(2, 3), dtype="int32"),
        keras.layers.Embedding(5, 4, mask_zero=True),
        keras.layers.Conv1D(4, 2, padding="causal"),
        keras.layers.LSTM(4, stateful=True),
    ]
    rigl = cp.Pruned(0.5, regrow=cp.RigL(end_step=9, frequency=2))
    model, ids = cp.compress(keras.Sequential(stack), rigl), np.int32([[1, 2, 0], [3, 0, 4]])
    model.compile(keras.optimizers.Adam(0.1, gradient_accumulation_steps=2), "mse")
    model.fit(ids, np.ones((2, 4)), 2, 6, verbose=0, callbacks=[cp.PruningCallback()])
    model.save(folder / "training.keras")
    moments = np.concatenate([np.ravel(v) for v in model.optimizer.variables])
    np.savez(folder / "training.npz", inputs=ids, outputs=model(ids), optimizer=moments)


RUN = """
data = {text = "text.txt", window = 4, carry_state = true}
model = {hidden = 4, dropout = 0.1}
training = {steps = 6, batch = 2}
arm = [{}, {name = "pruned", structure = "Pruned(OneShot(0.5, 2))"}]
"""


def run_folder(out):
    """A finished run, with a checkpoint that it wrote half-way beside it."""
    save = checkpoints.save

    def keep(file, trainer, progress):
        if progress["step"] == 3:
            save(out / "checkpoint.npz", trainer, progress)

    with tempfile.TemporaryDirectory() as place, mock.patch.object(checkpoints, "save", keep):
        runs.run(runs.write(Path(place), RUN), "--set=checkpoint_seconds=0", "--out", out)
    shutil.rmtree(out / "plots")
    for file in [
        *out.rglob("events.*"),
        *out.glob("*.csv"),
        *out.glob("report.[hm]*"),
        *out.glob(".lock"),
    ]:
        file.unlink()
    (out / "config.toml").write_text(RUN.lstrip())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
