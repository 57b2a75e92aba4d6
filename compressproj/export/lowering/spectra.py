"""The rules for Fourier transforms, for cutting sound into frames, and for joining those again."""

import dataclasses
import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from compressproj.export.lowering.displaced import Displaced
from compressproj.export.lowering.projections import multiplied
from compressproj.export.lowering.rearranging import joined, padded, resized
from compressproj.export.lowering.rules import rule_for
from compressproj.program import operations as op
from compressproj.program import reductions, windows
from compressproj.program.builder import Tensor, Unsupported, combine
from compressproj.program.matrices import Stages
from compressproj.program.windows import Patches, Sliding

_LONGEST_TRANSFORM = 2**16


@rule_for("ops.math.RFFT")
def _rfft(function: keras.Operation, x: Tensor) -> list[Tensor]:
    x = x.with_last_axis()
    return _transformed(x, function.fft_length or x.features[-1])


@rule_for("ops.math.IRFFT")
def _irfft(function: keras.Operation, x: Sequence[Tensor]) -> Tensor:
    timed = any(part.timed and part.features for part in x)
    parts = [part.as_sequence() if timed else part.with_last_axis() for part in x]
    return _inverted(parts, function.fft_length or 2 * (parts[0].features[-1] - 1))


@rule_for("ops.math.ExtractSequences")
def _extract_sequences(function: keras.Operation, x: Tensor) -> Tensor:
    return _frames(x, function.sequence_length, function.sequence_stride)


@rule_for("ops.math.STFT")
def _stft(f: keras.Operation, x: Tensor, center: bool | None = None) -> list[Tensor]:
    if f.center if center is None else center:
        x = padded(_as_sound(x), [[0, 0]] * (x.rank - 1) + [[f.fft_length // 2] * 2], "reflect")
    frames = _frames(x, f.fft_length, f.sequence_stride)
    return _transformed(frames if f.window is None else frames * _window(f), f.fft_length)


@rule_for("ops.math.ISTFT")
def _istft(f: keras.Operation, x: Sequence[Tensor]) -> Tensor:
    size, stride = f.fft_length, f.sequence_stride
    timed = any(part.timed for part in x) or (x[0].rank == 3 and not x[0].value.sequence)
    frames = _inverted([part.as_sequence() if timed else part for part in x], size)
    if f.window is not None:
        inverse = tf.signal.inverse_stft_window_fn(stride, lambda *_, **__: _window(f))
        frames = frames * np.asarray(inverse(size, tf.float32))
    start, axis = size // 2 if f.center else 0, len(frames.features) - 2
    sliding = Sliding(size, 1, stride, before=start, after=start if f.length is None else 0)
    if axis < 0:
        y = windows.overlap_added(frames, axis, sliding, None)
        return windows.sliced_in_time(y, np.s_[: f.length])
    whole = (frames.features[axis] - 1) * stride + size - start - sliding.after
    return windows.overlap_added(frames, axis, sliding, min(whole, f.length or whole))


@rule_for(layers.MelSpectrogram)
def _mel_spectrogram(layer: layers.MelSpectrogram, x: Tensor) -> Tensor | Displaced:
    """Keras counts `top_db` from the whole batch's loudest bin, and this from the example's."""
    if x.rank != 2:
        raise Unsupported("it does not work on [batch, samples]")
    real, imaginary = _stft(layer, x, center=True)
    y = real * real + imaginary * imaginary
    if layer.mag_exp != 2:
        y = y.map("sqrt") if layer.mag_exp == 1 else combine("power", y, layer.mag_exp / 2)
    sizes = layer.num_mel_bins, y.features[-1], layer.sampling_rate, layer.min_freq, layer.max_freq
    y = multiplied(y, [Stages.dense(np.asarray(layer.linear_to_mel_weight_matrix(*sizes)))])
    if layer.power_to_db:
        reference = max(abs(layer.ref_power), layer.min_power)
        y = y.map("clip", layer.min_power, math.inf).map("log")
        y = y.map("affine", 10 / math.log(10), -10 * math.log10(reference))
        if layer.top_db < math.inf:
            y = combine("maximum", y, reductions.reduced(y, "max", (1, 2), True) - layer.top_db)
    return Displaced(y, 2, x.builder.name) if y.timed else y.gathered(y.numbered().T)


@rule_for(layers.STFTSpectrogram)
def _spectrogram(layer: layers.STFTSpectrogram, x: Tensor) -> Tensor:
    """Its kernels may have been trained, so they stay products."""
    if layer.data_format != "channels_last":
        raise Unsupported("its channels come first, and this format needs them last")
    config = layer.get_config()
    sliding = Sliding(layer.frame_length, 1, config["frame_step"], layer.padding == "same")
    source, numbers = Patches.of(windows.with_time_first(x, 1), [sliding])
    frames = source.gathered(numbers.swapaxes(-1, -2))
    parts = [multiplied(frames, [Stages.dense(np.asarray(w)[:, 0])]) for w in layer.weights]
    y, least = parts[0], keras.config.epsilon()
    if layer.mode == "stft":
        y = joined(parts, -1)
    elif layer.mode == "angle":
        y = combine("arctan2", parts[1], parts[0])
    elif layer.mode not in ("real", "imag"):
        y = y * y + parts[1] * parts[1]
        doubled = np.pad(np.full(y.features[-1] - 2, 2.0), 1, constant_values=1)
        y = y * doubled if layer.mode == "psd" else y.map("clip", least, math.inf).map("sqrt")
        y = y.map("log") if layer.mode == "log" else y
    numbers = y.numbered()
    flat = numbers.reshape(*numbers.shape[:-2], -1)
    return y.gathered(numbers.swapaxes(-1, -2) if layer.expand_dims else flat)


def _as_sound(x: Tensor) -> Tensor:
    """The one axis of `[batch, samples]` is time, unless `x` is a frame already."""
    return x.as_sequence() if x.rank == 2 and not x.value.sequence else x


def _frames(x: Tensor, size: int, stride: int) -> Tensor:
    x, sliding = _as_sound(x), Sliding(size, 1, stride)
    if not x.features:
        return x.resampled(op.Window(*sliding), (size,))
    return x.gathered(x.numbered()[..., sliding.places(x.features[-1])])


def _window(f: keras.Operation) -> np.ndarray:
    """In the middle of `fft_length` points."""
    named = {"hann": tf.signal.hann_window, "hamming": tf.signal.hamming_window}
    window = named[f.window](f.sequence_length) if isinstance(f.window, str) else f.window
    missing = f.fft_length - f.sequence_length
    return np.pad(np.asarray(window, np.float32), (missing // 2, missing - missing // 2))


def _transformed(x: Tensor, length: int) -> list[Tensor]:
    features = (*x.features[:-1], _checked_length(length) // 2 + 1)
    parts = [op.Value(math.prod(features), x.value.sequence) for _ in range(2)]
    x.builder.add(op.Rfft(length), [resized(x, length)], parts)
    return [dataclasses.replace(x, value=part, features=features, mask=None) for part in parts]


def _inverted(parts: Sequence[Tensor], length: int) -> Tensor:
    real, imaginary = (resized(part, _checked_length(length) // 2 + 1) for part in parts)
    return real.changed(op.Irfft(length), (*real.features[:-1], length), imaginary)


def _checked_length(length: int) -> int:
    if length > _LONGEST_TRANSFORM:
        raise Unsupported(
            f"its transform has {length:,} points, and {_LONGEST_TRANSFORM:,} is most"
        )
    return length
