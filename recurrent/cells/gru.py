"""The GRU cell, in both of Keras' forms."""

import dataclasses

import tensorflow as tf

from compressproj import kernels
from compressproj.core.shapes import Shape
from compressproj.core.theta import Tensors
from compressproj.layers.options import ActivationLike
from recurrent.cells.activations import Activation
from recurrent.cells.base import Cell, NativeStep, Step, Vector
from recurrent.cells.elman import HiddenState


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRUCell(Cell):
    """A `GRUCell` is one step of the gated recurrent unit, in either of Keras' two forms.

    With `x_z, x_r, x_g = split(x kernel + bias)`, and U for `recurrent_kernel`:

        z, r = σ(x_z + h U_z), σ(x_r + h U_r)
        g    = tanh(x_g + r · (h U_g)), or tanh(x_g + (r · h) U_g) without reset_after
        h'   = z · h + (1 − z) · g

    The state is `(h,)`, and h is also the output, `[batch, hidden_dim]`.

    Args:
        input_dim: The number of features in each step's input.
        hidden_dim: The number of units.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure. A
            matrix that the dict leaves out is dense. The matrices are `kernel` and
            `recurrent_kernel`.
        use_bias: Whether the cell has a bias.
        zoneout: The probability that a unit of the state keeps its old value at a step of training.
            Outside training, each unit keeps that share of its old value.
        activation: The activation of the candidate g, in place of tanh.
        recurrent_activation: The activation of the gates z and r, in place of the sigmoid σ.
        reset_after: Whether the reset gate r applies after the product with U. If so, `bias` has a
            second row, which is added to `h U`. If not, a step multiplies twice by the whole of U,
            and so is slower.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.

    Examples:
        >>> cell = rc.GRUCell(4, 8, cp.LowRank(2))
        >>> theta = cell.init()
        >>> outputs, final = rc.unroll(cell, theta, tf.ones([5, 2, 4]))
        >>> print(outputs.shape, theta["bias"].shape)
        (5, 2, 8) (2, 24)
    """

    activation: ActivationLike = "tanh"
    recurrent_activation: ActivationLike = "sigmoid"
    reset_after: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._activations()

    @property
    def shapes(self) -> dict[str, Shape]:
        sizes = {"kernel": self.input_dim, "recurrent_kernel": self.hidden_dim}
        return {name: Shape(inputs, 3 * self.hidden_dim, 3) for name, inputs in sizes.items()}

    @property
    def gate_titles(self) -> tuple[str, ...]:
        return "update", "reset", "candidate"

    @property
    def vectors(self) -> dict[str, Vector]:
        rows = (2,) if self.reset_after else ()
        return {"bias": Vector((*rows, 3 * self.hidden_dim))} if self.use_bias else {}

    @property
    def state_sizes(self) -> HiddenState:
        return HiddenState(self.hidden_dim)

    def native(self, constants: Tensors) -> NativeStep | str:
        gate, update = self._activations()
        refusal = gate.refusal("recurrent_activation", "sigmoid") or update.refusal("activation")
        if refusal:
            return refusal
        kind = "gru" if self.reset_after else "reset-first gru"
        return NativeStep(kernels.Gates(kind, str(update.name)), self.joined_bias(constants))

    def joined_bias(self, constants: Tensors) -> tf.Tensor:
        """The bias of each gate, and with `reset_after` then the one that r multiplies."""
        bias = constants.get("bias", tf.zeros([(3 + self.reset_after) * self.hidden_dim]))
        if self.use_bias and self.reset_after:  # Only the candidate's two biases must stay apart.
            gates, candidate = tf.split(bias, [2 * self.hidden_dim, self.hidden_dim], 1)
            bias = tf.concat([tf.reduce_sum(gates, 0), tf.reshape(candidate, [-1])], 0)
        return bias

    def project(self, step: Step, x: tf.Tensor) -> tf.Tensor:
        if self.use_bias and self.reset_after:
            return step.multiply("kernel", x) + step.constants["bias"][0]
        return super().project(step, x)

    def step(
        self, step: Step, state0: HiddenState, projected: tf.Tensor
    ) -> tuple[HiddenState, Tensors]:
        (gate, update), h0 = self._activations(), state0.h
        recurrent = step.multiply("recurrent_kernel", h0)
        if self.use_bias and self.reset_after:
            recurrent += step.constants["bias"][1]
        (x_z, x_r, x_g), (h_z, h_r, h_g) = tf.split(projected, 3, -1), tf.split(recurrent, 3, -1)
        x_z, x_r = x_z + h_z, x_r + h_r
        z, r = gate(x_z), gate(x_r)
        if self.reset_after:
            x_g += r * h_g
        else:
            x_g += tf.split(step.multiply("recurrent_kernel", r * h0), 3, -1)[2]
        g = update(x_g)
        extras = {"z": gate.saved(x_z, z), "r": gate.saved(x_r, r), "g": update.saved(x_g, g)}
        return HiddenState(z * h0 + (1 - z) * g), extras | {"h0": h0, "h_g": h_g}

    def step_gradient(
        self, step: Step, extras: Tensors, dstate1: HiddenState
    ) -> tuple[HiddenState, tf.Tensor, Tensors]:
        (gate, update), h0, dh = self._activations(), extras["h0"], dstate1.h
        z, r, g = gate.restore(extras["z"]), gate.restore(extras["r"]), update.restore(extras["g"])
        dx_z = gate.gradient(extras["z"], dh * (h0 - g))
        dx_g, dh0 = update.gradient(extras["g"], dh * (1 - z)), dh * z
        if self.reset_after:
            dr, dh_g = dx_g * extras["h_g"], dx_g * r
        else:
            dh_g = tf.zeros_like(dx_g)
            dreset = step.multiply("recurrent_kernel", tf.concat([dh_g, dh_g, dx_g], -1))
            dr, dh0 = dreset * h0, dh0 + dreset * r
        dx_r = gate.gradient(extras["r"], dr)
        drecurrent, dconstants = tf.concat([dx_z, dx_r, dh_g], -1), {}
        if self.use_bias and self.reset_after:
            dconstants["bias"] = tf.pad(tf.reduce_sum(drecurrent, 0)[None], [(1, 0), (0, 0)])
        dh0 += step.multiply("recurrent_kernel", drecurrent)
        return HiddenState(dh0), tf.concat([dx_z, dx_r, dx_g], -1), dconstants

    def _activations(self) -> tuple[Activation, Activation]:
        return Activation.get(self.recurrent_activation), Activation.get(self.activation)
