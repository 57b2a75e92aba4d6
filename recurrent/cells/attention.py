"""The attention LSTM of GNMT (Wu et al., 2016)."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import tensorflow as tf

from compressproj.core.checks import whole_number
from compressproj.core.shapes import Shape
from compressproj.core.theta import Tensors, Theta, cast, part
from recurrent.cells.base import Step, TensorLike, Vector
from recurrent.cells.gated import GatedCell


class AttentionState(NamedTuple):
    h: tf.Tensor
    c: tf.Tensor
    context: tf.Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionLSTMCell(GatedCell):
    """An `AttentionLSTMCell` is an LSTM step whose new output attends over a memory.

    The memory is a sequence of vectors, such as an encoder's outputs. The attention is additive and
    normalised, and the gates are those of `LSTMCell`:

        h', c'     = gates(x kernel + h recurrent_kernel + context attention_kernel + bias, c)
        scores     = tanh(memory memory_kernel + h' query_kernel + score_bias) · v
        alignments = softmax(scores), over the positions that are not masked
        context'   = alignments memory

    The vector v is `score_vector`, scaled to the length `score_gain`. The state is
    `(h, c, context)`, and the output is h, `[batch, hidden_dim]`. Give `unroll` or `step` the
    result of `attend` as `constants`.

    Args:
        input_dim: The number of features in each step's input.
        hidden_dim: The number of units.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure. A
            matrix that the dict leaves out is dense. The matrices are `kernel`, `recurrent_kernel`,
            `attention_kernel`, `query_kernel` and `memory_kernel`.
        use_bias: Whether the gates have a bias.
        zoneout: The probability that a unit of the state keeps its old value at a step of training.
            Outside training, each unit keeps that share of its old value.
        activation: The activation of the candidate g and of the cell state, in place of tanh.
        recurrent_activation: The activation of the gates, in place of the sigmoid σ.
        forget_gate_bias: A constant that is added to the forget gate before its activation.
        cell_value_cap: If given, the cell state c is clipped to ± this value.
        output_nonlinearity: Whether c passes through `activation` on its way to the output.
        coupled_gates: Whether 1 − σ(f) takes the place of the input gate, which leaves three gates.
        update_dropout: The rate of the dropout on the candidate g, with a new mask at each step.
        gradient_clip: If given, the gradient of the gates' pre-activations is clipped to ± this
            value at every step, before any use.
        memory_dim: The number of features at each position of the memory, and so of the context.
        attention_dim: The size of v, and of the layer that the scores are computed from. The
            default is `hidden_dim`.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.

    Examples:
        >>> cell = rc.AttentionLSTMCell(4, 8, memory_dim=6)
        >>> theta = cell.init()
        >>> memory = cell.attend(theta, tf.ones([1, 3, 6]), mask=[[1, 1, 0]])
        >>> found, state = rc.step(
        ...     cell, theta, tf.ones([1, 4]), constants=memory, fields=["h", "alignments"]
        ... )
        >>> print(found["alignments"].numpy().round(2))
        [[0.5 0.5 0. ]]
    """

    HOISTED: ClassVar[tuple[str, ...]] = ("kernel", "memory_kernel")
    OBSERVED: ClassVar[tuple[str, ...]] = ("alignments",)

    memory_dim: int
    attention_dim: int | None = None

    def __post_init__(self) -> None:
        whole_number("memory_dim", self.memory_dim)
        if self.attention_dim is not None:
            whole_number("attention_dim", self.attention_dim)
        super().__post_init__()

    @property
    def shapes(self) -> dict[str, Shape]:
        size = self.attention_dim or self.hidden_dim
        return {
            "kernel": self.to_gates(self.input_dim),
            "recurrent_kernel": self.to_gates(self.hidden_dim),
            "attention_kernel": self.to_gates(self.memory_dim),
            "query_kernel": Shape(self.hidden_dim, size),
            "memory_kernel": Shape(self.memory_dim, size),
        }

    @property
    def vectors(self) -> dict[str, Vector]:
        size = self.shapes["query_kernel"].outputs
        return super().vectors | {
            "score_bias": Vector((size,)),
            "score_vector": Vector((size,), spread=math.sqrt(3 / size)),
            "score_gain": Vector((1,), math.sqrt(1 / size)),
        }

    @property
    def state_sizes(self) -> AttentionState:
        return AttentionState(self.hidden_dim, self.hidden_dim, self.memory_dim)

    def attend(
        self, theta: Theta, memory: TensorLike, mask: TensorLike | None = None, path: str = "auto"
    ) -> Tensors:
        """Prepares a memory once, for all the steps that attend over it.

        Args:
            theta: The cell's weights.
            memory: The vectors to attend over, `[batch, position, memory_dim]`.
            mask: `[batch, position]`, 1 at the real positions and 0 at the padded ones. By default
                all are real. A row with no real position gets a context of zeros.
            path: How the product with `memory_kernel` is computed: `"auto"`, `"native"`, `"einsum"`
                or `"reference"`.

        Returns:
            A dict of tensors, to give to `unroll` or `step` as `constants`.

        Raises:
            ValueError: If the memory or its mask has the wrong shape.
        """
        memory = tf.convert_to_tensor(memory)
        if memory.shape.rank != 3 or memory.shape[2] != self.memory_dim:
            expected = f"[batch, position, {self.memory_dim}]"
            raise ValueError(f"The memory must be {expected}, got {memory.shape}.")
        mask = tf.ones(tf.shape(memory)[:2], tf.bool) if mask is None else tf.cast(mask, tf.bool)
        if not mask.shape.is_compatible_with(memory.shape[:2]):
            raise ValueError(f"The memory's mask must be {memory.shape[:2]}, got {mask.shape}.")
        theta, (structure, shape) = cast(theta, memory.dtype), self.matrices["memory_kernel"]
        memory = tf.where(tf.expand_dims(mask, 2), memory, tf.zeros([], memory.dtype))
        keys = structure.apply(part(theta, "memory_kernel"), memory, shape, path)
        v = theta["score_gain"] * tf.math.l2_normalize(theta["score_vector"])
        return {"memory": memory, "mask": mask, "keys": keys + theta["score_bias"], "v": v}

    def step(
        self, step: Step, state0: AttentionState, projected: tf.Tensor
    ) -> tuple[AttentionState, Tensors]:
        if "keys" not in step.constants:
            raise ValueError("An attention cell needs constants=cell.attend(theta, memory, mask).")
        memory, mask, keys, v = (step.constants[k] for k in ("memory", "mask", "keys", "v"))
        z = projected + step.multiply("recurrent_kernel", state0.h)
        z += step.multiply("attention_kernel", state0.context)
        h, c, extras = self.gate(step, z, state0.c)
        query = step.multiply("query_kernel", h)
        scores = tf.einsum("bsa,a->bs", tf.tanh(keys + query[:, None]), v)
        weights = tf.nn.softmax(tf.where(mask, scores, tf.cast(scores.dtype.min, scores.dtype)))
        alignments = weights * tf.cast(mask, weights.dtype)  # A fully masked row gets zeros.
        context = tf.einsum("bs,bsm->bm", alignments, memory)
        return AttentionState(h, c, context), extras | {"query": query, "alignments": alignments}

    def step_gradient(
        self, step: Step, extras: Tensors, dstate1: AttentionState
    ) -> tuple[AttentionState, tf.Tensor, Tensors]:
        memory, keys, v = (step.constants[k] for k in ("memory", "keys", "v"))
        alignments, dcontext = extras["alignments"], dstate1.context
        weighted = alignments * tf.einsum("bm,bsm->bs", dcontext, memory)
        dscores = weighted - alignments * tf.reduce_sum(weighted, 1, keepdims=True)
        # The hidden layer is too large to keep for every step, so it is computed again.
        hidden = tf.tanh(keys + extras["query"][:, None])
        dkeys = dscores[:, :, None] * v * (1 - hidden**2)
        dh = dstate1.h + step.multiply("query_kernel", tf.reduce_sum(dkeys, 1))
        dz, dc0 = self.gate_gradient(step, extras, dh, dstate1.c)
        dconstants = {
            "memory": alignments[:, :, None] * dcontext[:, None],
            "keys": dkeys,
            "v": tf.einsum("bs,bsa->a", dscores, hidden),
        }
        dh0, dcontext0 = (step.multiply(f"{n}_kernel", dz) for n in ("recurrent", "attention"))
        return AttentionState(dh0, dc0, dcontext0), dz, dconstants
