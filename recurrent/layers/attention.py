"""The layer of the attention LSTM."""

from typing import Any

import keras
import tensorflow as tf

from compressproj.core.nests import Nest
from compressproj.structures import Dense
from compressproj.structures.matrices import Structures
from recurrent.cells.attention import AttentionLSTMCell
from recurrent.drivers.arguments import StateLike
from recurrent.layers.base import Outputs, Sizes
from recurrent.layers.gated import GatedLayer


@keras.saving.register_keras_serializable("compressproj")
class AttentionLSTM(GatedLayer):
    """`AttentionLSTM` is an LSTM layer that attends over a memory, such as an encoder's outputs.

    Call it as `layer(sequences, memory)`, with sequences `[batch, time, features]` and a memory
    `[batch, position, memory_dim]`. The result is `[batch, units]`, or with `return_sequences`
    `[batch, time, units]`. The layer obeys the Keras masks of both inputs, which a call may also
    give as `sequences_mask` and `memory_mask`.

    The layer runs `AttentionLSTMCell`, and its state is `[h, c, context]`. To decode, call the
    layer on one step at a time, with `return_state` and `initial_state`.

    Args:
        units: The number of units.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure.
            `AttentionLSTMCell` lists the names.
        memory_dim: The number of features at each position of the memory.
        return_attention: Whether the contexts `[batch, time, memory_dim]` and the alignments
            `[batch, time, position]` of all steps follow the output, before any state. No gradient
            flows through the returned alignments.
        unit_forget_bias: Whether the forget gate's bias starts at 1, as in Keras.
        **options: The options of `AttentionLSTMCell`, such as `attention_dim`, and those of
            `RecurrentLayer`, such as `return_sequences`.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.
            A call raises if the memory or its mask has the wrong shape.

    Examples:
        >>> layer = rc.AttentionLSTM(8, memory_dim=6, return_attention=True)
        >>> output, contexts, alignments = layer(tf.ones([2, 5, 4]), tf.ones([2, 3, 6]))
        >>> print(output.shape, contexts.shape, alignments.shape)
        (2, 8) (2, 5, 6) (2, 5, 3)
    """

    CELL = AttentionLSTMCell

    def __init__(
        self,
        units: int,
        structure: Structures = Dense(),
        *,
        memory_dim: int,
        return_attention: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(units, structure, memory_dim=memory_dim, **options)
        self.return_attention = return_attention

    def build(self, sequences_shape: Sizes) -> None:  # type: ignore[override]
        super().build(sequences_shape)

    def call(  # type: ignore[override]
        self,
        sequences: tf.Tensor,
        memory: tf.Tensor,
        initial_state: StateLike | None = None,
        sequences_mask: tf.Tensor | None = None,
        memory_mask: tf.Tensor | None = None,
        training: bool = False,
    ) -> Outputs:
        memory = keras.ops.cast(memory, self.compute_dtype)
        cell: AttentionLSTMCell = self.make_cell()  # type: ignore[assignment]
        constants = cell.attend(self.tapped_theta(), memory, memory_mask, self.compute_path)
        more = ("context", "alignments") if self.return_attention else ()
        return self.run(sequences, initial_state, sequences_mask, training, constants, more)

    def compute_output_shape(  # type: ignore[override]
        self, sequences_shape: Sizes, memory_shape: Sizes
    ) -> Nest:
        shapes = super().compute_output_shape(sequences_shape)
        if not self.return_attention:
            return shapes
        output, *states = shapes if self.return_state else [shapes]
        more = [(*sequences_shape[:2], size) for size in (self.memory_dim, memory_shape[1])]
        return (output, *more, *states)

    def compute_mask(self, sequences: Nest, mask: Nest) -> Nest:
        output, *states = tf.nest.flatten(super().compute_mask(sequences, mask))
        of_steps = tf.nest.flatten(mask)[0]
        masks = (
            [output, of_steps, of_steps, *states] if self.return_attention else [output, *states]
        )
        return masks if len(masks) > 1 else output

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"return_attention": self.return_attention}
