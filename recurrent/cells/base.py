"""What `unroll` needs to know about a cell."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Draw, Theta, prefixed
from compressproj.core.values import fraction, whole_number
from compressproj.structures import Dense, Structure
from compressproj.structures.base import checked_variables
from compressproj.structures.matrices import Matrix, arrange
from compressproj.structures.scheduled import update_theta

# Each cell has its own type for these two.
State = Any  # a named tuple of [batch, size] tensors, whose first field is the output
Projected = Any  # what `Cell.project` makes of the inputs: a tensor, or a nest of tensors

TensorLike: TypeAlias = tf.types.experimental.TensorLike  # a tensor, an array, a list or a number
Tensors = dict[str, tf.Tensor]
Multiply = Callable[[str, tf.Tensor], tf.Tensor]  # the product with the matrix of that name
CellClass = TypeVar("CellClass", bound="type[Cell]")


class NativeStep(NamedTuple):
    """A step as the native loop takes it."""

    gates: kernels.Gates
    bias: tf.Tensor
    norm: kernels.Norm | None = None


_SELF_CONTAINED: set[type] = set()


class Vector(NamedTuple):
    """A weight that is no matrix. It starts at `initial`, plus a uniform draw within ±`spread`."""

    shape: tuple[int, ...]
    initial: float = 0.0
    spread: float = 0.0


class Step(NamedTuple):
    """What the driver lends to one step.

    `multiply(name, x)` is the product with a matrix, or in `step_gradient` with its transpose. The
    driver notes both arguments, and makes the weight gradients from them after the loop. So
    `step_gradient` calls it once for each call that `step` made, last first.
    """

    multiply: Multiply
    constants: Tensors  # the cell's vectors, and what `unroll` was given under this name
    noise: Tensors

    def dropout(self, name: str, x: tf.Tensor) -> tf.Tensor:
        """Applies one of the cell's `dropouts` while training, to a value or to its gradient."""
        return x * self.noise[name] if name in self.noise else x


@dataclasses.dataclass(frozen=True)
class Cell(abc.ABC):
    """An immutable description of one step. Its weights are in a flat `theta`.

    A subclass is a frozen dataclass that defines `shapes`, `state_sizes`, `step` and
    `step_gradient`. `structure` may be a dict from a matrix's name to its structure. With
    `zoneout`, each unit of the state keeps its old value with that probability while training, and
    that share of it otherwise.
    """

    HOISTED: ClassVar[tuple[str, ...]] = ("kernel",)  # the matrices that no step multiplies by
    OBSERVED: ClassVar[tuple[str, ...]] = ()  # the extras that `unroll` can return, as `fields`
    # The native loop does the work of these methods, and never calls them.
    STEP_METHODS: ClassVar[tuple[str, ...]] = ("project", "step", "step_gradient")

    input_dim: int
    hidden_dim: int
    structure: Structure | Mapping[str, Structure] = Dense()
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    zoneout: float = 0.0

    def __init_subclass__(cls) -> None:
        """A subclass that changes the step gives up the native loop that it would inherit."""
        newer = list(itertools.takewhile(lambda base: "native" not in vars(base), cls.__mro__))
        changed = [name for name in cls.STEP_METHODS if any(name in vars(base) for base in newer)]

        def native(self: Cell, constants: Tensors) -> NativeStep | str:
            return f"{cls.__name__} has its own {changed[0]}, which the native loop would ignore."

        if changed and cls.native is not Cell.native:
            cls.native = native  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        if self.HOISTED:
            whole_number("input_dim", self.input_dim)
        whole_number("hidden_dim", self.hidden_dim)
        fraction("zoneout", self.zoneout)
        for structure, shape in self.matrices.values():
            checked_variables(structure, shape)

    @property
    @abc.abstractmethod
    def shapes(self) -> dict[str, Shape]:
        """The sizes of each matrix, by name."""

    @property
    @abc.abstractmethod
    def state_sizes(self) -> State:
        """The state's named tuple, holding the size of each field."""

    @abc.abstractmethod
    def step(self, step: Step, state0: State, projected: Projected) -> tuple[State, Tensors]:
        """The next state, and the extras that the gradient needs."""

    @abc.abstractmethod
    def step_gradient(
        self, step: Step, extras: Tensors, dstate1: State
    ) -> tuple[State, Projected, Tensors]:
        """The gradients of `state0`, of `projected`, and of the constants that `step` read."""

    @property
    def vectors(self) -> dict[str, Vector]:
        return {"bias": Vector((self.shapes["kernel"].outputs,))} if self.use_bias else {}

    @property
    def dropouts(self) -> dict[str, tuple[int, float]]:
        """The size and rate of each dropout that is drawn anew for every step."""
        return {}

    def project(self, step: Step, x: tf.Tensor) -> Projected:
        """What is computed from the inputs of all steps at once. Autodiff gives its gradient."""
        projected = step.multiply("kernel", x)
        return projected + step.constants["bias"] if self.use_bias else projected

    def native(self, constants: Tensors) -> NativeStep | str:
        """The step as the native loop takes it, or else a sentence that says why it cannot."""
        return f"The native loop runs Elman, LSTM and GRU cells, and not {type(self).__name__}."

    @functools.cached_property
    def matrices(self) -> dict[str, Matrix]:
        return arrange(self.structure, self.shapes)

    @property
    def inner_matrices(self) -> list[str]:
        """The names of the matrices that a step multiplies by."""
        return [name for name in self.matrices if name not in self.HOISTED]

    def init(self, seed: int = 0) -> Tensors:
        """A new `theta`, whose matrices have Glorot's variance."""
        rng, theta = np.random.default_rng(seed), Arrays()
        for name, (structure, shape) in self.matrices.items():
            stddev = math.sqrt(2 / (shape.inputs + shape.outputs))
            theta |= prefixed(name, structure.init(shape, Draw(rng, stddev)))
        for name, (sizes, initial, spread) in self.vectors.items():
            theta[name] = (initial + rng.uniform(-spread, spread, sizes)).astype(np.float32)
        return {key: tf.constant(value) for key, value in theta.items()}

    def update(self, theta: Theta, step: TensorLike) -> Tensors:
        """`theta` with its schedules advanced to `step`."""
        for structure, shape in self.matrices.values():
            if any(variable.probe for variable in structure.variables(shape).values()):
                raise ValueError(f"{structure} needs a layer to keep its gradient; use cp.update.")
        return dict(theta) | update_theta(self.matrices, theta, tf.convert_to_tensor(step))


def self_contained(kind: CellClass) -> CellClass:
    """Promises that a class's steps read no tensor but those that the driver gives them.

    The driver then skips its search for captured tensors. A subclass does not inherit the promise.
    """
    _SELF_CONTAINED.add(kind)
    return kind


def is_self_contained(cell: Cell) -> bool:
    return type(cell) in _SELF_CONTAINED
