"""Small models that hold, between them, all that a program can. Each is given a sequence `x`."""

import keras
import numpy as np
from keras import layers, ops

import compressproj as cp
import recurrent as rc

WIDTH, IDS = 6, 11
SEQUENCES = {"return_sequences": True}


class InstantNorm(layers.Layer):
    """A user's layer, with weights of its own."""

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], name="gain")
        self.mixing = self.add_weight(shape=(shape[-1], 4), name="mixing")

    def call(self, x):
        centred = x - ops.mean(x, -1, keepdims=True)
        spread = ops.sqrt(ops.mean(ops.square(centred), -1, keepdims=True) + 1e-3)
        return ops.matmul(centred / spread * self.gain, self.mixing)


def chain(*steps):
    def apply(x):
        for step in steps:
            x = step(x)
        return x

    return apply


def masked(x):
    return layers.Masking()(x)


def activations(x):
    names = "celu elu exponential gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu"
    names += " log_sigmoid log_softmax mish relu relu6 selu sigmoid silu soft_shrink softmax"
    names += " softplus softsign sparse_plus sparse_sigmoid squareplus tanh tanh_shrink"
    stock = [
        layers.ELU(0.7),
        layers.LeakyReLU(0.2),
        layers.PReLU(shared_axes=[1]),
        layers.Softmax(),
    ]
    stock += [layers.ReLU(1.5, 0.1, 0.3), layers.ReLU(negative_slope=0.4)]
    stock += [layers.Activation(name) for name in names.split()]
    return [*(f(3 * x) for f in stock), ops.gelu(x), ops.threshold(x, 0.2, -1), ops.celu(x, 2.0)]


def arithmetic(x):
    a, b = ops.split(x, 2, -1)
    positive = ops.abs(a) + 0.5
    return [
        *(
            a + b,
            1 - a,
            a / positive,
            2 / positive,
            positive**b,
            a**2,
            -a,
            a * np.float32([1, 2, 3]),
        ),
        *(f(positive) for f in (ops.log, ops.log1p, ops.log2, ops.log10, ops.sqrt, ops.rsqrt)),
        *(f(3 * a) for f in (ops.sin, ops.cos, ops.erf, ops.floor, ops.ceil, ops.round, ops.sign)),
        *(f(a, b) for f in (ops.maximum, ops.minimum, ops.arctan2, ops.less, ops.greater_equal)),
        ops.where(ops.logical_and(a > 0, ops.logical_not(b > 0)), a, b),
        ops.where(ops.logical_or(a == 0, b > 1), 2.0, b),
        *(ops.clip(a, -0.5, 0.25), ops.expm1(a), ops.ones_like(a), ops.cast(4 * a, "int32")),
        a * b[..., :1],
    ]


def statistics(x):
    grid = layers.Reshape((-1, 2, 3))(x)
    functions = (ops.sum, ops.mean, ops.max, ops.min, ops.var, ops.std, ops.logsumexp)
    return [
        *(f(grid, axis) for f in functions for axis in (2, -1, (2, 3))),
        *(ops.argmax(grid, 2), ops.argmin(x, -1), ops.any(x > 1, -1), ops.all(x > -1, -1)),
        *(ops.softmax(grid, 2), layers.LayerNormalization(2)(grid), layers.UnitNormalization()(x)),
    ]


def rearranging(x):
    grid = layers.Reshape((-1, 2, 3))(x)
    return [
        *(x[..., 1:4], x[:, :, ::-2], x[..., 2], grid[..., None, 1:], ops.flip(x, -1)),
        *(ops.transpose(grid, (0, 1, 3, 2)), ops.stack([x, 2 * x], -1), ops.roll(x, 2, -1)),
        *(ops.pad(x, [(0, 0), (0, 0), (1, 2)]), ops.repeat(x, 2, -1), ops.take(x, [4, 0], -1)),
        *(layers.Concatenate()([x, x[..., :2]]), ops.concatenate([grid, grid[..., :1]], -1)),
    ]


