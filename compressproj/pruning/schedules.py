"""Schedules: sparsity as a function of the step."""

import abc
import dataclasses
import math
import numbers
from typing import Any

import tensorflow as tf

from compressproj.values import Value, fraction, whole_number


@dataclasses.dataclass(frozen=True, repr=False)
class Schedule(Value, abc.ABC):
    """Steps may be numbers, which give floats, or tensors, which give float64 tensors."""

    @abc.abstractmethod
    def __call__(self, step: Any) -> Any:
        """The curve at `step`."""

    @abc.abstractmethod
    def target(self, step: Any) -> Any:
        """The sparsity that masks have at `step`: the curve at the last update, or 0 before any."""


@dataclasses.dataclass(frozen=True, repr=False)
class Polynomial(Schedule):
    """`s(t) = final + (initial − final) · (1 − clip((t − begin) / (end − begin), 0, 1)) ^ power`.

    Masks follow it at `begin_step`, every `frequency` steps from there, and at `end_step`.
    """

    final: float
    _: dataclasses.KW_ONLY
    end_step: int
    begin_step: int = 0
    initial: float = 0.0
    power: float = 3
    frequency: int = 100

    def __post_init__(self) -> None:
        begin_step = whole_number("begin_step", self.begin_step, minimum=0)
        power = self.power
        if isinstance(power, bool) or not isinstance(power, numbers.Real) or not 0 < power < 1e6:
            raise ValueError(f"power must be a positive number, got {power!r}.")
        self._set(
            final=fraction("The final sparsity", self.final),
            initial=fraction("The initial sparsity", self.initial),
            begin_step=begin_step,
            end_step=whole_number("end_step", self.end_step, minimum=begin_step),
            frequency=whole_number("frequency", self.frequency),
            power=math.floor(power) if power % 1 == 0 else float(power),
        )
        if self.initial > self.final:
            raise ValueError(
                f"initial={self.initial} is above the final sparsity {self.final}, but pruned "
                "weights do not return; lower it."
            )

    def __call__(self, step: Any) -> Any:
        step = as_float(step)
        left = (self.end_step - step) / max(self.end_step - self.begin_step, 1)
        left = select(left < 0, 0.0, select(left > 1, 1.0, left))
        return self.final + (self.initial - self.final) * left**self.power

    def target(self, step: Any) -> Any:
        step = as_float(step)
        on_grid = step - (step - self.begin_step) % self.frequency
        last_update = select(step >= self.end_step, step, on_grid)
        return select(step < self.begin_step, 0.0, self(last_update))


def as_float(step: Any) -> Any:
    """A float for a number; a float64 tensor for a tensor or variable."""
    if isinstance(step, numbers.Real):
        return float(step)
    return tf.cast(tf.convert_to_tensor(step), tf.float64)


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`tf.where` that keeps plain numbers plain, so that they need no session."""
    if not tf.is_tensor(condition):
        return if_true if condition else if_false
    return tf.where(condition, *(tf.convert_to_tensor(v, tf.float64) for v in (if_true, if_false)))
