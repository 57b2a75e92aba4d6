"""The rules for Fourier transforms, which exporters also write as convolutions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from compressproj.importers.onnx import slicing, steps
from compressproj.importers.onnx.arithmetic import floats
from compressproj.importers.onnx.elementwise import combined
from compressproj.importers.onnx.interpreter import Node, rule_for
from compressproj.importers.onnx.trace import NeedsLength, View, check_size
from compressproj.layers.frames import Affine
from compressproj.program.windows import Sliding

_FEWEST_TAPS, _MOST_TAPS = 16, 4096  # of a convolution that is tried as a transform


@rule_for("STFT")
def _stft(node: Node) -> View:
    x, window = floats(node), node.constant(2)
    size = len(window) if window is not None else node.constant(3).item()
    frames = _frames(x.aligned("nsc", "ncs"), Sliding(size, 1, node.constant(1).item()))
    return _transformed(
        frames.aligned("ncfk", "nfkc"), size, window, node.options["onesided"], False
    )


@rule_for("DFT")
def _dft(node: Node) -> View:
    x = floats(node)
    axis = node.constant(2, "axis", 1 if node.interpreter.opset < 20 else -2).item() % x.ndim
    if axis == x.time:
        raise NeedsLength("it transforms the free axis")
    order = [*(a for a in range(x.ndim - 1) if a != axis), axis, x.ndim - 1]
    x = x.aligned(range(x.ndim), order)
    inverse, onesided = node.options["inverse"], node.options["onesided"]
    given = x.ids.shape[-2]
    size = node.constant(1, default=2 * (given - 1) if inverse and onesided else given).item()
    wanted = size // 2 + 1 if inverse and onesided else size
    x = slicing.padded(x, x.ndim - 2, 0, wanted - given)
    if not (inverse and onesided):
        return _transformed(x, size, None, onesided, inverse).aligned(order, range(x.ndim))
    parts, shape = [x.ids[..., 0], x.ids[..., 1]], (*x.ids.shape[:-2], size)
    result = x.trace.add(lambda _, *y: ops.irfft(y, size), parts, shape, clock=x.clock)
    return x.with_ids(result.ids[..., None]).aligned(order, range(x.ndim))


def convolved(x: View, kernel: np.ndarray, slidings: Sequence[Sliding]) -> View | None:
    """The convolution as a transform, if each filter is a cosine or a sine under one window."""
    axes = [axis for axis, s in enumerate(slidings, 2) if s != Sliding()]
    if len(axes) != 1 or kernel.shape[-2] > 1:
        return None
    axis, s = axes[0], slidings[axes[0] - 2]
    filters = kernel.reshape(s.taps, -1).astype(np.float64)
    if s.same or s.dilation > 1:
        return None
    if not _FEWEST_TAPS <= s.taps <= min(_MOST_TAPS, 4 * filters.shape[1]):
        return None
    for size in dict.fromkeys([s.taps, 1 << (s.taps - 1).bit_length()]):
        for window in [filters[:, 0], *x.trace.windows.get(s.taps, ())]:
            if found := _as_bins(filters, window, size):
                x.trace.windows[s.taps] = [window]  # The sines may be a convolution of their own.
                order = [*(a for a in range(x.ndim) if a != axis), axis]
                frames = _frames(x.aligned(range(x.ndim), order), s)
                y = _spectrum(frames, size, window)
                y = _times(y.with_ids(y.ids[..., found[0]]), found[1])
                return y.aligned([*("one" if a == 1 else a for a in order), 1], range(x.ndim))
    return None


def _as_bins(
    filters: np.ndarray, window: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """For each filter, its place among the real and then the imaginary parts, and its sign."""
    spectrum = np.fft.rfft(np.diag(window), size)
    basis = np.hstack([spectrum.real, spectrum.imag])
    likeness = basis.T @ filters
    places = np.argmax(2 * np.abs(likeness) - np.square(basis).sum(0)[:, None], 0)
    signs = np.where(likeness[places, np.arange(len(places))] < -1e-9, -1, 1)
    fits = np.abs(basis[:, places] * signs - filters).max() < 1e-5 * np.abs(window).max()
    return (places, signs) if fits else None


def _frames(x: View, sliding: Sliding) -> View:
    """Cuts the last axis into `[frames, taps]`."""
    if x.time == x.ndim - 1:
        return steps.windowed(x, sliding)
    places = sliding.places(x.ids.shape[-1])
    check_size([*x.ids.shape[:-1], *places.shape])
    return x.with_ids(x.ids[..., places] * (places >= 0))


def _spectrum(x: View, size: int, window: np.ndarray | None) -> View:
    """The real parts of the last axis' transform, and then the imaginary ones."""
    x = x if window is None else _times(x, window)
    ids = x.ids.reshape(*(n for n in x.ids.shape[:-1] if n != 1), -1)

    def make(_: Any, y: Any) -> Any:
        return ops.concatenate(list(ops.rfft(y, size)), -1)

    result = x.trace.add(make, [ids], (*ids.shape[:-1], 2 * (size // 2 + 1)), clock=x.clock)
    return x.with_ids(result.ids.reshape(*x.ids.shape[:-1], -1))


def _transformed(x: View, size: int, window: Any, onesided: bool, inverse: bool) -> View:
    """From and to `[..., points, parts]`. Each part is transformed as a real signal."""
    bins, half = np.arange(size // 2 + 1 if onesided else size), size // 2 + 1
    mirrored = np.minimum(bins, size - bins)
    signs = np.where(2 * bins > size, -1, 1) * (-1) ** inverse
    places = np.stack([mirrored, mirrored + half], -1)
    factors = np.stack([np.ones(len(bins)), signs], -1)
    parts = []
    for part in range(x.ids.shape[-1]):
        y = _spectrum(x.with_ids(x.ids[..., part]), size, window)
        own = places[:, ::-1], factors[:, ::-1] * [-1, 1]  # These are i times the transform.
        taken, times = own if part else (places, factors)
        y = _times(y.with_ids(y.ids[..., taken.ravel()]), times.ravel() / size**inverse)
        parts.append(y.with_ids(y.ids.reshape(*y.ids.shape[:-1], -1, 2)))
    return combined(ops.add, *parts) if len(parts) > 1 else parts[0]


def _times(x: View, factors: np.ndarray) -> View:
    """The last axis times constants, which training does not change."""
    if (factors == 1).all():
        return x
    ids = x.ids.reshape(*(n for n in x.ids.shape[:-1] if n != 1), -1)

    def make(new: Any, y: Any) -> Any:
        return new(Affine, factors.shape, True, False, trainable=False, weights=[factors])(y)

    return x.with_ids(x.trace.add(make, [ids], ids.shape, clock=x.clock).ids.reshape(x.ids.shape))
