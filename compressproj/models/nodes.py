"""The nodes of a model's graph, and which kind of node each class of layer becomes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracking
from compressproj.core import nests, plugins
from compressproj.core.nests import Nest
from compressproj.layers import Convolution, StructuredLayer
from compressproj.layers.attention import Attend
from compressproj.layers.frames import Affine, Constant, Framewise, Select, Windows
from compressproj.layers.positions import Positions, Rotary, Sinusoids
from compressproj.layers.weight import Weight


@dataclasses.dataclass(frozen=True)
class GraphTensor:
    """A tensor of the graph. `mask` is the one that Keras hangs on it as its mask."""

    index: int
    spec: tf.TypeSpec
    mask: "GraphTensor | None" = None


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One call of `operation`. A plain `Node` is a call of a function of `keras.ops`.

    `arguments` are the positional and the named ones, with a `GraphTensor` for each tensor.
    `path` is the layer's. A function has the path of the layer whose `call` holds it, or in a
    functional model one of its own.
    """

    path: str
    operation: keras.Operation
    arguments: tuple[tuple[Nest, ...], dict[str, Nest]]
    outputs: Nest

    @property
    def inputs(self) -> list[GraphTensor]:
        return nests.leaves(self.arguments, GraphTensor)

    @property
    def calls(self) -> list["Node"]:
        """The calls of layers inside this node in the order of their ends, and last the node."""
        return [self]

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The widths of the `[batch, width]` tensors that the node carries over time."""
        return ()

    def run(self, inputs: Sequence[tf.Tensor]) -> Nest:
        """The outputs, for one tensor in place of each of `self.inputs`."""
        positional, named = nests.filled(
            self.arguments, lambda x: isinstance(x, GraphTensor), inputs
        )
        return self.operation(*positional, **named)


@dataclasses.dataclass(frozen=True, eq=False)
class LayerNode(Node):
    """A call of a layer of Keras or of this library, which runs whole.

    `inner` are the calls that it makes of other layers, as a `Bidirectional` does. What happens
    between them is not known, so no other node makes or reads their values.
    """

    inner: tuple["LayerNode", ...] = ()

    @property
    def calls(self) -> list[Node]:
        return [*self.inner, self]

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return tuple(size for node in (*self.inner, self) for size in node.own_state_sizes)

    @property
    def own_state_sizes(self) -> tuple[int, ...]:
        """The `state_sizes` without those of inner calls. A kind that has any defines `stream`."""
        return ()

    @property
    def runs_backwards(self) -> bool:
        layer = self.operation
        if isinstance(layer, keras.layers.RNN):
            return bool(layer.go_backwards)
        return isinstance(layer, keras.layers.Bidirectional)

    def unroll(self) -> None:
        """Makes a layer that loops over time write out its steps, in all later traces."""

    def stream(
        self, call: Callable[..., Nest], state: list[tf.Tensor], *positional: Nest, **named: Nest
    ) -> tuple[Nest, Sequence[tf.Tensor]]:
        """Stands in for the layer's `call` on one chunk. Gives the outputs and the next state."""
        return call(*positional, **named), state


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Opaque(LayerNode):
    """A user's layer whose `call` cannot be traced, for the `reason` at "file:line" `source`."""

    source: str
    reason: str


class FromWeights(keras.Operation):
    """A function that follows some `weights`, and reads only the size of one axis of each input."""

    def __init__(
        self,
        function: tf.types.experimental.ConcreteFunction,
        weights: list[tf.Variable],
        axes: Sequence[int],
    ) -> None:
        super().__init__()
        self.function, self.weights, self.axes = function, weights, tuple(axes)

    def call(self, *measured: tf.Tensor) -> tf.Tensor:
        return self.function(*_sizes(measured, self.axes))


class WithSizes(keras.Operation):
    """A function of `keras.ops` such as `reshape`, whose `option` holds sizes that are not fixed.

    `pattern` is that option with None for them. They are the `axes` of the arguments after `x`.
    """

    def __init__(
        self, function: keras.Operation, option: str, pattern: Nest, axes: Sequence[int]
    ) -> None:
        super().__init__()
        self.function, self.option, self.pattern, self.axes = function, option, pattern, tuple(axes)

    def call(self, x: tf.Tensor, *measured: tf.Tensor) -> tf.Tensor:
        pattern, known = self.pattern, [size for size in x.shape if size is not None]
        if self.option == "newshape" and len(x.shape) - len(known) == len(self.axes):
            rest = math.prod(known) // math.prod(size for size in pattern if size not in (None, -1))
            pattern = [rest if size == -1 else size for size in pattern]  # Later layers need it.
        return self.with_sizes(x, _sizes(measured, self.axes), pattern)

    def with_sizes(self, x: tf.Tensor, sizes: Sequence[object], pattern: Nest = None) -> tf.Tensor:
        filled = nests.filled(pattern or self.pattern, lambda size: size is None, sizes)
        function = object.__new__(type(self.function))  # Keras would copy it by its config.
        vars(function).update(vars(self.function), **{self.option: filled})
        return function.call(x)


def _sizes(tensors: Sequence[tf.Tensor], axes: Sequence[int]) -> list[tf.Tensor]:
    return [tf.shape(x)[axis] for x, axis in zip(tensors, axes, strict=True)]


_KINDS: dict[type[Layer], type[LayerNode]] = dict.fromkeys(
    (StructuredLayer, Attend, Positions, Rotary, Sinusoids), LayerNode
) | dict.fromkeys((Affine, Constant, Framewise, Select, Windows), LayerNode)
Kind = TypeVar("Kind", bound=type[LayerNode])


def register(*classes: type[Layer]) -> Callable[[Kind], Kind]:
    """A decorator: the calls of layers of these classes, and of subclasses, become this kind."""

    def decorate(kind: Kind) -> Kind:
        _KINDS.update(dict.fromkeys(classes, kind))
        return kind

    return decorate


def kind_of(layer: Layer) -> type[LayerNode] | None:
    """The kind of node for `layer`. None for a model or a user's layer, whose `call` is traced."""
    plugins.load()  # Plugins register their own kinds.
    for cls in type(layer).__mro__:
        if cls in _KINDS:
            return _KINDS[cls]
    if isinstance(layer, keras.Model | keras.layers.Lambda | keras.layers.Pipeline):
        return None
    return LayerNode if tracking.is_from_keras(type(layer), "call") else None


@register(Weight)
class WeightNode(LayerNode):
    """A traced `call` reads one of its layer's weights, which a structure holds."""

    def run(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return self.operation.call()


@register(Convolution, keras.layers.Conv1D)
class ConvolutionNode(LayerNode):
    """A causal convolution of stride 1 carries the last steps of its input."""

    @property
    def own_state_sizes(self) -> tuple[int, ...]:
        channels = self._reach and self.inputs[0].spec.shape[2]
        return (self._reach * channels,) if channels else ()

    def stream(
        self, call: Callable[..., Nest], state: list[tf.Tensor], *positional: Nest, **named: Nest
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        (chunk,), steps = positional, self._reach
        history = tf.reshape(tf.cast(state[0], chunk.dtype), [-1, steps, chunk.shape[2]])
        x = tf.concat([history, chunk], 1)
        return call(x, **named)[:, steps:], [tf.reshape(x[:, -steps:], [-1, *self.own_state_sizes])]

    @property
    def _reach(self) -> int:
        """How many earlier steps each output reads."""
        layer = self.operation
        if layer.padding != "causal" or tuple(layer.strides) != (1,):
            return 0
        return layer.dilation_rate[0] * (layer.kernel_size[0] - 1)
