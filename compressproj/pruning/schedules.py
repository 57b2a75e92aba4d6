"""Schedules: sparsity as a function of the step."""

import abc
import bisect
import dataclasses
import itertools
import math
import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from compressproj.compat import tracing
from compressproj.core.checks import fraction, whole_number
from compressproj.core.parsable import Parsable, fitted_default
from compressproj.core.theta import Number

LAST_STEP = 2**31 - 1
# By default masks are updated at least this often along a ramp, and at most this many steps apart.
_UPDATES, _MOST_STEPS_APART = 50, 100

_TFMOT_SCHEDULES = "tensorflow_model_optimization.python.core.sparsity.keras.pruning_schedule"


@dataclasses.dataclass(frozen=True, repr=False)
class Schedule(Parsable, abc.ABC):
    """A schedule gives `Pruned` its sparsity at each training step. Subclass this to add your own.

    A subclass is a frozen dataclass that defines `__call__(step)`, which returns a sparsity in
    `[0, 1)`. It must give a float for a number, and a float64 tensor for a tensor. Unlike a plain
    function of the step, a subclass can be saved with a model, and can run under XLA.

    `schedule(step)` is the curve. `schedule.target(step)` is the sparsity that masks have at that
    step, which lags behind the curve if masks are updated only at some steps.

    Examples:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True, repr=False)
        ... class HalfLife(cp.Schedule):
        ...     def __call__(self, step):
        ...         return 0.8 * (1 - 0.5 ** (step / 100))
        >>> HalfLife()(100)
        0.4
    """

    @abc.abstractmethod
    def __call__(self, step: Number) -> Number:
        """The curve at `step`."""

    def target(self, step: Number) -> Number:
        """The sparsity that masks have at `step`: the curve at the last update, or 0 before any."""
        return self(step)


Sparsity = float | Schedule | Callable[[int], float]


@dataclasses.dataclass(frozen=True, repr=False)
class Polynomial(Schedule):
    """This schedule raises the sparsity along a polynomial: by default fast at first, then slowly.

    At step t the curve is `final + (initial − final) · (1 − p) ^ power`, where the progress is
    `p = clip((t − begin_step) / (end_step − begin_step), 0, 1)`. Masks follow the curve at
    `begin_step`, every `frequency` steps from there, and at `end_step`.

    Args:
        final: The sparsity from `end_step` on, in `[0, 1)`.
        end_step: The training step at which the sparsity reaches `final`.
        begin_step: The step of the first mask update. Until then the matrix is dense.
        initial: The sparsity at `begin_step`, from 0 to `final`.
        power: The positive exponent: 3 gives a cubic, and 1 a straight line.
        frequency: The number of steps between mask updates. By default it is a fiftieth of the
            steps from `begin_step` to `end_step`, but at least 1 and at most 100.

    Raises:
        ValueError: If an argument is out of its range, or `end_step` is before `begin_step`.

    Examples:
        >>> schedule = cp.Polynomial(0.5, end_step=200)
        >>> schedule
        Polynomial(0.5, end_step=200, frequency=4)
        >>> [schedule.target(step) for step in (3, 100, 103, 200)]
        [0.0, 0.4375, 0.4375, 0.5]
    """

    final: float
    _: dataclasses.KW_ONLY
    end_step: int
    begin_step: int = 0
    initial: float = 0.0
    power: float = 3
    frequency: int = fitted_default(formerly=100)

    def __post_init__(self) -> None:
        begin_step = whole_number("begin_step", self.begin_step, minimum=0)
        end_step = whole_number("end_step", self.end_step, minimum=begin_step)
        frequency = self._or_default("frequency", frequency_for(end_step - begin_step))
        power = self.power
        if isinstance(power, bool) or not isinstance(power, numbers.Real) or not 0 < power < 1e6:
            raise ValueError(f"power must be a positive number, got {power!r}.")
        self._set(
            final=fraction("The final sparsity", self.final),
            initial=fraction("The initial sparsity", self.initial),
            begin_step=begin_step,
            end_step=end_step,
            frequency=whole_number("frequency", frequency),
            power=math.floor(power) if power % 1 == 0 else float(power),
        )
        if self.initial > self.final:
            raise ValueError(
                f"initial={self.initial} is above the final sparsity {self.final}, but pruned "
                "weights do not return; lower it."
            )

    def __call__(self, step: Number) -> Number:
        step = as_float(step)
        left = (self.end_step - step) / max(self.end_step - self.begin_step, 1)
        left = select(left < 0, 0.0, select(left > 1, 1.0, left))
        return self.final + (self.initial - self.final) * left**self.power

    def target(self, step: Number) -> Number:
        return _at_last_update(self, step)


