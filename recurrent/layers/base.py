"""What the recurrent layers share: Keras' conventions for sequences, masks and state."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj.layers import StructuredLayer
from compressproj.layers.base import shared_config
from compressproj.layers.options import WeightOptions
from compressproj.matrices import Matrix, prefixed
from compressproj.structures import Dense, Structure
from compressproj.values import fraction, whole_number
from recurrent.cells.base import Cell
from recurrent.drivers import unroll
from recurrent.layers import foreign

Sizes = tuple[int | None, ...]

_SEQUENCE_OPTIONS = (
    "return_sequences",
    "return_state",
    "go_backwards",
    "stateful",
    "zero_output_for_mask",
)
_CELL_OPTIONS = ("units", "activation", "use_bias", "dropout", "recurrent_dropout", "seed")


class RecurrentLayer(StructuredLayer):
    """Runs a cell over `[batch, time, features]`. A subclass defines `make_cell`."""

    KERAS_OPTIONS: tuple[str, ...] = ()  # those of its counterpart's cell that not all cells have

    def __init__(
        self,
        units: int,
        structure: Structure | str | Mapping[str, Structure | str] = Dense(),
        *,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        zero_output_for_mask: bool = False,
        activation: Any = "tanh",
        use_bias: bool = True,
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
        super().__init__(structure, **kwargs)
        self.units = whole_number("units", units)
        self.input_dim: int | None = None
        self.return_sequences, self.return_state = return_sequences, return_state
        self.go_backwards, self.stateful = go_backwards, stateful
        self.zero_output_for_mask = zero_output_for_mask
        self.activation, self.use_bias = keras.activations.get(activation), use_bias
        self.dropout = fraction("dropout", dropout)
        self.recurrent_dropout = fraction("recurrent_dropout", recurrent_dropout)
        self.seed = seed
        if self.dropout or self.recurrent_dropout:
            self.seed_generator = keras.random.SeedGenerator(seed)
        self._kernel = WeightOptions.get(kernel_initializer, kernel_regularizer, kernel_constraint)
        self._recurrent = WeightOptions.get(
            recurrent_initializer, recurrent_regularizer, recurrent_constraint
        )
        self._bias = WeightOptions.get(bias_initializer, bias_regularizer, bias_constraint)
        self._state: _CarriedState | None = None
        self.supports_masking = True

    @classmethod
    def like(cls, layer: keras.layers.Layer, structure: Any) -> Any:
        weights = ["kernel", "recurrent", "bias"]
        config = shared_config(layer.cell, [*_CELL_OPTIONS, *cls.KERAS_OPTIONS], weights)
        config |= shared_config(layer, _SEQUENCE_OPTIONS, [])
        return cls(structure=structure, input_dim=layer.cell.kernel.shape[0], **config)

    def take_state(self, layer: keras.layers.Layer) -> None:
        for variable, value in zip(self.states or [], layer.states or [], strict=False):
            variable.assign(tf.cast(value, variable.dtype))

    def make_cell(self, input_dim: int) -> Cell:
        raise NotImplementedError

    @property
    def state_size(self) -> list[int]:
        raise NotImplementedError

    @property
    def matrices(self) -> dict[str, Matrix]:
        return self.make_cell(self.input_dim).matrices if self.input_dim else {}

    @property
    def states(self) -> list[keras.Variable] | None:
        """The state that a stateful layer carries to its next call."""
        return None if self._state is None else self._state.fields()

    def add_weights(self, input_dim: int | None) -> None:
        """Creates `theta`, once. A stateful layer is built only when it knows its batch size."""
        if self._theta or input_dim is None:
            return
        self.input_dim = whole_number("input_dim", input_dim)
        for name in self.matrices:
            self.add_matrix(name, self._recurrent if name == "recurrent_kernel" else self._kernel)
        if self.use_bias:
            self.add_vector("bias", self.matrices["kernel"].shape.outputs, self._bias_options())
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
            self._state = _CarriedState(sequences_shape[0], self.state_size, self.variable_dtype)

    def call(
        self,
        sequences: tf.Tensor,
        initial_state: Any = None,
        mask: tf.Tensor | None = None,
        training: bool = False,
    ) -> Any:
        x = keras.ops.cast(sequences, self.compute_dtype)
        mask = tf.nest.flatten(mask)[0]
        mask = None if mask is None else tf.cast(mask, tf.bool)
        scale = None
        if training and self.dropout:
            x *= self._dropout_scale(x, self.input_dim, self.dropout)[:, None]
        if training and self.recurrent_dropout:
            scale = self._dropout_scale(x, self.state_size[0], self.recurrent_dropout)
        outputs, final = unroll.run(
            self.make_cell(self.input_dim or 0),
            self._tapped_theta(),
            x,
            padding=None if mask is None else ~mask,
            state0=self.states if initial_state is None else initial_state,
            reverse=self.go_backwards,
            path=self.compute_path,
            time_major=False,
            recurrent_scale=scale,
        )
        for variable, value in zip(self.states or [], final, strict=False):
            variable.assign(tf.cast(value, self.variable_dtype))
        output = self._sequence(outputs, mask) if self.return_sequences else self._last(final, mask)
        return (output, *final) if self.return_state else output

    def reset_state(self) -> None:
        for variable in self.states or []:
            variable.assign(tf.zeros(variable.shape, variable.dtype))

    def reset_states(self) -> None:
        self.reset_state()

    def to_dense(self) -> list[tf.Tensor]:
        """The weights as the matching Keras layer holds them; a projection comes last."""
        bias = [tf.convert_to_tensor(self.theta["bias"])] if self.use_bias else []
        kernel, recurrent_kernel, *others = map(self.dense_matrix, self.matrices or ["kernel"])
        return [kernel, recurrent_kernel, *bias, *others]

    def load_dense(self, kernel: Any, recurrent_kernel: Any, bias: Any = None) -> None:
        """Takes the closest weights that the structure can hold. Without `bias`, keeps its own."""
        self.add_weights(np.shape(kernel)[0])
        self.load_arrays({"kernel": kernel, "recurrent_kernel": recurrent_kernel, "bias": bias})

    def export_weights(self, system: str) -> dict[str, np.ndarray]:
        """The dense weights under the names, and in the gate order, of another system.

        `system` is "keras" or "pytorch", and for an LSTM also "lingvo", "quagga" or "caffe2".
        """
        return foreign.export(self._foreign_kind(), system, self._by_name())

    def import_weights(self, system: str, weights: Mapping[str, Any]) -> None:
        """The inverse of `export_weights`, for a built layer. Takes the closest that fit."""
        self.load_arrays(foreign.read(self._foreign_kind(), system, weights, self._by_name()))

    def _foreign_kind(self) -> str:
        raise ValueError(f"No other system has a {type(self).__name__}; use to_dense.")

    def _by_name(self) -> dict[str, np.ndarray]:
        vectors = {key: np.asarray(value) for key, value in self.theta.items() if "/" not in key}
        return {name: np.asarray(self.dense_matrix(name)) for name in self.matrices} | vectors

    def compute_output_shape(self, sequences_shape: Sizes, initial_state_shape: Any = None) -> Any:
        states = [(sequences_shape[0], size) for size in self.state_size]
        output = (*sequences_shape[:2], self.state_size[0]) if self.return_sequences else states[0]
        return (output, *states) if self.return_state else output

    def compute_mask(self, _: Any, mask: Any) -> Any:
        output = tf.nest.flatten(mask)[0] if self.return_sequences else None
        return [output, *(None for _ in self.state_size)] if self.return_state else output

    def get_config(self) -> dict[str, Any]:
        config = {name: getattr(self, name) for name in (*_SEQUENCE_OPTIONS, *_CELL_OPTIONS)}
        config["input_dim"] = self.input_dim
        config["activation"] = keras.activations.serialize(self.activation)
        config |= self._kernel.config("kernel") | self._recurrent.config("recurrent")
        return super().get_config() | config | self._bias.config("bias")

    def _tapped_theta(self) -> dict[str, Any]:
        theta = self.theta
        for name in self.matrices:
            theta |= prefixed(name, self.tapped(theta, name))
        return theta

    def _bias_options(self) -> WeightOptions:
        return self._bias

    def _dropout_scale(self, x: tf.Tensor, size: int | None, rate: float) -> tf.Tensor:
        """One draw for all steps of a sequence."""
        ones = tf.ones([tf.shape(x)[0], size], x.dtype)
        return keras.random.dropout(ones, rate, seed=self.seed_generator)

    def _sequence(self, outputs: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """Keras gives outputs in the order computed, and zeros before the first real step."""
        if mask is not None:
            if not self.zero_output_for_mask:
                mask = tf.cumsum(tf.cast(mask, tf.int32), 1, reverse=self.go_backwards) > 0
            outputs = tf.where(mask[:, :, None], outputs, tf.zeros([], outputs.dtype))
        return tf.reverse(outputs, [1]) if self.go_backwards else outputs

    def _last(self, final: Any, mask: tf.Tensor | None) -> tf.Tensor:
        """The last step of `_sequence`."""
        if mask is None:
            return final[0]
        if self.zero_output_for_mask:
            mask = mask[:, :1] if self.go_backwards else mask[:, -1:]
        real = tf.reduce_any(mask, 1, keepdims=True)
        return tf.where(real, final[0], tf.zeros([], final[0].dtype))


class _CarriedState(keras.layers.Layer):
    """The state of a stateful layer: saved with the model, but no part of `theta`."""

    def __init__(self, batch: int, sizes: list[int], dtype: str) -> None:
        super().__init__(name="state", dtype=dtype)
        for size in sizes:
            self.add_weight(shape=(batch, size), initializer="zeros", trainable=False)
        self.built = True

    def fields(self) -> list[keras.Variable]:
        return self.weights


def runs_cell(layer: keras.layers.Layer, stock: type, cell: type) -> bool:
    """Whether `layer` is the `stock` layer, or `keras.layers.RNN` around its `cell`."""
    return type(layer) in (stock, keras.layers.RNN) and type(layer.cell) is cell
