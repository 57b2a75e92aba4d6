"""Small models with the layers that speech models use. Each has its input's shape, and a call."""

import keras
import numpy as np
from keras import layers, ops

from compressproj.layers.frames import Framewise
from tests.compressproj.export.program.models import SEQUENCES, chain, shaken

GRID, SOUND, MONO = (None, 9, 4), (None,), (None, 1)
distributed = layers.TimeDistributed


def causal(steps, *others):
    return chain(layers.ZeroPadding2D(((steps, 0), (1, 2))), *others)


def convolutions(x):
    return [
        causal(1, layers.Conv2D(5, (2, 3), activation="relu"), layers.BatchNormalization())(x),
        causal(4, layers.Conv2D(6, (3, 2), dilation_rate=(2, 3), groups=2))(x),
        causal(2, layers.DepthwiseConv2D((3, 3)), layers.PReLU(shared_axes=[1, 2]))(x),
        causal(2, layers.DepthwiseConv2D((2, 2), dilation_rate=2, depth_multiplier=5))(x),
        causal(1, layers.SeparableConv2D(3, 2), layers.PReLU(shared_axes=[1, 2, 3]))(x),
        layers.Conv2D(3, (1, 4), (1, 2), "same")(x),
        layers.Conv3D(3, (1, 2, 2), padding="same")(layers.Reshape((-1, 3, 3, 4))(x)),
    ]


def transposed(x):
    return [
        layers.Conv2DTranspose(3, (1, taps), (1, stride), padding)(x)
        for taps, stride in [(3, 2), (4, 2), (1, 3), (5, 1)]
        for padding in ("valid", "same")
    ] + [
        layers.Conv2DTranspose(3, (1, 3), (1, 2), "same", output_padding=(0, 1))(x),
        layers.Cropping2D(((0, 2), (1, 0)))(
            layers.Conv2DTranspose(2, 3, (1, 2), activation="elu")(x)
        ),
    ]


def pooling(x):
    return [
        *(layers.MaxPooling2D((1, 3), (1, 2), padding)(x - 9) for padding in ("valid", "same")),
        *(layers.AveragePooling2D((1, 4), (1, 2), padding)(x) for padding in ("valid", "same")),
        causal(1, layers.MaxPooling2D(2, 1))(x),
        *(layers.UpSampling2D((1, 2))(x), ops.cumsum(x, 2), ops.cumsum(x, -1)),
        ops.pad(x, [(0, 0), (0, 0), (3, 2), (0, 0)], "reflect"),
        ops.pad(x, [(0, 0), (0, 0), (1, 2), (1, 0)], constant_values=2.0),
    ]


def in_each_frame(x):
    stack = keras.Sequential([layers.Masking(), layers.LSTM(3, go_backwards=True)])
    image = layers.Reshape((-1, 3, 3, 4))(x)
    return [
        distributed(layers.Conv1D(5, 3, 2, "same"))(x),
        distributed(layers.Conv1D(5, 2, padding="causal", dilation_rate=2))(x),
        distributed(layers.DepthwiseConv1D(3))(x),
        distributed(layers.Conv1DTranspose(2, 3, 2))(x),
        distributed(layers.MaxPooling1D())(x),
        distributed(layers.Conv2D(2, 2))(image),
        distributed(layers.Bidirectional(layers.GRU(4, **SEQUENCES)))(x),
        distributed(layers.GRU(3, reset_after=False))(x),
        distributed(stack)(x * np.float32([1, 0, 1] * 3)[:, None]),
        distributed(distributed(layers.SimpleRNN(2, **SEQUENCES)))(image),
    ]


def with_states(x):
    start = [layers.Dense(3)(x[:, :, 0]), layers.Dense(3)(x[:, :, 1])]
    return Framewise(layers.LSTM(3, return_state=True, **SEQUENCES))(x, initial_state=start)


class Folding(layers.Layer):
    """Calls a layer with the frequencies in the batch, or else with the steps."""

    def __init__(self, layer, over_time):
        super().__init__()
        self.layer, self.over_time = layer, over_time

    def call(self, x):
        b, t, f, c = ops.shape(x)
        if not self.over_time:
            return ops.reshape(self.layer(ops.reshape(x, (b * t, f, c))), (b, t, f, 6))
        y = self.layer(ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (b * f, t, c)))
        return ops.transpose(ops.reshape(y, (-1, f, t, 6)), (0, 2, 1, 3))


def at_each_frequency(layer, wrapper=distributed):
    return chain(layers.Permute((2, 1, 3)), wrapper(layer), layers.Permute((2, 1, 3)))


def over_time(x):
    block = [layers.Conv1D(3, 2, padding="causal"), layers.LayerNormalization()]
    block += [layers.ZeroPadding1D((2, 0)), layers.DepthwiseConv1D(3), layers.LSTM(2, **SEQUENCES)]
    return [
        at_each_frequency(layers.GRU(5, **SEQUENCES))(x),
        at_each_frequency(layers.LSTM(3, **SEQUENCES), Framewise)(x),
        at_each_frequency(keras.Sequential(block))(x),
        Folding(layers.LSTM(6, **SEQUENCES), True)(x),
        Folding(layers.Bidirectional(layers.GRU(3, **SEQUENCES)), False)(x),
    ]


