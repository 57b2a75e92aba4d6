"""Wrote runtime/tests/stored: `python -m tests.stored.make_runtime`. It replaces no file there.

Beside each model is a file of float32: an input of 3 sequences of 12 steps, and then each output
as Keras computed it. The runtime's own tests read those, and need no Python.
"""

import keras
import numpy as np
from keras import layers, ops

import compressproj as cp
import recurrent as rc
from compressproj.layers.attention import Attend
from tests.compressproj.export.program import models, speech
from tests.helpers import ROOT

FOLDER = ROOT / "runtime" / "tests" / "stored"
STEPS = 12


def streaming(x):
    names = ["our options", "masked cells", "causal convolutions", "pooling", "a user's layers"]
    real, imaginary = ops.rfft(x, 20)
    spectrum = ops.softmax(ops.irfft((real, imaginary * real)))
    stock = [layers.LSTM(19, return_sequences=True)(x), layers.LayerNormalization()(x)]
    return [*keras.tree.flatten([models.ALL[name](x) for name in names]), spectrum, *stock]


def whole(x):
    return keras.tree.flatten([make(x) for make in models.LOOKING_AHEAD.values()])


def structures(x):
    table = layers.ReversibleEmbedding(24, 16, name="table")
    y = layers.Dense(16)(table(ops.argmax(x, -1)))
    each = [cp.BlockDiagonal(2), cp.Pruned(0.9), cp.Pruned(0.7, (3, 16)), cp.Monarch(2)]
    each += [cp.Clustered(5, sparsity=0.8, width=2), cp.Clustered(4), cp.LowRank(3)]
    each += [cp.InputOutput(input_block=8, input_factor=2), cp.Pruned(0.8, (1, 4))]
    for structure in each:
        y = y + rc.GRU(16, structure, return_sequences=True)(y)
    return table(y, reverse=True)


def int8(x):
    """Each product reads exact numbers, so no processor can round an input the other way."""
    wide = ops.concatenate([x, -ops.abs(x), ops.relu(x) * 0.375, x * 0.25] * 2, -1)
    each = [cp.Dense(), cp.Pruned(0.7, (4, 16)), cp.Pruned(0.8, (1, 16)), cp.Pruned(0.9)]
    each += [cp.BlockDiagonal(2), cp.Clustered(5, sparsity=0.8, width=2), cp.Clustered(4)]
    table = layers.ReversibleEmbedding(20, 48, name="table")
    products = [cp.ProjectionLayer(20, structure)(wide) for structure in each]
    return [*products, table(ops.argmax(x, -1))]


def scaled(x):
    codes = cp.Clustered(16, scaled=True)
    return rc.GRU(16, codes, return_sequences=True)(cp.ProjectionLayer(24, codes)(x))


def quick(x):
    """Cells in int8. They are made small, since a processor may round a state the other way."""
    cells = rc.LSTM(24, cp.Clustered(16, scaled=True)), rc.GRU(24, cp.Pruned(0.5, (4, 8)))
    return [cell(x) / 32 for cell in cells]


def attention(x):
    def causal(layer, y):
        return layer(y, y, use_causal_mask=True)

    q, k, v = (layers.Reshape((-1, n, 20))(layers.Dense(n * 20)(x)) for n in (4, 2, 2))
    tables = {"first_distance": 1, "distances": 3, "relative_keys": True, "relative_bias": True}
    relative = Attend(before=17, after=0, cap=3.0, **tables)
    return [
        causal(
            layers.MultiHeadAttention(2, 5, 3, sliding_window=4), x + cp.Sinusoids([1, 0.3, 0.1])(x)
        ),
        relative(cp.Rotary()(q), cp.Rotary()(k), v, x[:, :, 0] > 0),
        layers.DepthwiseConv1D(3, dilation_rate=2)(layers.ZeroPadding1D((4, 0))(ops.gelu(x))),
        ops.cumsum(x, 1),
    ]


def frames(x):
    """It takes a multiple of 2 steps."""
    grid = layers.Reshape((-1, 9, 4))(layers.Dense(36)(x))
    made = [make(grid) for make in (speech.convolutions, speech.in_each_frame, speech.over_time)]
    halved = layers.Conv1D(3, 4, 2, "causal")(x)
    doubled = layers.Cropping1D((0, 3))(layers.Conv1DTranspose(2, 7, 4)(halved))
    return [*keras.tree.flatten(made), *speech.with_states(grid), halved, doubled]


def write(make, **options):
    if (path := FOLDER / f"{make.__name__}.cprt").exists():
        return
    keras.utils.set_random_seed(0)
    x = keras.Input((None, models.WIDTH))
    model = models.shaken(keras.Model(x, make(x)))
    if make is structures:
        model = cp.compress(model, {"table": cp.Pruned(0.8, (1, 4))})
    if make is int8:
        rows = np.random.default_rng(0).integers(-127, 128, (20, 48))
        rows[:, 0] = 127
        model.get_layer("table").set_weights([rows / 2.0 ** np.arange(4, 9).repeat(4)[:, None]])
    if options:
        model = cp.with_rounding(model)
    cp.export(model, path, "runtime", **options)
    given = models.padded(np.random.default_rng(0), STEPS)
    arrays = [given, *keras.tree.flatten(model(given))]
    np.concatenate([np.ravel(a) for a in arrays], dtype="<f4").tofile(path.with_suffix(".f32"))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for make in (streaming, whole, structures, attention, frames, scaled):
        write(make)
    for make in (int8, quick):
        write(make, quantize="int8", tolerance=np.inf)
    if not (FOLDER / "halving.cprt").exists():  # runtime/tests/check_example.py runs this one.
        sound = keras.Input((None, 8))
        cp.export(keras.Model(sound, sound / 2), FOLDER / "halving.cprt", "runtime")