@dataclasses.dataclass(frozen=True, repr=False)
class OneShot(Schedule):
    """This schedule leaves a matrix dense until one step, and then prunes it all at once.

    Args:
        sparsity: The sparsity from `step` on, in `[0, 1)`.
        step: The training step at which the matrix is pruned.

    Raises:
        ValueError: If `sparsity` is out of its range, or `step` is negative or not a whole number.

    Examples:
        >>> schedule = cp.OneShot(0.9, step=100)
        >>> schedule(99), schedule(100)
        (0.0, 0.9)
    """

    sparsity: float
    step: int

    def __post_init__(self) -> None:
        sparsity, step = fraction("sparsity", self.sparsity), whole_number("step", self.step, 0)
        self._set(sparsity=sparsity, step=step)

    def __call__(self, step: Number) -> Number:
        return select(as_float(step) < self.step, 0.0, self.sparsity)


@dataclasses.dataclass(frozen=True, repr=False)
class Stepwise(Schedule):
    """This schedule raises the sparsity in stages, at the training steps that you list.

    Args:
        stages: Pairs of `(step, sparsity)`. Each sparsity, in `[0, 1)`, holds from its step on.
            Before the first step the matrix is dense.

    Raises:
        ValueError: If `stages` is not one or more such pairs, the steps do not rise, or a sparsity
            falls.

    Examples:
        >>> schedule = cp.Stepwise([(100, 0.5), (200, 0.9)])
        >>> [schedule(step) for step in (0, 100, 150, 200)]
        [0.0, 0.5, 0.5, 0.9]
    """

    stages: tuple[tuple[int, float], ...]

    def __post_init__(self) -> None:
        given = self.stages
        pairs = isinstance(given, tuple | list) and all(
            isinstance(p, tuple | list) and len(p) == 2 for p in given
        )
        if not given or not pairs:
            raise ValueError(f"stages must be pairs of a step and a sparsity, got {given!r}.")
        stages = tuple((whole_number("A step", t, 0), fraction("A sparsity", s)) for t, s in given)
        if any(a[0] >= b[0] or a[1] > b[1] for a, b in itertools.pairwise(stages)):
            raise ValueError(f"Steps must rise and sparsities must not fall, got {given!r}.")
        self._set(stages=stages)

    def __call__(self, step: Number) -> Number:
        sparsity = 0.0
        for first, value in self.stages:
            sparsity = select(as_float(step) < first, sparsity, value)
        return sparsity


@dataclasses.dataclass(frozen=True, repr=False)
class Window(Schedule):
    """This schedule follows another one, but updates the masks only at certain steps.

    Masks take the sparsity of `curve` at `begin_step`, every `frequency` steps after that, and for
    the last time at `end_step`.

    Args:
        curve: The schedule to follow: a `Schedule`, one of tfmot's, or a function of the step.
        begin_step: The training step of the first mask update. Until then the matrix is dense.
        end_step: The step of the last mask update. By default the updates never end.
        frequency: The number of steps between mask updates. By default it is a fiftieth of the
            steps over which `curve` rises within the window, but at least 1 and at most 100.

    Raises:
        ValueError: If `curve` is not a schedule, a step is negative or not a whole number,
            `frequency` is below 1, or `end_step` is before `begin_step`.

    Examples:
        >>> line = cp.Polynomial(0.5, end_step=100, power=1)
        >>> schedule = cp.Window(line, begin_step=25, end_step=75, frequency=25)
        >>> [schedule.target(step) for step in (24, 25, 60, 100)]
        [0.0, 0.125, 0.25, 0.375]
    """

    curve: Schedule
    _: dataclasses.KW_ONLY
    begin_step: int = 0
    end_step: int = LAST_STEP
    frequency: int = fitted_default(formerly=100)

    def __post_init__(self) -> None:
        curve = as_schedule(self.curve)
        if curve is None:
            raise ValueError(f"curve must be a schedule, got {self.curve!r}.")
        begin_step = whole_number("begin_step", self.begin_step, minimum=0)
        end_step = whole_number("end_step", self.end_step, minimum=begin_step)
        frequency = self.frequency
        if frequency is None:  # Only then is a user's function called here.
            ramp = _steps_of_rise(curve, begin_step, end_step)
            frequency = self._or_default("frequency", frequency_for(ramp))
        self._set(
            curve=curve,
            begin_step=begin_step,
            end_step=end_step,
            frequency=whole_number("frequency", frequency),
        )

    def __call__(self, step: Number) -> Number:
        return self.curve(step)

    def target(self, step: Number) -> Number:
        return _at_last_update(self, step)