def merges(x):
    first, second = masked(x), masked(ops.relu(x[..., :1]) * x)
    kinds = (layers.Add, layers.Average, layers.Maximum, layers.Minimum, layers.Multiply)
    merged = [kind()([first, second]) for kind in (*kinds, layers.Subtract, layers.Concatenate)]
    merged += [layers.Multiply()([first, x]), layers.Concatenate()([first, x])]
    return [layers.SimpleRNN(2, **SEQUENCES)(y) for y in merged]


def spectra(x):
    results = []
    for length in (1, 2, 6, 7, 30, 97, 512):
        real, imaginary = ops.rfft(x, length)
        results += [real, imaginary + real, ops.irfft((real + 1, 2 * imaginary + 1), length)]
    return [*results, ops.irfft(ops.rfft(x))]


def encoder_decoder(x):
    _, *state = layers.LSTM(5, return_state=True)(masked(x))
    return layers.LSTM(5, return_state=True, **SEQUENCES)(masked(x[:, 1:]), initial_state=state)


def attention_pooling(x):
    weights = ops.softmax(layers.Dense(1)(x), axis=1)
    return [ops.sum(weights * x, 1), x - ops.mean(x, 1, keepdims=True)]


def tied(x):
    table = layers.ReversibleEmbedding(IDS, 4)
    return table(layers.GRU(4, **SEQUENCES)(table(ops.argmax(x, -1))), reverse=True)


def adapted(x):
    return cp.ProjectionLayer(4, cp.Pruned(0.5), lora_rank=2)(x)


def time_distributed(x):
    inner = keras.Sequential([layers.Reshape((2, 3)), layers.Dense(2, "relu"), layers.Flatten()])
    return [layers.TimeDistributed(inner)(x), layers.TimeDistributed(layers.Dense(3))(x)]


def conv(*arguments, **options):
    return lambda x: layers.Conv1D(*arguments, **options)(x)


def each(*makers):
    return lambda x: [make(x) for make in makers]


STREAMING = {
    "activations": activations,
    "arithmetic": arithmetic,
    "statistics": statistics,
    "rearranging": rearranging,
    "merges": merges,
    "spectra": spectra,
    "tied": tied,
    "adapted": adapted,
    "time distributed": time_distributed,
    "a user's layers": lambda x: layers.Lambda(lambda y: y * ops.sigmoid(y))(InstantNorm()(x)),
    "normalisations": lambda x: [
        chain(layers.Dense(7), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.5))(x),
        *(layers.BatchNormalization()(x), layers.LayerNormalization()(x)),
        *(layers.RMSNormalization()(x), layers.LayerNormalization(center=False, scale=False)(x)),
        layers.Normalization(mean=np.arange(WIDTH), variance=np.arange(WIDTH) + 1.0)(x),
        layers.Rescaling(2.0, -1.0)(x),
    ],
    "einsum": lambda x: layers.EinsumDense("abc,dce->abde", (None, 2, 3), "tanh", "de")(x),
    "stock cells": lambda x: [
        *layers.LSTM(19, return_state=True, **SEQUENCES)(x),
        layers.GRU(17, **SEQUENCES)(x),
        layers.GRU(5, reset_after=False, **SEQUENCES)(x),
        layers.SimpleRNN(5, "relu", **SEQUENCES)(x),
        layers.LSTM(3, use_bias=False)(x),
    ],
    "other activations in cells": lambda x: [
        layers.LSTM(5, "softsign", "hard_sigmoid", **SEQUENCES)(x),
        layers.GRU(5, "elu", "hard_sigmoid", use_bias=False)(x),
    ],
    "masked cells": lambda x: [
        *layers.LSTM(5, return_state=True, **SEQUENCES)(masked(x)),
        layers.GRU(5, reset_after=False, zero_output_for_mask=True, **SEQUENCES)(masked(x)),
        layers.GRU(5)(masked(x)),
        layers.SimpleRNN(5, zero_output_for_mask=True)(masked(x)),
    ],
    "our options": lambda x: [
        rc.LSTM(7, projection=3, cell_value_cap=0.3, zoneout=0.2, **SEQUENCES)(masked(x)),
        rc.LSTM(7, layer_norm="gates", layer_norm_epsilon=0.1, **SEQUENCES)(x),
        rc.LSTM(7, layer_norm=True, coupled_gates=True, forget_gate_bias=1.0, **SEQUENCES)(x),
        rc.LSTM(4, output_nonlinearity=False)(x),
        rc.GRU(4, zoneout=0.3, **SEQUENCES)(x),
        rc.Elman(4)(x),
    ],
    "causal convolutions": lambda x: [
        chain(conv(4, 3, padding="causal", dilation_rate=4), conv(5, 1, activation="relu"))(x),
        conv(4, 2, padding="causal", groups=2)(x),
        chain(layers.ZeroPadding1D((2, 0)), layers.DepthwiseConv1D(3, depth_multiplier=2))(x),
        chain(layers.ZeroPadding1D((4, 0)), layers.SeparableConv1D(4, 3, dilation_rate=2))(x),
    ],
    "pooling": lambda x: [
        layers.GlobalAveragePooling1D()(masked(x)),
        layers.GlobalMaxPooling1D()(x),
        *(ops.sum(x, 1), ops.min(x, (1, 2)), x[:, -1]),
    ],
}

