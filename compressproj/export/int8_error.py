"""Measures how far rounding moves a model's outputs, against what varies in them."""

import collections
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import keras
import numpy as np

from compressproj.core import deadline
from compressproj.models import batches
from compressproj.models.batches import Batches

Arrays = list[np.ndarray]
Run = Callable[[Arrays], Sequence[np.ndarray]]  # Each output has its features on the last axis.

# So many examples are drawn, or as many as have the positions of one batch.
_EXAMPLES = 256
_MOST_NUMBERS = 2**22  # A piece makes the model compute no more, unless one example does.
_SHORTEST_WINDOW = 64
# A large model gets only as many examples as take so many multiply-adds, but these few at least.
_MOST_WORK, _FEWEST_EXAMPLES = 2**37, 4

# Each class of loudness is 4 times as quiet as the one before it, and is measured by itself.
_QUIETER, _CLASSES = 4, 6
_FEWEST_NUMBERS, _FEWEST_ROWS = 16, 8  # Fewer numbers can be quiet, or alike, by chance.


class Spread:
    """The mean and the variance of each feature, over the finite rows that were added."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, np.zeros(1), np.zeros(1)

    def add(self, rows: np.ndarray) -> None:
        rows = rows[np.isfinite(rows).all(1)]
        if not len(rows):
            return
        mean = rows.mean(0, np.float64)
        shift, share = mean - self.mean, len(rows) / (self.count + len(rows))
        self.squares = self.squares + np.square(rows - mean).sum(0) + shift**2 * self.count * share
        self.count, self.mean = self.count + len(rows), self.mean + shift * share

    @property
    def variance(self) -> np.ndarray:
        return self.squares / max(self.count, 1)


class Examples:
    """A seeded draw from the whole of a sample, in small pieces of one class of loudness each.

    The model computes `width` numbers for a step. Any `sequences` say which inputs are sequences
    of a model that streams, so that a long example can be cut into windows. A step takes `work`
    multiply-adds.
    """

    def __init__(
        self, sample: Batches, width: int, sequences: Sequence[bool] = (), work: int = 1
    ) -> None:
        self._positions = max(_MOST_NUMBERS // width, 1)
        windows = _windows(sample, max(self._positions, _SHORTEST_WINDOW), sequences)
        drawn = _drawn(windows, _MOST_WORK // work)
        self._alike: dict[tuple[int, tuple], list[Arrays]] = collections.defaultdict(list)
        for example, quietness in zip(drawn, _quietness(drawn), strict=True):
            self._alike[quietness, tuple(x.shape for x in example)].append(example)

    def __iter__(self) -> Iterator[tuple[int, Arrays]]:
        """Each piece with its class, which is 0 for the examples that are not quiet."""
        for (quietness, _), examples in self._alike.items():
            size = max(self._positions // batches.positions(examples[0]), 1)
            for first in range(0, len(examples), size):
                deadline.check()
                inputs = zip(*examples[first : first + size], strict=True)
                yield quietness, list(map(np.concatenate, inputs))


def error(
    pieces: Iterable[tuple[int, Arrays]], exact: Run, rounded: Run, centred: bool = True
) -> float:
    """The largest error among the outputs, as a share. `docs/int8.md` defines it.

    Without `centred`, the error is a share of the outputs' size. That suits made-up inputs, for
    which the outputs may hardly vary.
    """
    outputs: dict[int, _Output] = collections.defaultdict(_Output)
    for quietness, inputs in pieces:
        for index, pair in enumerate(zip(exact(inputs), rounded(inputs), strict=True)):
            outputs[index].add(quietness, *pair)
    return max((output.error(centred) for output in outputs.values()), default=0)


class _Output:
    """The spread of one output, and its squared errors: over all examples, and by their class."""

    def __init__(self) -> None:
        self._spreads: dict[int, Spread] = collections.defaultdict(Spread)
        self._errors: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros(1))
        self._changed = self._ids = 0

    def add(self, quietness: int, expected: np.ndarray, found: np.ndarray) -> None:
        if expected.dtype.kind != "f":
            self._changed += int(np.count_nonzero(found != expected))
            self._ids += expected.size
            return
        finite = np.isfinite(expected)
        expected, found = (
            np.where(finite, y, 0).reshape(-1, y.shape[-1]) for y in (expected, found)
        )
        squares = np.square(found - expected, dtype=np.float64).sum(0)
        for key in {0, quietness}:
            self._spreads[key].add(expected)
            self._errors[key] = self._errors[key] + squares

    def error(self, centred: bool) -> float:
        if self._ids:
            return self._changed / self._ids
        whole, errors = self._spreads[0], self._errors[0]
        if not np.isfinite(errors).all():
            return math.inf
        if not centred or not whole.squares.any():
            return _share(errors.sum(), (whole.squares + whole.count * whole.mean**2).sum())
        by_feature = np.sqrt(errors / np.maximum(whole.squares, np.maximum(errors, 1e-300)))
        shares = [_share(errors.sum(), whole.squares.sum()), float(by_feature.mean())]
        for quietness, spread in self._spreads.items():
            if quietness and spread.count >= _FEWEST_ROWS:
                # An output that fades faster than its input, as a saturated one does, is flat.
                least = whole.variance.sum() / _QUIETER ** (2 * quietness + 4)
                varied = spread.count * max(spread.variance.sum(), least)
                shares.append(_share(self._errors[quietness].sum(), varied))
        return max(shares)


def _share(errors: float, squares: float) -> float:
    return math.sqrt(errors / max(squares, 1e-60))


def _windows(sample: Batches, longest: int, sequences: Sequence[bool]) -> Iterator[Arrays]:
    for batch in sample:
        arrays = [np.asarray(x) for x in keras.tree.flatten(batch)]
        lengths = {x.shape[1] for x, cut in zip(arrays, sequences, strict=False) if cut}
        if len(lengths) != 1:
            yield arrays
            continue
        for first in range(0, lengths.pop(), longest):
            pairs = zip(arrays, sequences, strict=True)
            yield [x[:, first : first + longest] if cut else x for x, cut in pairs]


def _drawn(parts: Iterable[Arrays], most_positions: int) -> list[Arrays]:
    """A seeded draw of examples: each gets a random key, and the largest keys are kept."""
    rng, seen, most = np.random.default_rng(0), 0, 0
    kept: list[tuple[float, int, Arrays]] = []
    for arrays in parts:
        wanted = max(_EXAMPLES, batches.POSITIONS // batches.positions(arrays))
        affordable = max(_FEWEST_EXAMPLES, most_positions // batches.positions(arrays))
        most = most or min(wanted, affordable)
        keys = rng.random(len(arrays[0]))
        for row in np.flatnonzero(keys > (kept[0][0] if len(kept) == most else -1)).tolist():
            heapq.heappush(kept, (keys[row], seen + row, [x[row : row + 1].copy() for x in arrays]))
            if len(kept) > most:
                heapq.heappop(kept)
        seen += len(keys)
    return [example for _, _, example in kept]


def _quietness(examples: Sequence[Arrays]) -> list[int]:
    """Each example's class, by its quietest input. Silence has nothing to lose, so gets 0."""
    levels = np.array([list(map(_level, example)) for example in examples], np.float64)
    usual = np.sqrt(np.mean(levels**2, 0))
    ratios = np.divide(usual, levels, out=np.ones_like(levels), where=levels > 0).max(1)
    return np.clip(np.log(ratios) / np.log(_QUIETER), 0, _CLASSES).astype(int).tolist()


def _level(x: np.ndarray) -> float:
    """How loud one example of one input is. A few constant features beside it do not count."""
    if x.dtype.kind != "f" or x.size < _FEWEST_NUMBERS or not np.isfinite(x).all():
        return 0
    if x.ndim > 2 and x.shape[1] > 1:
        return float(x.std(1, np.float64).max())
    return float(np.median(np.abs(x)))
