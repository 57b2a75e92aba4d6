"""Makes the recurrent layers known to the graph of a model, and to the exports."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from compressproj.core.nests import Nest
from compressproj.export import formats
from compressproj.models import nodes
from recurrent.layers.base import RecurrentLayer

formats.RULE_MODULES.append("recurrent.layers.lowering")


@nodes.register(RecurrentLayer)
class RecurrentNode(nodes.LayerNode):
    """A call of a recurrent layer, which carries the fields of its cell's state."""

    @property
    def own_state_sizes(self) -> tuple[int, ...]:
        return tuple(self.operation.state_size)

    @property
    def runs_backwards(self) -> bool:
        return bool(self.operation.go_backwards)

    def unroll(self) -> None:
        self.operation.unroll = True

    def stream(
        self, call: Callable[..., Nest], state: list[tf.Tensor], *positional: Nest, **named: Nest
    ) -> tuple[Nest, Sequence[tf.Tensor]]:
        layer, (chunk, *others) = self.operation, positional
        others += [value for name, value in named.items() if name not in ("mask", "training")]
        if any(other is not None for other in others):
            raise ValueError("it is given a state or a memory")
        state = [tf.cast(field, layer.compute_dtype) for field in state]
        return layer.stream(chunk, state, named.get("mask"))
