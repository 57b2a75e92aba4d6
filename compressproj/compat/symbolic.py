"""Every use of Keras' private record of symbolic calls, and of the masks on tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracking
from compressproj.core.nests import Nest

Tensor: TypeAlias = tf.Tensor | keras.KerasTensor


class Origin(NamedTuple):
    """The symbolic call that made a tensor."""

    operation: keras.Operation
    arguments: tuple[tuple[Nest, ...], dict[str, Nest]]
    outputs: list[keras.KerasTensor]


def origin(x: keras.KerasTensor) -> Origin:
    operation, call, _ = x._keras_history
    node = operation._inbound_nodes[call]
    return Origin(operation, (node.arguments.args, node.arguments.kwargs), node.outputs)


def call_count(layer: Layer) -> int:
    """The number of symbolic calls that `layer` has had."""
    return len(layer._inbound_nodes)


def mask_of(x: Tensor) -> Tensor | None:
    return getattr(x, "_keras_mask", None)


def with_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """Hangs `mask` on `x` itself, as Keras does."""
    if mask is not mask_of(x):
        x._keras_mask = mask
    return x


def like(spec: tf.TypeSpec) -> keras.KerasTensor:
    """A new symbolic tensor."""
    shape, dtype = spec.shape.as_list(), spec.dtype.name
    if isinstance(spec, tf.RaggedTensorSpec):
        splits = {"ragged_rank": spec.ragged_rank, "row_splits_dtype": spec.row_splits_dtype.name}
        return keras.KerasTensor(shape, dtype, ragged=True, **splits)
    return keras.KerasTensor(shape, dtype, sparse=isinstance(spec, tf.SparseTensorSpec))


def scratch_graph() -> tf.Graph:
    """A TensorFlow graph that may read variables, and that is never run."""
    return tf.__internal__.FuncGraph("scratch")


def first_effect(graph: tf.Graph) -> str | None:
    """The type of the first op that writes, prints or draws random numbers, if there is one."""
    stateful = (op.type for op in graph.get_operations() if op._is_stateful)
    return next((kind for kind in stateful if kind != "ReadVariableOp"), None)


def inherited_training(layer: Layer) -> bool | None:
    """The `training` that Keras would hand to the sublayers of `layer`, which is being called."""
    return layer._get_call_context().get_value("training")


@contextlib.contextmanager
def intercepting(layers: Sequence[Layer], handler: Callable[..., Nest]) -> Iterator[None]:
    """A symbolic call of one of `layers` goes to `handler(layer, *arguments)`.

    By then Keras has cast the inputs, and filled in the masks and `training`. Afterwards the
    layers and operations forget these calls, which would count among those of their models.
    """
    inside = [op for graph in tracking.functional_models(layers) for op in graph.operations]
    records = [r for op in (*layers, *inside) for r in (op._inbound_nodes, op._outbound_nodes)]
    lengths = [len(record) for record in records]
    try:
        with contextlib.ExitStack() as stack:
            for layer in layers:
                handle = functools.partial(handler, layer)
                stack.enter_context(tracking.patched(layer, "symbolic_call", handle))
            yield
    finally:
        for record, length in zip(records, lengths, strict=True):
            while len(record) > length:
                record.pop()


@contextlib.contextmanager
def marking_unknown_sizes(size_of: Callable[[keras.KerasTensor, int], tf.Tensor]) -> Iterator[None]:
    """`keras.ops.shape` and `tf.shape` give `size_of(x, axis)` for a size that is not fixed.

    Keras gives None for it, so `x[:, :ops.shape(y)[1]]` would be traced as `x`.
    """

    def marked(shape: Callable[..., Nest], x: Tensor, *positional: Nest, **named: Nest) -> Nest:
        if not isinstance(x, keras.KerasTensor):
            return shape(x, *positional, **named)
        return tuple(size_of(x, axis) if n is None else n for axis, n in enumerate(x.shape))

    stock = keras.ops.shape, tf.shape
    keras.ops.shape, tf.shape = (functools.partial(marked, shape) for shape in stock)
    try:
        yield
    finally:
        keras.ops.shape, tf.shape = stock
