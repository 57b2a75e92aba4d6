"""What `unroll` needs to know about a cell."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.core.checks import fraction, whole_number
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Draw, Tensors, Theta, prefixed
from compressproj.structures import Dense, Structure
from compressproj.structures.base import checked_variables
from compressproj.structures.matrices import Matrix, arrange
from compressproj.structures.scheduled import update_theta

# Each cell has its own type for these two.
State = Any  # a named tuple of [batch, size] tensors, whose first field is the output
Projected = Any  # what `Cell.project` makes of the inputs: a tensor, or a nest of tensors

TensorLike: TypeAlias = tf.types.experimental.TensorLike  # a tensor, an array, a list or a number
Multiply = Callable[[str, tf.Tensor], tf.Tensor]  # the product with the matrix of that name


class NativeStep(NamedTuple):
    """A step as the native loop takes it."""

    gates: kernels.Gates
    bias: tf.Tensor
    norm: kernels.Norm | None = None


class Vector(NamedTuple):
    """A `Vector` declares a weight of a cell that is not a matrix, such as a bias or a gain.

    A cell lists these by name in its property `vectors`. The step reads their values in
    `step.constants`, and `step_gradient` returns their gradients under the same names.

    Args:
        shape: The shape of the weight.
        initial: The value at which every entry starts.
        spread: If not zero, a uniform draw within ± this value is added to each entry's start.

    Examples:
        >>> rc.LSTMCell(4, 8, layer_norm="gates").vectors["gate_gain"]
        Vector(shape=(32,), initial=1.0, spread=0.0)
    """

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
    """A `Cell` describes one step of a recurrent network, and is the base class of all cells.

    A cell is immutable and holds no weights. The weights are in `theta`, a flat dict that `init`
    makes. Run a cell with `unroll`, or make a Keras layer of it with `RNN`.

    To write a cell of your own, subclass `Cell` as a frozen dataclass that defines:

    - `shapes`, a property: a dict from each matrix's name to its `cp.Shape`. The matrix named
        `kernel` multiplies the inputs of all steps at once, before the loop.
    - `state_sizes`, a property: the state's named tuple, holding the size of each field. The first
        field is the cell's output.
    - `step` and `step_gradient`, the forward and the backward step. `check_gradient` tests that
        they agree.

    Args:
        input_dim: The number of features in each step's input.
        hidden_dim: The number of units.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure. A
            matrix that the dict leaves out is dense. The names are the keys of `shapes`.
        use_bias: Whether the cell has a bias.
        zoneout: The probability that a unit of the state keeps its old value at a step of training.
            Outside training, each unit keeps that share of its old value.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.

    Examples:
        >>> cell = rc.ElmanCell(4, 8, {"recurrent_kernel": cp.LowRank(2)})
        >>> isinstance(cell, rc.Cell), cell.state_sizes
        (True, HiddenState(h=8))
        >>> sorted(cell.init())
        ['bias', 'kernel/w', 'recurrent_kernel/u', 'recurrent_kernel/v']
    """

    HOISTED: ClassVar[tuple[str, ...]] = ("kernel",)  # the matrices that no step multiplies by
    BIAS: ClassVar[str] = "bias"  # the vector to which a layer's `bias_initializer` etc. apply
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
    def gate_titles(self) -> tuple[str, ...]:
        """What a report calls the gates, in the order of the outputs. By default it counts them."""
        return ()

    @property
    @abc.abstractmethod
    def state_sizes(self) -> State:
        """The state's named tuple, holding the size of each field."""

    @abc.abstractmethod
    def step(self, step: Step, state0: State, projected: Projected) -> tuple[State, Tensors]:
        """Computes the next state from the previous one.

        A subclass defines this method, and `unroll` calls it. To take a single step yourself, use
        `rc.step`.

        Args:
            step: What the driver lends to the step. `step.multiply(name, x)` is the product of x
                and the matrix of that name. `step.constants` holds the cell's vectors, and the
                `constants` that `unroll` was given.
            state0: The previous state, a named tuple of `[batch, size]` tensors.
            projected: This step's input after its projection. By default that is `x kernel + bias`,
                of the shape `[batch, outputs]`.

        Returns:
            The next state, and a dict of extras, which are the tensors that `step_gradient` needs.
        """

    @abc.abstractmethod
    def step_gradient(
        self, step: Step, extras: Tensors, dstate1: State
    ) -> tuple[State, Projected, Tensors]:
        """Takes the gradient back through one step.

        The method must call `step.multiply` once for each product of the forward step, last first.
        The driver makes the gradients of the matrices from those calls.

        Args:
            step: As in the forward step, except that `step.multiply(name, dy)` multiplies by the
                transpose of the matrix.
            extras: The extras that the forward step returned.
            dstate1: The gradient of the next state, a named tuple of `[batch, size]` tensors.

        Returns:
            The gradient of `state0`, the gradient of `projected`, and a dict with the gradient of
                each entry of `step.constants` that the forward step read.
        """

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
        """Draws new weights for the cell, whose matrices start with Glorot's variance.

        Args:
            seed: The seed of the draw. The same seed gives the same weights.

        Returns:
            `theta`, a flat dict of tensors under keys such as `"kernel/w"` and `"bias"`.
        """
        rng, theta = np.random.default_rng(seed), Arrays()
        for name, (structure, shape) in self.matrices.items():
            stddev = math.sqrt(2 / (shape.inputs + shape.outputs))
            theta |= prefixed(name, structure.init(shape, Draw(rng, stddev)))
        for name, (sizes, initial, spread) in self.vectors.items():
            theta[name] = (initial + rng.uniform(-spread, spread, sizes)).astype(np.float32)
        return {key: tf.constant(value) for key, value in theta.items()}

    def update(self, theta: Theta, step: TensorLike) -> Tensors:
        """Advances the schedules of the cell's structures, such as those of pruning.

        Args:
            theta: The cell's weights, which are left unchanged.
            step: The training step to advance to.

        Returns:
            A new `theta`, with the schedules at `step`.

        Raises:
            ValueError: If a structure needs the gradient of its matrix, as one with `RigL` does.
                Train such a structure in a layer, with `cp.update`.
        """
        for structure, shape in self.matrices.values():
            if any(variable.probe for variable in structure.variables(shape).values()):
                raise ValueError(f"{structure} needs a layer to keep its gradient; use cp.update.")
        return dict(theta) | update_theta(self.matrices, theta, tf.convert_to_tensor(step))
