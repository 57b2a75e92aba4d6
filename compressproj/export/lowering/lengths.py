"""Arrays that a user's layer makes from the number of steps: positions, and masks over them.

Such an array is not lowered operation by operation. It is computed at a few lengths, and what it
holds is read from the results.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from compressproj.export.lowering.displaced import Displaced
from compressproj.models.nodes import FromWeights, Node
from compressproj.program.builder import Tensor, Unsupported, by_position, positions
from compressproj.program.operations import Value

_WAVES = {"Sin": 0.0, "Cos": math.pi / 2}  # Each is a sine with this phase.
_MARGIN = 300  # So many steps are tried beyond the largest number that the layer names.
_LONGEST_FLOAT = 2**13  # A larger one is a base of rates, or the score of a masked key.
_MOST_NUMBERS = 2**25  # in a table of positions


class Trial(NamedTuple):
    """Every sequence has `steps`, but those whose clocks are among the `others`.

    A `wave` is called with the angles and the phase, in place of each sine and cosine.
    """

    steps: int
    others: Mapping[Value, int] = {}
    wave: Callable[[np.ndarray, float], np.ndarray] | None = None
    batch: int = 1


class NoFixedSize(Unsupported):
    remedy = (
        "Declare the number of steps in keras.Input, or take positions from cp.Positions, "
        "cp.Sinusoids or cp.Rotary"
    )

    def __init__(self, detail: str) -> None:
        super().__init__(f"it computes with the number of steps, {detail}")


@dataclasses.dataclass(frozen=True, eq=False)
class ByLength:
    """An array that follows the lengths of some `sequences`, and nothing that they hold.

    `reach` is the largest number in its computation that could be a count of steps.
    """

    compute: Callable[[Trial], np.ndarray]
    sequences: tuple[Tensor, ...]
    reach: int

    @classmethod
    def of(cls, node: Node, given: Sequence[object]) -> "ByLength | None":
        """The output of `node` for the lowered inputs `given`, if it is such an array."""
        lazy = [x for x in given if isinstance(x, ByLength)]
        sequences = [x for each in lazy for x in each.sequences]
        if isinstance(operation := node.operation, FromWeights):
            pairs = zip(given, operation.axes, strict=True)
            sequences += [x for x, axis in pairs if isinstance(x, Tensor) and x.timed and axis == 1]
            compute = functools.partial(from_sizes, operation, given)
            numbers = _numbers_in(operation)
        elif any(isinstance(x, Tensor | Displaced) for x in given) or keras.tree.is_nested(
            node.outputs
        ):
            return None
        else:
            compute = functools.partial(_from_arrays, node, given)
            numbers = keras.tree.flatten([node.arguments, list(vars(operation).values())])
        reach = max([*map(_as_count, numbers), *(x.reach for x in lazy)], default=0)
        return cls(compute, tuple(sequences), reach) if sequences else None

    @property
    def long(self) -> int:
        """A length at which any window or limit in the computation shows."""
        return self.reach + _MARGIN

    def at(self, trial: Trial) -> np.ndarray | None:
        """None if the layer cannot run so, as when a table of positions is too short."""
        try:
            with tf.device("CPU"):  # A GPU reads zeros beyond a table's end.
                return self.compute(trial)
        except (ValueError, tf.errors.InvalidArgumentError):
            return None

    def tensor(self, rank: int | None = None) -> Tensor:
        """The array as a sequence, beside tensors of that `rank`."""
        return self.sequences[0].builder.once((self, rank), _Rows(self, rank).tensor)


class _Rows:
    """An array with one row for each step, which must not change as more steps follow."""

    def __init__(self, array: ByLength, rank: int | None) -> None:
        self._array, self._rank = array, rank

    def tensor(self) -> Tensor:
        short, longer = self._at(Trial(2)), self._at(Trial(3))
        if short is None or longer is None or short.shape[1:] != longer.shape[1:]:
            raise NoFixedSize("and makes no row for each step")
        if not np.allclose(short, longer[:2], 1e-5, 1e-7):
            raise NoFixedSize("so that a step changes as more steps follow")
        several = self._at(Trial(2, batch=5))
        if several is None or not np.allclose(short, several, 1e-5, 1e-7):
            raise Unsupported("it computes with the size of the batch")
        clock = self._clock()
        return self._formula(clock) or self._table(clock, short)

    def _at(self, trial: Trial) -> np.ndarray | None:
        """`[steps, *features]`, or None if there is no such array."""
        if (array := self._array.at(trial)) is None:
            return None
        array = array.reshape((1,) * ((self._rank or 0) - array.ndim) + array.shape)
        fits = array.ndim > 1 and len(array) in (1, trial.batch) and array.shape[1] == trial.steps
        if not fits or not (array == array[:1]).all():
            return None
        return array[0].astype(np.float64)

    def _clock(self) -> Tensor:
        """The sequence whose steps the rows follow."""
        by_clock = {x.builder.clock(x.value): x for x in self._array.sequences}
        rows = self._at(Trial(2))
        for clock, x in by_clock.items():
            found = self._at(Trial(2, dict.fromkeys(by_clock.keys() - {clock}, 3)))
            if found is not None and rows is not None and np.array_equal(found, rows):
                return x
        raise NoFixedSize("of several sequences at once")

    def _formula(self, clock: Tensor) -> Tensor | None:
        """Each feature as `start + slope * t + height * sin(rate * t + phase)`, if that fits."""
        waves: list[Callable[[np.ndarray, float], np.ndarray]] = [
            lambda angles, _: np.zeros_like(angles),
            lambda angles, _: np.ones_like(angles),
            lambda angles, _: angles,
            np.full_like,
        ]
        found = [self._at(Trial(2, wave=wave)) for wave in waves]
        expected = self._at(Trial(min(self._array.long, _LONGEST_FLOAT + _MARGIN)))
        if expected is None or self._array.reach > _LONGEST_FLOAT or any(x is None for x in found):
            return None
        line, ones, angles, phases = np.array(found)
        start, slope, height = line[0], line[1] - line[0], ones[0] - line[0]
        angles, phases = ((x - line) / np.where(height, height, 1) for x in (angles, phases))
        rate, phase = angles[1] - angles[0], angles[0] + phases[0]
        t = np.arange(len(expected)).reshape(-1, *[1] * start.ndim)
        off = np.abs(start + slope * t + height * np.sin(rate * t + phase) - expected)
        # The layer's own angles are only as exact as float32.
        if not (off <= 1e-6 * (np.abs(expected) + np.abs(height) * (9 + np.abs(rate) * t))).all():
            return None
        formula = np.stack([start, slope, height, rate, phase]).astype(np.float32)
        key = "formula", clock.builder.clock(clock.value), formula.shape, formula.tobytes()
        return clock.builder.once(key, lambda: _line_and_wave(clock, *formula))

    def _table(self, clock: Tensor, first_rows: np.ndarray) -> Tensor:
        """All the rows that there are. If they have no end, those up to `max_steps`."""
        table, too_long = first_rows, None
        most = max(_MOST_NUMBERS // first_rows[0].size, 4)
        while (too_long or most + 1) > len(table) + 1:
            steps = (len(table) + too_long) // 2 if too_long else min(4 * len(table), most)
            rows = self._at(Trial(steps))
            table, too_long = (table, steps) if rows is None else (rows, too_long)
        if not too_long:
            rows = self._at(Trial(clock.builder.max_steps)) if clock.builder.max_steps else None
            if rows is None:
                raise NoFixedSize(
                    "in a way that this format can only hold as a table, to max_steps"
                )
            table = rows
        if not np.allclose(table[:2], first_rows[: len(table)], 1e-5, 1e-7):
            raise NoFixedSize("so that a step changes as more steps follow")
        return by_position(clock, table)


def _line_and_wave(clock: Tensor, *formula: np.ndarray) -> Tensor:
    start, slope, height, rate, phase = formula
    terms = []
    if height.any():
        angles, is_cosine = positions(clock, rate), (phase == np.float32(_WAVES["Cos"])).all()
        wave = angles.map("cos") if is_cosine else _affine(angles, 1, phase).map("sin")
        terms.append(_affine(wave, height, 0))
    if slope.any() or not terms:
        terms.append(_affine(positions(clock).gathered(np.zeros(start.shape, int)), slope, 0))
    return _affine(sum(terms[1:], terms[0]), 1, start)


def _affine(x: Tensor, scale: np.ndarray | float, shift: np.ndarray | float) -> Tensor:
    x = x * scale if np.any(scale != 1) else x
    return x + shift if np.any(shift) else x


def from_sizes(operation: FromWeights, given: Sequence[object], trial: Trial) -> np.ndarray:
    pairs = zip(given, operation.axes, strict=True)
    sizes = [tf.constant(size_of(x, axis, trial), tf.int32) for x, axis in pairs]
    function = operation.function
    waves = [each for each in function.graph.get_operations() if each.type in _WAVES]
    if not trial.wave or not waves:
        return np.asarray(function(*sizes))
    places = function.inputs[: len(sizes)]
    angles = function.prune(places, [each.inputs[0] for each in waves])(*sizes)
    values = [trial.wave(np.asarray(x), _WAVES[w.type]) for x, w in zip(angles, waves, strict=True)]
    rest = function.prune(places + [each.outputs[0] for each in waves], function.outputs[0])
    return np.asarray(rest(*sizes, *map(tf.constant, values)))


def size_of(x: object, axis: int, trial: Trial) -> int:
    if isinstance(x, ByLength):
        return x.compute(trial).shape[axis]
    if isinstance(x, Displaced):
        sizes = [size_of(x.plain, each, trial) for each in range(x.plain.rank)]
        return x.laid_out(np.empty(sizes, bool)).shape[axis]
    if not isinstance(x, Tensor):
        return np.shape(np.asarray(x))[axis]
    if x.feature_axis(axis) >= 0:
        return x.features[x.feature_axis(axis)]
    return trial.others.get(x.builder.clock(x.value), trial.steps) if axis else trial.batch


def _from_arrays(node: Node, given: Sequence[object], trial: Trial) -> np.ndarray:
    arrays = [x.compute(trial) if isinstance(x, ByLength) else x for x in given]
    if trial.wave and (phase := _WAVES.get(type(node.operation).__name__)) is not None:
        return trial.wave(np.asarray(arrays[0], np.float32), phase)
    return np.asarray(node.run([tf.constant(x) for x in arrays]))


def _numbers_in(operation: FromWeights) -> list[object]:
    """Its constants, and the lengths of its tables."""
    made = operation.function.graph.get_operations()
    arrays = [tf.get_static_value(each.outputs[0]) for each in made if each.type == "Const"]
    return [*arrays, *(len(x) for x in arrays if np.ndim(x) > 1)]


def _as_count(number: object) -> int:
    if not isinstance(number, int | float | np.number | np.ndarray) or np.size(number) != 1:
        return 0
    array = np.asarray(number)
    if array.dtype.kind not in "iuf":
        return 0
    size = abs(array.item())
    return int(size) if size <= (_LONGEST_FLOAT if array.dtype.kind == "f" else 2**24) else 0
