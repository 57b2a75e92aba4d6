"""What the recurrent layers share: Keras' conventions for sequences, masks and state."""

from typing import Any, TypeAlias

import keras
import tensorflow as tf

from compressproj.backend import paths
from compressproj.compat import tracing
from compressproj.core.checks import fraction, whole_number
from compressproj.core.nests import Nest
from compressproj.core.theta import Tensors, cast
from compressproj.layers import watching
from compressproj.layers.options import WeightOptions
from compressproj.structures import Dense
from compressproj.structures.matrices import Structures
from recurrent.cells.base import Cell, State
from recurrent.drivers import arguments, native_loop, noise
from recurrent.drivers import unroll as driver
from recurrent.drivers.arguments import Settings, StateLike
from recurrent.layers import matrix_inputs
from recurrent.layers.conventions import (
    CarriedState,
    CellView,
    mask_flags,
    masked_last,
    masked_sequence,
)
from recurrent.layers.weights import CellWeights

Sizes = tuple[int | None, ...]
Outputs: TypeAlias = tf.Tensor | tuple[tf.Tensor, ...]  # the output, alone or before the state

SEQUENCE_OPTIONS = (
    "return_sequences",
    "return_state",
    "go_backwards",
    "stateful",
    "zero_output_for_mask",
    "supports_masking",
    "unroll",
)
_OPTIONS = ("dropout", "recurrent_dropout", "seed", "recompute")


