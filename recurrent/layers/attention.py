"""The layer of the attention LSTM."""

from typing import Any

import keras
import tensorflow as tf

from compressproj.structures import Dense
from recurrent.cells.attention import AttentionLSTMCell
from recurrent.drivers.arguments import StateLike
from recurrent.drivers.loop import Nest
from recurrent.layers.base import Outputs, Sizes
from recurrent.layers.gated import GatedLayer
from recurrent.layers.weights import Structures


@keras.saving.register_keras_serializable("compressproj")
class AttentionLSTM(GatedLayer):
    """`layer(sequences, memory)` runs `AttentionLSTMCell`. Its state is `[h, c, context]`.

    With `return_attention`, the contexts and the alignments of all steps follow the output. To
    decode, call it on one step at a time, with `return_state` and `initial_state`.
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
        masks = [output, *[tf.nest.flatten(mask)[0]] * 2 * self.return_attention, *states]
        return masks if len(masks) > 1 else output

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"return_attention": self.return_attention}