def codec(x):
    y = layers.Conv1D(4, 4, 2, "causal", activation="tanh")(x)
    y = layers.GRU(3, **SEQUENCES)(layers.Conv1D(4, 6, 3)(layers.ZeroPadding1D((3, 0))(y)))
    up = layers.Cropping1D((0, 4))(layers.Conv1DTranspose(2, 7, 3, activation="relu")(y))
    return [y, up, x + layers.Conv1DTranspose(1, 2, 2)(up), layers.UpSampling1D(4)(y)]


def resampling(x):
    return [
        *(layers.MaxPooling1D(3)(x), layers.AveragePooling1D(2, padding="same")(x), x[:, ::3]),
        *(layers.Reshape((-1, 6))(x), layers.Reshape((-1, 2))(layers.Dense(4)(x))),
        layers.Cropping1D((0, 2))(layers.ZeroPadding1D((2, 0))(x)),
        layers.Cropping1D((0, 2))(layers.Conv1D(2, 3)(layers.ZeroPadding1D(2)(x))),
    ]


def enhancer(x):
    options = {"sequence_length": 12, "sequence_stride": 4, "fft_length": 12, "center": False}
    real, imaginary = ops.stft(ops.pad(x, [(0, 0), (8, 0)]), **options)
    gain = layers.GRU(7, **SEQUENCES)(real * real + imaginary * imaginary)
    frames = ops.extract_sequences(ops.pad(x, [(0, 0), (34, 0)]), 40, 6)
    return [ops.istft((real * gain, imaginary * gain), **options)[:, :-8], frames]


def spectra(x):
    results = []
    for options in [
        {"sequence_length": 10, "sequence_stride": 3, "fft_length": 16},
        {"sequence_length": 8, "sequence_stride": 8, "fft_length": 8, "window": "hamming"},
        {"sequence_length": 6, "sequence_stride": 2, "fft_length": 6, "window": None},
    ]:
        real, imaginary = ops.stft(x, **options)
        results += [real, imaginary, ops.istft((real + 1, imaginary), **options)]
    return [*results, ops.istft((real, imaginary), length=7, **options)]


def spectrograms(x):
    mel = layers.MelSpectrogram(32, 8, num_mel_bins=5)(x)
    magnitude = layers.MelSpectrogram(16, 4, 12, num_mel_bins=3, mag_exp=1.0, power_to_db=False)(x)
    modes = ("log", "magnitude", "psd", "real", "imag", "stft")
    stereo = ops.stack([x, x * x], -1)
    return [
        *(layers.Permute((2, 1))(mel), ops.swapaxes(magnitude, 1, 2)),
        *(layers.STFTSpectrogram(mode, 8, 4, expand_dims=len(mode) == 4)(stereo) for mode in modes),
    ]


def looking_ahead(x):
    return [
        *(layers.Conv2D(3, 3, 2, padding)(x) for padding in ("valid", "same")),
        *(layers.Conv2DTranspose(2, (4, 3), 2, padding)(x) for padding in ("valid", "same")),
        *(layers.MaxPooling2D(3, 2, "same")(x - 9), layers.AveragePooling2D(3, 2, "same")(x)),
        *(layers.DepthwiseConv2D(3, padding="same")(x), layers.GlobalMaxPooling2D()(x)),
        *(ops.pad(x, [(0, 0), (3, 1), (0, 1), (0, 0)], mode) for mode in ("reflect", "symmetric")),
        *(layers.UpSampling2D(2)(x), layers.Cropping2D(1)(x), layers.GlobalAveragePooling2D()(x)),
        layers.Conv1DTranspose(2, 2, 5)(x[:, :, 0]),
        at_each_frequency(layers.Bidirectional(layers.GRU(2, **SEQUENCES)))(x),
        distributed(layers.GRU(2))(layers.Permute((2, 1, 3))(x)),
    ]


def framed_sound(x):
    options = {"sequence_length": 8, "sequence_stride": 3, "fft_length": 8}
    real, imaginary = ops.stft(x, **options)
    return [real, ops.istft((real, 2 * imaginary), **options), ops.extract_sequences(x, 5, 2)]


# Each has its input's shape, its call, and the multiple of steps that its stream takes, or 0.
MODELS = {
    "convolutions": (GRID, convolutions, 1),
    "transposed": (GRID, transposed, 1),
    "pooling": (GRID, pooling, 1),
    "in each frame": (GRID, in_each_frame, 1),
    "with states": (GRID, with_states, 1),
    "over time": (GRID, over_time, 1),
    "framed sound": ((None, 20), framed_sound, 1),
    "codec": (MONO, codec, 6),
    "resampling": (MONO, resampling, 6),
    "enhancer": (SOUND, enhancer, 12),
    "spectra": (SOUND, spectra, 0),
    "spectrograms": (SOUND, spectrograms, 0),
    "looking ahead": (GRID, looking_ahead, 0),
}


def build(name, steps=None):
    shape, call, _ = MODELS[name]
    x = keras.Input((steps, *shape[1:]))
    return shaken(keras.Model(x, list(call(x))))