@dataclasses.dataclass(frozen=True, repr=False)
class _Function(Schedule):
    """A Python function of the step. It runs outside the graph, so not under XLA."""

    function: Callable[[int], float]

    def __call__(self, step: Number) -> Number:
        if not tf.is_tensor(step):
            return fraction(f"The sparsity at step {step}", float(self.function(int(step))))
        sparsity = tf.numpy_function(lambda t: np.float64(self(t)), [step], tf.float64)
        return tf.ensure_shape(sparsity, [])

    def __repr__(self) -> str:
        return f"<{getattr(self.function, '__name__', 'function')}>"


class _TfmotCurve:
    """A user's subclass of tfmot's `PruningSchedule`, as the sparsity at its last mask update.

    It is called with a step, and answers whether to prune then, and to what sparsity.
    """

    def __init__(self, schedule: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]) -> None:
        self.schedule, self.__name__ = schedule, type(schedule).__name__
        end = getattr(schedule, "end_step", -1)
        self._end = end if end >= 0 else LAST_STEP
        self._targets: list[float] = []  # by step, as far as it has been asked

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TfmotCurve) and other.schedule is self.schedule

    def __hash__(self) -> int:
        return id(self.schedule)

    def __call__(self, step: int) -> float:
        if step >= self._end:  # As with our schedules, the last update is never missed.
            return self._ask(self._end)[1]
        for earlier in range(len(self._targets), step + 1):
            due, sparsity = self._ask(earlier)
            before = self._targets[-1] if earlier else 0.0
            self._targets.append(sparsity if due else before)
        return self._targets[step]

    def _ask(self, step: int) -> tuple[bool, float]:
        with tracing.eagerly():
            due, sparsity = self.schedule(tf.constant(step, tf.int64))
            return bool(due), round(float(sparsity), 6)  # It is a float32.


def as_schedule(given: object) -> Schedule | None:
    """The schedule for one of ours, one of tfmot's, or a function; None for anything else."""
    if isinstance(given, Schedule):
        return given
    tfmot = sys.modules.get(_TFMOT_SCHEDULES)  # Whoever holds one of its schedules has imported it.
    if tfmot and isinstance(given, tfmot.PruningSchedule):
        if type(given) in (tfmot.ConstantSparsity, tfmot.PolynomialDecay):
            return from_tfmot_config(given.get_config())
        return _Function(_TfmotCurve(given))
    return _Function(given) if callable(given) and not isinstance(given, type) else None


def from_tfmot_config(described: dict[str, Any]) -> Schedule:
    kind, config = described["class_name"], described["config"]
    if kind == "ConstantSparsity":
        final, begin = config["target_sparsity"], config["begin_step"]
        return Polynomial(final, initial=final, begin_step=begin, end_step=begin)
    if kind != "PolynomialDecay":
        raise ValueError(f"tfmot's schedule {kind} is unknown; give a function of the step.")
    shared = {key: config[key] for key in ("begin_step", "end_step", "power", "frequency")}
    return Polynomial(config["final_sparsity"], initial=config["initial_sparsity"], **shared)


def frequency_for(ramp: int, updates: int = _UPDATES, most: int = _MOST_STEPS_APART) -> int:
    """The steps between updates, so that a ramp of so many steps has at least `updates`."""
    return min(max(ramp // updates, 1), most)


def _steps_of_rise(curve: Schedule, begin: int, end: int) -> int:
    """How long `curve` takes to reach its value at `end`, as far as that decides a frequency."""
    begin = max(begin, getattr(curve, "begin_step", 0))  # A user's schedule may have one too.
    steps = range(begin, min(end, begin + _UPDATES * _MOST_STEPS_APART))
    return bisect.bisect_left(steps, curve(end), key=curve)


def _at_last_update(schedule: Polynomial | Window, step: Number) -> Number:
    step, begin = as_float(step), schedule.begin_step
    on_grid = step - (step - begin) % schedule.frequency
    last_update = select(step >= schedule.end_step, float(schedule.end_step), on_grid)
    return select(step < begin, 0.0, schedule(select(step < begin, float(begin), last_update)))


def as_float(step: Number) -> Number:
    """A float for a number; a float64 tensor for a tensor or variable."""
    if isinstance(step, numbers.Real):
        return float(step)
    return tf.cast(tf.convert_to_tensor(step), tf.float64)


def select(condition: bool | tf.Tensor, if_true: Number, if_false: Number) -> Number:
    """`tf.where` that keeps plain numbers plain, so that they need no session."""
    if not tf.is_tensor(condition):
        return if_true if condition else if_false
    return tf.where(condition, *(tf.convert_to_tensor(v, tf.float64) for v in (if_true, if_false)))


def as_step(step: Number) -> tf.Tensor:
    """The step as updates compute with it: in int32, and no later than `LAST_STEP`."""
    return tf.cast(tf.minimum(tf.cast(step, tf.int64), LAST_STEP), tf.int32)
