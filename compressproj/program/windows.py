"""Convolutions, poolings and framings over any axes: those inside a frame, and time.

Over time a window is an operation, which carries its earlier steps. Inside a frame it is only a
table of the features that it reads.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compressproj.program import operations as op
from compressproj.program.builder import Tensor, Unsupported, check_width, concatenated, zero_beside
from compressproj.program.matrices import Selection

FAR = 2**31 - 1  # As the end of a slice, it lies beyond any sequence.


class Sliding(NamedTuple):
    """How a window slides along one axis. These are the first fields of `op.Window`."""

    taps: int = 1
    dilation: int = 1
    stride: int = 1
    same: bool = False
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """How far the last tap lies after the first."""
        return (self.taps - 1) * self.dilation

    def same_padding(self, size: int) -> tuple[int, int]:
        """What Keras' "same" puts before and after an axis of that size."""
        total = max(self.reach - (size - 1) % self.stride, 0)
        return total // 2, total - total // 2

    def places(self, size: int) -> np.ndarray:
        """What each tap reads on an axis of that size, `[windows, taps]`. Padding is -1."""
        before, after = self.same_padding(size) if self.same else (self.before, self.after)
        count = max(-(-(size + before + after - self.reach) // self.stride), 0)
        check_width(count * self.taps)
        found = np.arange(count)[:, None] * self.stride + np.arange(self.taps) * self.dilation
        return np.where((found >= before) & (found < before + size), found - before, -1)


class Patches(NamedTuple):
    """The features of `source` that each window reads: `[*positions, taps, channels]`, or -1."""

    source: Tensor
    numbers: np.ndarray

    @classmethod
    def of(cls, x: Tensor, slidings: Sequence[Sliding], fill: float = 0) -> "Patches":
        """`x` has a sliding axis for each of `slidings`, which begin with time, and then channels.

        The taps are in the order of those axes. `fill` pads the time axis.
        """
        numbers = x.numbered()[None]
        if x.timed:
            (time, *slidings), features = slidings, x.features
            if time.taps > 1 or time.stride > 1 or time.before or time.after:
                x = x.resampled(op.Window(*time, fill=fill), (time.taps, *features))
                numbers = x.numbered()
        for axis, sliding in enumerate(slidings):  # `numbers` is [taps, *positions, channels].
            places = sliding.places(numbers.shape[axis + 1])
            check_width(numbers.size // numbers.shape[axis + 1] * places.size)
            taken = np.moveaxis(_taken(numbers, places, axis + 1), axis + 2, 1)
            numbers = taken.reshape(-1, *taken.shape[2:])
        return cls(x, np.moveaxis(numbers, 0, -2))

    def summed(self, kernel: np.ndarray | float = 1.0) -> Tensor:
        """The sum of each window's taps, times a `kernel` of `[taps, channels]`."""
        *positions, taps, channels = self.numbers.shape
        x, starts = self.source, self.numbers[..., :1]
        if not np.array_equal(self.numbers, np.where(starts < 0, -1, starts + np.arange(channels))):
            x = x.gathered(self.numbers)
            starts = x.numbered()[..., :1]
        weights = np.broadcast_to(kernel, (taps, channels)).astype(np.float32)
        stencil = op.Stencil(channels, Selection(starts.ravel() + 1), weights, op.NO_FLOATS)
        return x.changed(stencil, (*positions, channels))


def overlap_added(x: Tensor, axis: int, sliding: Sliding, length: int | None) -> Tensor:
    """The transpose of a window: adds up taps, which are the first of the features after `axis`.

    `axis` is among the features, or -1 for time. `sliding` has the steps to drop from the whole
    sum `before` and `after`. Inside a frame the result has `length` positions.
    """
    reach, stride = sliding.reach, sliding.stride
    count = reach // stride + 1  # So many windows overlap.
    tap, missed = np.divmod(np.arange(count * stride), sliding.dilation)
    taps = np.where((missed == 0) & (tap < sliding.taps), tap, -1).reshape(count, stride)
    numbers = _taken(x.numbered(), taps, axis + 1)  # [..., count, stride, ...]
    if axis < 0:
        x = x.gathered(numbers)
        if count > 1:
            window = op.Window(count, before=count - 1, after=count - 1)
            windows = x.resampled(window, (count, count, x.value.width // count))
            x = Patches(windows, windows.numbered()[::-1].diagonal().T).summed()
        y = x.shaped(*numbers.shape[1:]).spread()
        return cropped(y, sliding.before, sliding.after + count * stride - reach - 1)
    assert length is not None
    outer, size = math.prod(x.features[:axis]), x.features[axis]
    numbers = numbers.reshape(outer, size * count * stride, -1)
    block, phase = np.divmod(np.arange(length)[:, None] + sliding.before, stride)
    source = block - np.arange(count)
    places = (source * count + np.arange(count)) * stride + phase
    found = _taken(numbers, np.where((source >= 0) & (source < size), places, -1), 1)
    return Patches(x, found).summed().shaped(*x.features[:axis], length, *x.features[axis + 2 :])


def sliced_in_time(x: Tensor, steps: slice) -> Tensor:
    stride = steps.step or 1
    if stride > 0 and not steps.start and steps.stop is None:  # As a window, this streams.
        return x.resampled(op.Window(1, stride=stride), x.features) if stride > 1 else x
    first, last = (0, FAR) if stride > 0 else (FAR, -FAR)
    bounds = [d if b is None else b for b, d in [(steps.start, first), (steps.stop, last)]]
    start, stop = map(int, np.clip(bounds, -FAR, FAR))
    return x.resampled(op.Slice(start, stop, int(stride)), x.features)


def cropped(x: Tensor, before: int, after: int) -> Tensor:
    """Without so many steps at each end. A negative count adds steps of zeros."""
    x = padded_in_time(x, max(-before, 0), max(-after, 0))
    return sliced_in_time(x, np.s_[max(before, 0) : -after if after > 0 else None])


def padded_in_time(
    x: Tensor, before: int, after: int, mode: str = "constant", fill: float = 0
) -> Tensor:
    """`mode` is "constant", "reflect" or "symmetric"."""
    if not before and not after:
        return x
    if mode == "constant":
        padded = x.resampled(op.Window(1, before=before, after=after, fill=fill), x.features)
    else:
        edge = int(mode == "reflect")  # A reflection does not repeat the step at the edge.
        first = _mirrored(x, before - 1 + edge, np.s_[edge : before - 1 + edge]) if before else []
        last = _mirrored(x, -after - edge, np.s_[1 - after - edge : -edge or None]) if after else []
        parts = [*first, x, *(last[::-1] if after > 1 else last[:1])]
        padded = parts[0].resampled(op.Join(), x.features, *parts[1:])
    return dataclasses.replace(padded, steps=x.steps and x.steps + before + after)


def _mirrored(x: Tensor, farthest: int, nearer: slice) -> list[Tensor]:
    """One step by itself, which makes a run fail if the sequence is too short, and the others."""
    step = x.summarised(op.Pick(farthest)).shaped(1, *x.features).as_sequence()
    return [step, sliced_in_time(sliced_in_time(x, nearer), np.s_[::-1])]


def filled(x: Tensor, numbers: np.ndarray, fill: float) -> Tensor:
    """`x.gathered(numbers)`, with `fill` in place of the zeros."""
    if fill == 0 or (numbers >= 0).all():
        return x.gathered(numbers)
    source = concatenated([x, zero_beside(x).map("affine", 1, fill)])
    return source.gathered(np.where(numbers < 0, x.value.width, numbers))


def with_time_first(x: Tensor, axes: int) -> Tensor:
    """`x`, for a window over so many axes. The first is time, unless `x` is a frame already."""
    if x.rank != axes + 2:
        raise Unsupported(f"it does not work on a batch with {axes} axes and then channels")
    return x if x.value.sequence else x.as_sequence()


def _taken(numbers: np.ndarray, places: np.ndarray, axis: int) -> np.ndarray:
    """`np.take`, in which the place -1 gives the number -1."""
    padding = [(0, int(each == axis)) for each in range(numbers.ndim)]
    return np.pad(numbers, padding, constant_values=-1).take(places, axis)
