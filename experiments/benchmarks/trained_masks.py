"""The masks that gradual pruning leaves in a real LSTM. They are far less even than random ones."""

import functools
import pydoc_data.topics

import keras
import numpy as np

import compressproj as cp
import recurrent as rc

_STEPS, _BATCH, _WINDOW = 400, 16, 24


@functools.cache
def of_lstm(units: int, sparsity: float) -> list[np.ndarray]:
    """Flags the weights kept in the two kernels of a model of the bytes of Python's manual."""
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