LOOKING_AHEAD = {
    "backwards": lambda x: [
        layers.LSTM(4, go_backwards=True, **SEQUENCES)(x),
        layers.GRU(4, go_backwards=True, **SEQUENCES)(masked(x)),
        layers.GRU(4, go_backwards=True)(x),
    ],
    "bidirectional": lambda x: [
        layers.Bidirectional(layers.LSTM(3, **SEQUENCES))(masked(x)),
        *layers.Bidirectional(layers.GRU(3, return_state=True), "ave")(x),
    ],
    "encoder and decoder": encoder_decoder,
    "attention pooling": attention_pooling,
    "convolutions": each(
        conv(3, 3),
        conv(3, 4, padding="same", strides=3),
        conv(3, 2, padding="same", dilation_rate=3),
        conv(3, 3, padding="causal", strides=2),
    ),
    "windows": lambda x: [
        *(layers.MaxPooling1D(3, 2, padding)(x) for padding in ("valid", "same")),
        *(layers.AveragePooling1D(3, 2, padding)(x) for padding in ("valid", "same")),
        layers.DepthwiseConv1D(3, padding="same")(x),
    ],
    "steps": lambda x: [
        *(x[:, 1:-1:2], x[:, ::-1, :2], x[:, 2], ops.flip(x, 1), layers.Cropping1D((1, 2))(x)),
        *(ops.concatenate([x, x[:, :2]], 1), layers.ZeroPadding1D((1, 2))(x)),
        layers.GRU(3, **SEQUENCES)(layers.RepeatVector(4)(x[:, 0])),
        layers.GlobalMaxPooling1D(keepdims=True)(x),
    ],
}

ALL = STREAMING | LOOKING_AHEAD


def shaken(model):
    """Gives every weight a value that is neither 0 nor 1, so that none can be left out unseen."""
    rng = np.random.default_rng(1)
    for weight in model.weights:
        if "float" in weight.dtype:
            change = rng.uniform(0.05, 0.4, weight.shape) * rng.choice([-1, 1], weight.shape)
            weight.assign(weight + change)
    return model


def build(name):
    x = keras.Input((None, WIDTH))
    return shaken(keras.Model(x, ALL[name](x)))


def padded(rng, steps, width=WIDTH):
    """Three sequences: a whole one, one with gaps at its start and inside, and a short one."""
    x = rng.normal(size=(3, steps, width)).astype("float32")
    x[1, :2] = x[1, 4:5] = x[2, -3:] = 0
    return x
