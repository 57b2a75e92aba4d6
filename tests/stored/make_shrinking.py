"""Writes what shrinking stores: `python -m tests.stored.make_shrinking NEW_FOLDER`.

Run it only when a format gains a version. The folders of earlier versions stay as they are.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import compressproj_runtime
import keras
import numpy as np

import compressproj as cp
from compressproj.searching.folder import Folder
from tests.compressproj.searching import made_up

OPTIONS = {"max_loss": 0.05, "goal": "size"}


def main(folder):
    keras.utils.set_random_seed(0)
    model, inputs, _ = made_up.task(np.random.default_rng(0))
    inputs = inputs[:40]
    folder.mkdir()
    cp.save(model, folder / "given.keras")
    best = interrupted_search(model, inputs, folder)
    cp.save(best, folder / "int8.keras", quantize="int8")
    outputs = {"given": model, "best": best, "int8": cp.load(folder / "int8.keras")}
    np.savez(folder / "values.npz", inputs=inputs, **{k: m(inputs) for k, m in outputs.items()})
    (folder / "profile.json").write_text(json.dumps(compressproj_runtime.profile()), "utf-8")


def interrupted_search(model, inputs, folder):
    """Stops when the folder holds both a best model and one in training. Returns the best."""
    write = Folder.write

    def write_and_stop(self, state):
        write(self, state)
        if state.best and state.pending and state.pending is not state.best:
            raise KeyboardInterrupt

    evaluate = error_against(inputs, model(inputs))
    with mock.patch.object(Folder, "write", write_and_stop):
        result = cp.shrink(model, inputs, evaluate, minutes=2, folder=folder, **OPTIONS)
    assert "interrupted" in result.reason
    return result.model


def error_against(inputs, wanted):
    return lambda model: np.linalg.norm(model(inputs) - wanted) / np.linalg.norm(wanted)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
