"""What the recurrent layers share: Keras' conventions for sequences, masks and state."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from compressproj.backend import paths, tracing
from compressproj.core.theta import prefixed
from compressproj.core.values import fraction, one_of, whole_number
from compressproj.layers import StructuredLayer
from compressproj.layers.options import WeightOptions
from compressproj.structures import Dense, Structure
from compressproj.structures.matrices import Matrix
from recurrent.cells.base import Tensors, Vector
from recurrent.drivers import noise
from recurrent.drivers import unroll as driver
from recurrent.drivers.plan import Plan
from recurrent.layers.cell_view import CellView
from recurrent.layers.state import CarriedState

Sizes = tuple[int | None, ...]

SEQUENCE_OPTIONS = (
    "return_sequences",
    "return_state",
    "go_backwards",
    "stateful",
    "zero_output_for_mask",
    "supports_masking",
    "unroll",
)
_OPTIONS = ("units", "input_dim", "dropout", "recurrent_dropout", "seed", "recompute")


class RecurrentLayer(StructuredLayer):
    """Runs a `CELL` over `[batch, time, features]`. With `input_dim` it builds at once.

    It takes the options of its cell, and those of Keras' recurrent layers. `recompute` is that of
    `unroll`. Without `supports_masking` it still obeys a mask, but does not pass it on, as Keras'
    own layers do in some versions. With `unroll`, an export holds each step in place of a loop.
    """

    CELL: ClassVar[Any]
    DEFAULTS: ClassVar[dict[str, Any]] = {}  # where they are not the cell's

    def __init__(
        self,
        units: int,
        structure: Structure | str | Mapping[str, Structure | str] = Dense(),
        *,
        input_dim: int | None = None,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        zero_output_for_mask: bool = False,
        supports_masking: bool = True,
        unroll: bool = False,
        recompute: int | None = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        defaults = cell_options(self.CELL) | self.DEFAULTS
        chosen = {name: kwargs.pop(name, default) for name, default in defaults.items()}
        super().__init__(structure, **kwargs)
        for name, value in chosen.items():
            setattr(self, name, keras.activations.get(value) if _is_activation(name) else value)
        self.recompute = None if recompute is None else whole_number("recompute", recompute)
        self.units = whole_number("units", units)
        self.input_dim: int | None = None
        self.return_sequences, self.return_state = return_sequences, return_state
        self.go_backwards, self.stateful = go_backwards, stateful
        self.zero_output_for_mask, self.unroll = zero_output_for_mask, unroll
        self.dropout = fraction("dropout", dropout)
        self.recurrent_dropout = fraction("recurrent_dropout", recurrent_dropout)
        self.seed = seed
        cell = self._cell(1, Dense())  # Checks the options before the sizes are known.
        self.state_size = list(cell.state_sizes)
        if self.recurrent_dropout and "recurrent_kernel" not in cell.shapes:
            raise ValueError("recurrent_dropout needs a cell with a recurrent_kernel; remove it.")
        if self.dropout or self.recurrent_dropout or cell.dropouts or cell.zoneout:
            self.seed_generator = keras.random.SeedGenerator(seed)
        self._kernel = WeightOptions.get(kernel_initializer, kernel_regularizer, kernel_constraint)
        self._recurrent = WeightOptions.get(
            recurrent_initializer, recurrent_regularizer, recurrent_constraint
        )
        self._bias = WeightOptions.get(bias_initializer, bias_regularizer, bias_constraint)
        self.__dict__.update(self._kernel.attributes("kernel") | self._bias.attributes("bias"))
        self.__dict__.update(self._recurrent.attributes("recurrent"))
        if "bias" not in cell.vectors:
            self.bias = None
        self._state: CarriedState | None = None
        self.supports_masking = supports_masking
        self.add_weights(input_dim)

    def take_state(self, layer: keras.layers.Layer) -> None:
        for variable, value in zip(self.states or [], layer.states or [], strict=False):
            variable.assign(tf.cast(value, variable.dtype))
        if hasattr(self, "seed_generator"):
            self.seed_generator.state.assign(layer.cell.seed_generator.state)

    @property
    def cell(self) -> CellView:
        return CellView(self)

    def get_initial_state(self, batch_size: Any) -> list[tf.Tensor]:
        return [tf.zeros([batch_size, size], self.compute_dtype) for size in self.state_size]

    def make_cell(self) -> Any:
        """The cell of the built layer, which takes its `theta`."""
        return self._cell(self.input_dim, self.structure)

    @property
    def matrices(self) -> dict[str, Matrix]:
        return {} if self.input_dim is None else self.make_cell().matrices

    @property
    def states(self) -> list[keras.Variable] | None:
        """The state that a stateful layer carries to its next call."""
        return None if self._state is None else self._state.variables

    def add_weights(self, input_dim: int | None) -> None:
        """Creates `theta`, once. A stateful layer is built only when it knows its batch size."""
        if self._theta or input_dim is None:
            return
        cell, self.input_dim = self._cell(input_dim, self.structure), int(input_dim)
        for name in cell.matrices:
            like_kernel = name in (*cell.HOISTED, "projection")
            self.add_matrix(name, self._kernel if like_kernel else self._recurrent)
        for name, vector in cell.vectors.items():
            self.add_vector(
                name, vector.shape, self.bias_options() if name == "bias" else _plain(vector)
            )
        self.built = not self.stateful

    def build(self, sequences_shape: Sizes, initial_state_shape: Any = None) -> None:
        if len(sequences_shape) != 3 or sequences_shape[-1] is None:
            raise ValueError(f"The input must be [batch, time, features], got {sequences_shape}.")
        self.add_weights(sequences_shape[-1])
        if self.stateful and self._state is None:
            if sequences_shape[0] is None:
                raise ValueError(
                    f"stateful=True needs a fixed batch size, got the shape {sequences_shape}; "
                    "use keras.Input(batch_shape=...)."
                )
            self._state = CarriedState(sequences_shape[0], self.state_size, self.variable_dtype)

    def call(
        self,
        sequences: tf.Tensor,
        initial_state: Any = None,
        mask: tf.Tensor | None = None,
        training: bool = False,
    ) -> Any:
        return self.run(sequences, initial_state, mask, training)

    def run(
        self,
        sequences: tf.Tensor,
        initial_state: Any,
        mask: Any,
        training: bool,
        constants: Tensors | None = None,
        more: tuple[str, ...] = (),
    ) -> Any:
        """`call`, with constants for the cell, and `more` fields to return after the output."""
        if self.unroll and sequences.shape[1] is None:
            raise ValueError(
                f"unroll=True needs a fixed number of steps, got the shape {sequences.shape}; "
                "give that number to keras.Input."
            )
        mask, state = _flags(mask), self.states if initial_state is None else initial_state
        outputs, final = self.unrolled(sequences, state, mask, training, constants, more)
        fields = (final._fields[0], *more)
        for variable, value in zip(self.states or [], final, strict=False):
            variable.assign(tf.cast(value, self.variable_dtype))
        results = [
            self._sequence(outputs[name], mask) for name in fields[not self.return_sequences :]
        ]
        if not self.return_sequences:
            results.insert(0, self._last(final, mask))
        results += final if self.return_state else []
        return tuple(results) if len(results) > 1 else results[0]

    def unrolled(
        self,
        sequences: tf.Tensor,
        state: Any,
        mask: tf.Tensor | None,
        training: bool,
        constants: Tensors | None = None,
        more: tuple[str, ...] = (),
    ) -> tuple[Tensors, Any]:
        """The stacked fields and the final state, as the driver gives them."""
        x, cell = keras.ops.cast(sequences, self.compute_dtype), self.make_cell()
        scales = self._dropout_scales(cell, x) if training else {}
        if "kernel" in scales and scales["kernel"].shape.rank == 2:  # A cell may have several.
            x *= scales.pop("kernel")[:, None]
        # An export would stack the outputs even where nothing reads them.
        stacked = self.return_sequences or not tracing.exporting()
        noisy = training and (cell.dropouts or cell.zoneout)
        plan = Plan(
            cell,
            paths.resolve(self.compute_path, x.dtype),
            (*cell.state_sizes._fields[:stacked], *more),
            reverse=self.go_backwards,
            time_major=False,
            key=noise.key(self.seed_generator.next()) if noisy else None,
            scales=scales,
            written_out=self.unroll,
        )
        flags = {"padding": None if mask is None else ~mask}
        return driver.run(plan, self.tapped_theta(), x, flags, state, self.recompute, constants)

    def stream(self, chunk: tf.Tensor, state: list[tf.Tensor], mask: Any) -> tuple[Any, Any]:
        """What `call` gives for the next part of a sequence begun from zeros, and the state."""
        mask = _flags(mask)
        outputs, final = self.unrolled(chunk, state, mask, training=False)
        output = outputs[final._fields[0]] if self.return_sequences else final[0]
        if mask is not None and self.zero_output_for_mask:
            output = (
                self._sequence(output, mask) if self.return_sequences else self._last(final, mask)
            )
        return (output, *final) if self.return_state else output, final

    def reset_state(self) -> None:
        for variable in self.states or []:
            variable.assign(tf.zeros(variable.shape, variable.dtype))

    def reset_states(self) -> None:
        self.reset_state()

    def dense_names(self) -> list[str]:
        """The order of `to_dense`: Keras' three weights, and then any others."""
        names = dict.fromkeys(key.partition("/")[0] for key in self.theta)
        first = [name for name in ("kernel", "recurrent_kernel", "bias") if name in names]
        return [*first, *(name for name in names if name not in first)]

    def to_dense(self) -> list[tf.Tensor]:
        """The weights as the matching Keras layer holds them; a projection comes last."""
        theta = self.theta
        return [
            tf.convert_to_tensor(theta[name]) if name in theta else self.dense_matrix(name)
            for name in self.dense_names()
        ]

    def load_dense(self, *weights: Any, **named: Any) -> None:
        """Takes the closest weights that the structure can hold, in the order of `to_dense`.

        They may be given by name too. What is left out, or None, stays as it is.
        """
        first = weights[0] if weights else named.get("kernel")
        self.add_weights(None if first is None else np.shape(first)[0])
        names = self.dense_names()
        if any(extra is not None for extra in weights[len(names) :]):
            raise ValueError(f"{self.name!r} has only the weights {names}, got {len(weights)}.")
        named = {one_of("weight", k, names): v for k, v in named.items() if v is not None}
        self.load_arrays(dict(zip(names, weights, strict=False)) | named)

    def compute_output_shape(self, sequences_shape: Sizes, initial_state_shape: Any = None) -> Any:
        states = [(sequences_shape[0], size) for size in self.state_size]
        output = (*sequences_shape[:2], self.state_size[0]) if self.return_sequences else states[0]
        return (output, *states) if self.return_state else output

    def compute_mask(self, _: Any, mask: Any) -> Any:
        output = tf.nest.flatten(mask)[0] if self.return_sequences else None
        return [output, *(None for _ in self.state_size)] if self.return_state else output

    def get_config(self) -> dict[str, Any]:
        config = {name: getattr(self, name) for name in (*SEQUENCE_OPTIONS, *_OPTIONS)}
        for name in cell_options(self.CELL):
            value = getattr(self, name)
            config[name] = keras.activations.serialize(value) if _is_activation(name) else value
        config |= self._kernel.config("kernel") | self._recurrent.config("recurrent")
        return super().get_config() | config | self._bias.config("bias")

    def tapped_theta(self) -> dict[str, Any]:
        theta = self.theta
        for name in self.matrices:
            theta |= prefixed(name, self.tapped(theta, name))
        return theta

    @property
    def drops_by_gate(self) -> bool:
        """Whether each gate has dropout masks of its own."""
        return False

    def bias_options(self) -> WeightOptions:
        return self._bias

    def _cell(self, input_dim: int | None, structure: Any) -> Any:
        options = {name: getattr(self, name) for name in cell_options(self.CELL)}
        sizes = (input_dim, self.units) if self.CELL.HOISTED else (self.units,)
        return self.CELL(*sizes, structure, **options)

    def _dropout_scales(self, cell: Any, x: tf.Tensor) -> Tensors:
        """One draw for all steps of a sequence, by the name of the matrix that reads the result."""

        def draw(size: int | None, rate: float) -> tf.Tensor:
            ones = tf.ones([tf.shape(x)[0], size], x.dtype)
            count = cell.shapes["recurrent_kernel"].groups if self.drops_by_gate else 1
            masks = [
                keras.random.dropout(ones, rate, seed=self.seed_generator) for _ in range(count)
            ]
            return tf.stack(masks) if count > 1 else masks[0]

        scales = {"kernel": draw(self.input_dim, self.dropout)} if self.dropout else {}
        if self.recurrent_dropout:
            size = cell.shapes["recurrent_kernel"].inputs
            scales["recurrent_kernel"] = draw(size, self.recurrent_dropout)
        return scales

    def _sequence(self, outputs: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """Keras gives outputs in the order computed, and zeros before the first real step."""
        if mask is not None:
            if not self.zero_output_for_mask:
                mask = tf.cumsum(tf.cast(mask, tf.int32), 1, reverse=self.go_backwards) > 0
            outputs = tf.where(tf.expand_dims(mask, 2), outputs, tf.zeros([], outputs.dtype))
        return tf.reverse(outputs, [1]) if self.go_backwards else outputs

    def _last(self, final: Any, mask: tf.Tensor | None) -> tf.Tensor:
        """The last step of `_sequence`."""
        if mask is None:
            return final[0]
        if self.zero_output_for_mask:
            mask = mask[:, :1] if self.go_backwards else mask[:, -1:]
        real = tf.reduce_any(mask, 1, keepdims=True)
        return tf.where(real, final[0], tf.zeros([], final[0].dtype))


def _flags(mask: Any) -> tf.Tensor | None:
    """Keras' mask as `bool[batch, time]`. It may come in a list, or with a last axis of 1."""
    mask = tf.nest.flatten(mask)[0]
    if mask is None:
        return None
    mask = tf.cast(mask, tf.bool)
    return mask[:, :, 0] if mask.shape.rank == 3 and mask.shape[2] == 1 else mask


def cell_options(cell: type) -> dict[str, Any]:
    """The arguments of a cell's class that follow the structure, with their defaults."""
    return {field.name: field.default for field in dataclasses.fields(cell)[3:] if field.init}


def _is_activation(name: str) -> bool:
    return name in ("activation", "recurrent_activation")


def _plain(vector: Vector) -> WeightOptions:
    _, initial, spread = vector
    if spread:
        return WeightOptions(keras.initializers.RandomUniform(initial - spread, initial + spread))
    return WeightOptions(keras.initializers.Constant(initial))