class RecurrentLayer(CellWeights):
    """`RecurrentLayer` is the base class of the recurrent layers, and defines their shared options.

    A layer owns the weights of a cell, and runs that cell by Keras' conventions. Call it as
    `layer(sequences, initial_state=None, mask=None, training=False)`, with sequences of the shape
    `[batch, time, features]` and a mask `[batch, time]` that is true on the real steps. The result
    is the last output, `[batch, units]`, or with `return_sequences` all outputs,
    `[batch, time, units]`.

    `to_dense` and `load_dense` give and take the weights as plain matrices. `Elman`, `GRU` and
    `LSTM` also have `export_weights` and `import_weights`, for the weights of other systems. Build
    one of the subclasses, or `RNN` for a cell of your own, and not this class itself.

    Args:
        units: The number of units, which is the cell's `hidden_dim`.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure. A
            matrix that the dict leaves out is dense. A structure may be given as its text.
        input_dim: The number of input features. If it is given, the layer creates its weights at
            once, and otherwise at the first call.
        return_sequences: Whether to return the outputs of all steps, and not only the last.
        return_state: Whether the fields of the final state, each `[batch, size]`, follow the output
            in a tuple.
        go_backwards: Whether to run from the last step to the first. As in Keras, the outputs are
            in the order in which they were computed.
        stateful: Whether each call starts from the final state of the call before, until
            `reset_state()`. The batch size must then be fixed.
        zero_output_for_mask: Whether a masked step outputs zeros. Otherwise it repeats the previous
            output, or gives zeros before the first real step.
        supports_masking: Whether the layer passes its mask on to the next layer. With False it
            still obeys the mask, as Keras' own layers do in some versions.
        unroll: Whether an export holds each step, and no loop. The number of steps must then be
            fixed.
        recompute: If n is given, only every n-th state is kept for the gradient, and the others are
            computed again. That trades time for memory.
        dropout: The rate of the dropout on the inputs. All steps of a sequence share one mask.
        recurrent_dropout: The rate of the dropout on what `recurrent_kernel` multiplies. All steps
            of a sequence share one mask.
        seed: The seed of the masks of dropout and zoneout.
        kernel_initializer: The initialiser of the matrices on the inputs, of an attention layer's
            `memory_kernel`, and of an LSTM's `projection`.
        recurrent_initializer: The initialiser of all other matrices.
        bias_initializer: The initialiser of the vector named `bias`, or by the cell's `BIAS`.
        kernel_regularizer: The regulariser of the matrices that `kernel_initializer` covers. A
            regulariser sees each matrix in its dense form.
        recurrent_regularizer: The regulariser of all other matrices.
        bias_regularizer: The regulariser of `bias`.
        kernel_constraint: The constraint on the matrices that `kernel_initializer` covers. A
            constraint needs a structure that stores the whole matrix, such as `Dense` or `Pruned`.
        recurrent_constraint: The constraint on all other matrices.
        bias_constraint: The constraint on `bias`.
        **kwargs: The options of the layer's cell, such as `use_bias` and `zoneout`; `path`, as for
            `rc.unroll`; and the arguments of any Keras layer, such as `name` and `dtype`.

    Raises:
        ValueError: If a size or an option is out of range, or an option is given for a weight
            that the cell lacks, such as `recurrent_dropout` without a `recurrent_kernel`. Building
            or calling the layer raises if a structure does not fit its matrix or its constraint, or
            if `stateful` or `unroll` lacks its fixed size.

    Examples:
        >>> layer = rc.LSTM(8, cp.LowRank(2), return_sequences=True, return_state=True)
        >>> outputs, h, c = layer(tf.ones([2, 5, 4]))
        >>> print(outputs.shape, h.shape, c.shape)
        (2, 5, 8) (2, 8) (2, 8)
        >>> [tuple(weight.shape) for weight in layer.to_dense()]
        [(4, 32), (8, 32), (32,)]
    """

    def __init__(
        self,
        units: int,
        structure: Structures = Dense(),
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
        kernel_initializer: keras.Initializer | str = "glorot_uniform",
        recurrent_initializer: keras.Initializer | str = "orthogonal",
        bias_initializer: keras.Initializer | str = "zeros",
        kernel_regularizer: keras.Regularizer | str | None = None,
        recurrent_regularizer: keras.Regularizer | str | None = None,
        bias_regularizer: keras.Regularizer | str | None = None,
        kernel_constraint: keras.constraints.Constraint | str | None = None,
        recurrent_constraint: keras.constraints.Constraint | str | None = None,
        bias_constraint: keras.constraints.Constraint | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, structure, **kwargs)
        self.recompute = None if recompute is None else whole_number("recompute", recompute)
        self.return_sequences, self.return_state = return_sequences, return_state
        self.go_backwards, self.stateful = go_backwards, stateful
        self.zero_output_for_mask, self.unroll = zero_output_for_mask, unroll
        self.dropout = fraction("dropout", dropout)
        self.recurrent_dropout = fraction("recurrent_dropout", recurrent_dropout)
        self.seed = seed
        cell = self._cell(1, Dense())  # This checks the options before the sizes are known.
        self.state_size = list(cell.state_sizes)
        if self.recurrent_dropout and "recurrent_kernel" not in cell.shapes:
            raise ValueError("recurrent_dropout needs a cell with a recurrent_kernel; remove it.")
        self._is_random = any([self.dropout, self.recurrent_dropout, cell.dropouts, cell.zoneout])
        if self._is_random:
            self.seed_generator = keras.random.SeedGenerator(seed)
        # The initializers draw their seeds after the generator, which a seeded run depends on.
        self._set_weight_options(
            cell,
            WeightOptions.get(kernel_initializer, kernel_regularizer, kernel_constraint),
            WeightOptions.get(recurrent_initializer, recurrent_regularizer, recurrent_constraint),
            WeightOptions.get(bias_initializer, bias_regularizer, bias_constraint),
        )
        if "bias" not in cell.vectors:
            self.bias = None
        self._state: CarriedState | None = None
        self.supports_masking = supports_masking
        self.add_weights(input_dim)

    def take_state(self, layer: keras.layers.Layer) -> None:
        for variable, value in zip(self.states or [], layer.states or [], strict=False):
            variable.assign(tf.cast(value, variable.dtype))
        if self._is_random:
            self.seed_generator.state.assign(layer.cell.seed_generator.state)

    @property
    def cell(self) -> CellView:
        return CellView(self)

    def get_initial_state(self, batch_size: tf.Tensor | int) -> list[tf.Tensor]:
        return [tf.zeros([batch_size, size], self.compute_dtype) for size in self.state_size]

    @property
    def states(self) -> list[keras.Variable] | None:
        """The state that a stateful layer carries to its next call."""
        return None if self._state is None else self._state.variables

    def build(self, sequences_shape: Sizes, initial_state_shape: Nest = None) -> None:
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
        initial_state: StateLike | None = None,
        mask: tf.Tensor | None = None,
        training: bool = False,
    ) -> Outputs:
        return self.run(sequences, initial_state, mask, training)

    def run(
        self,
        sequences: tf.Tensor,
        initial_state: StateLike | None,
        mask: Nest,
        training: bool,
        constants: Tensors | None = None,
        more: tuple[str, ...] = (),
    ) -> Outputs:
        """`call`, with constants for the cell, and `more` fields to return after the output."""
        if self.unroll and sequences.shape[1] is None:
            raise ValueError(
                f"unroll=True needs a fixed number of steps, got the shape {sequences.shape}; "
                "give that number to keras.Input."
            )
        mask = mask_flags(mask)
        state = self.states if initial_state is None else initial_state
        outputs, final = self.unrolled(sequences, state, mask, training, constants, more)
        for variable, value in zip(self.states or [], final, strict=False):
            variable.assign(tf.cast(value, self.variable_dtype))
        masking = (mask, self.go_backwards, self.zero_output_for_mask)
        results = [masked_sequence(outputs[name], *masking) for name in more]
        results.insert(0, self._output(outputs, final, mask))
        results += final if self.return_state else []
        return tuple(results) if len(results) > 1 else results[0]

    def unrolled(
        self,
        sequences: tf.Tensor,
        state: StateLike | None,
        mask: tf.Tensor | None,
        training: bool,
        constants: Tensors | None = None,
        more: tuple[str, ...] = (),
    ) -> tuple[Tensors, State]:
        """The stacked fields and the final state, as the driver gives them."""
        x, cell = keras.ops.cast(sequences, self.compute_dtype), self.make_cell()
        scales = self._dropout_scales(cell, x) if training else {}
        if "kernel" in scales and scales["kernel"].shape.rank == 2:  # A cell may have several.
            x *= scales.pop("kernel")[:, None]
        noisy = training and (cell.dropouts or cell.zoneout)
        key = noise.key(self.seed_generator.next()) if noisy else None
        settings = self._settings(cell, more, key=key, scales=scales)
        flags = {"padding": None if mask is None else ~mask}
        theta = self.tapped_theta()

        def run(settings: Settings) -> tuple[Tensors, State]:
            return driver.run(settings, theta, x, flags, state, self.recompute, constants)

        outputs, final = run(settings)
        if watching.is_watched(self):
            given = arguments.theta(cell, theta, constants, x.dtype)
            state0, h = arguments.initial_state(settings, state, x), outputs[final._fields[0]]
            for product in matrix_inputs.of_call(settings, given, x, mask, state0, h, run):
                watching.show(self, *product)
        return outputs, final

    def loop_choice(self) -> tuple[bool, str | None]:
        cell = self.make_cell()
        try:
            settings = self._settings(cell)
        except ValueError as refusal:  # The path that was asked for cannot run here.
            return False, str(refusal)
        chosen = native_loop.choose(settings, cast(self.theta, tf.float32))
        return (False, chosen) if isinstance(chosen, str) else (True, None)

    def stream(self, chunk: tf.Tensor, state: list[tf.Tensor], mask: Nest) -> tuple[Outputs, State]:
        """What `call` gives for the next part of a sequence begun from zeros, and the state."""
        mask = mask_flags(mask)
        outputs, final = self.unrolled(chunk, state, mask, training=False)
        output = outputs[final._fields[0]] if self.return_sequences else final[0]
        if mask is not None and self.zero_output_for_mask:
            output = self._output(outputs, final, mask)
        return (output, *final) if self.return_state else output, final

    def reset_state(self) -> None:
        for variable in self.states or []:
            variable.assign(tf.zeros(variable.shape, variable.dtype))

    def reset_states(self) -> None:
        self.reset_state()

    def compute_output_shape(
        self, sequences_shape: Sizes, initial_state_shape: Nest = None
    ) -> Nest:
        states = [(sequences_shape[0], size) for size in self.state_size]
        output = (*sequences_shape[:2], self.state_size[0]) if self.return_sequences else states[0]
        return (output, *states) if self.return_state else output

    def compute_mask(self, _: Nest, mask: Nest) -> Nest:
        output = tf.nest.flatten(mask)[0] if self.return_sequences else None
        return [output, *(None for _ in self.state_size)] if self.return_state else output

    def get_config(self) -> dict[str, Any]:
        config = {name: getattr(self, name) for name in (*SEQUENCE_OPTIONS, *_OPTIONS)}
        return super().get_config() | config

    @property
    def drops_by_gate(self) -> bool:
        """Whether each gate has dropout masks of its own."""
        return False

    def _output(self, outputs: Tensors, final: State, mask: tf.Tensor | None) -> tf.Tensor:
        masking = (mask, self.go_backwards, self.zero_output_for_mask)
        if self.return_sequences:
            return masked_sequence(outputs[final._fields[0]], *masking)
        return masked_last(final[0], *masking)

    def _settings(self, cell: Cell, more: tuple[str, ...] = (), **noisy: Any) -> Settings:
        """The driver's settings for a call here and now."""
        dtype = tf.as_dtype(self.compute_dtype)
        # An export would stack the outputs even where nothing reads them.
        stacked = self.return_sequences or not tracing.exporting()
        output = cell.state_sizes._fields[:1] if stacked else ()
        return Settings(
            cell,
            dtype,
            self.compute_path,
            paths.resolve(self.compute_path, dtype),
            (*output, *more),
            reverse=self.go_backwards,
            time_major=False,
            written_out=self.unroll,
            **noisy,
        )

    def _dropout_scales(self, cell: Cell, x: tf.Tensor) -> Tensors:
        """One draw for all steps of a sequence, by the name of the matrix that reads the result."""

        def draw(size: int | None, rate: float) -> tf.Tensor:
            ones = tf.ones([tf.shape(x)[0], size], x.dtype)
            count = cell.shapes["recurrent_kernel"].groups if self.drops_by_gate else 1
            drawn = [
                keras.random.dropout(ones, rate, seed=self.seed_generator) for _ in range(count)
            ]
            return tf.stack(drawn) if count > 1 else drawn[0]

        scales = {"kernel": draw(self.input_dim, self.dropout)} if self.dropout else {}
        if self.recurrent_dropout:
            size = cell.shapes["recurrent_kernel"].inputs
            scales["recurrent_kernel"] = draw(size, self.recurrent_dropout)
        return scales
