"""Makes one call of a tf_keras graph again, on the symbolic tensors of Keras 3."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import keras2
from compressproj.compat.keras2 import OldLayer, OldNode, is_a
from compressproj.importers.tf_keras.layers import adapters, literals, operations, symbols
from compressproj.importers.tf_keras.layers.tensors import Nest, Symbolic

OPERATIONS = ("TFOpLambda", "InstanceProperty", "ClassMethod")
_TAKE_RAGGED = """
    RNN Bidirectional TimeDistributed Dense Embedding LayerNormalization MultiHeadAttention
    GlobalAveragePooling1D
"""

# A `Renew` copies a nest of arguments, which may be anything, with a new tensor for each old one.
Renew = Callable[[Any], Any]
# A `Name` takes the role of an added layer, such as "pad", and returns an unused name for it.
Name = Callable[[str], str]


def operation(node: OldNode, renewed: Renew, name: str) -> Nest[Symbolic]:
    """Repeats a call of a tf op, a slice, or a member of a ragged or sparse tensor."""
    old, positional, named = node.layer, node.call_args, dict(node.call_kwargs)
    if is_a(old, "ClassMethod"):
        symbol, (positional, named) = f"{old.cls_symbol}.{old.method_name}", positional
    elif is_a(old, "InstanceProperty"):
        symbol = f"member.{old.attr_name}"
        if is_a(old, "InstanceMethod"):
            owner, more, named = positional
            positional = (owner, *more)
    else:
        symbol = old.symbol or old.function.__name__
    symbols.function_of(symbol)
    inputs: list[Symbolic] = []

    def placeholder(x: object) -> object:
        if not keras2.is_symbolic(x):
            return x
        inputs.append(renewed(x))
        return literals.Placeholder(len(inputs) - 1)

    named = {key: value for key, value in named.items() if key != "name"}
    given = tf.nest.map_structure(placeholder, (tuple(positional), named))
    if is_a(old, "SlicingOpLambda"):
        given = _slices(given[0]), {key: _slices(value) for key, value in given[1].items()}
    layer = operations.TFOp(symbol, literals.encoded(given), specs(node), name=name)
    return layer(inputs if len(inputs) > 1 else inputs[0])


def arguments(node: OldNode) -> dict[str, Any]:
    """Returns the arguments of a call by name, without those that are None.

    They are in the order of the old layer's `call`. Keras 3 has another order, so it needs the
    names.
    """
    names = list(inspect.signature(node.layer.call).parameters)
    named = dict.fromkeys(names[:1]) | dict(zip(names, node.call_args, strict=False))
    return {key: value for key, value in (named | node.call_kwargs).items() if value is not None}


def specs(node: OldNode) -> list[operations.Spec]:
    return [operations.spec_of(y.type_spec) for y in tf.nest.flatten(node.outputs)]


def stock_layer(
    node: OldNode, new: Layer, renewed: Renew, name: Name, masked: bool
) -> list[Symbolic]:
    """Repeats the call `node` on the layer `new`, with any adapters that it needs around it.

    `masked` says whether the inputs may carry a mask.
    """
    old = keras2.unwrapped(node.layer)
    named = arguments(node)
    first = named.pop(next(iter(named)))
    if is_a(old, "RNN", "Bidirectional") and isinstance(first, list):
        first, *state = first  # tf_keras puts a symbolic state among the inputs.
        named |= {"initial_state": state} if state else {}
    if is_a(old, "BaseDenseAttention") and old.causal:
        named["use_causal_mask"] = True
    rows = None
    if is_a(old, *_TAKE_RAGGED.split()):
        rows = renewed(first) if keras2.is_ragged(first) else None
        # In tf_keras, MultiHeadAttention attends to the padding of a ragged input too.
        mask = not is_a(old, "MultiHeadAttention")
        first, named = tf.nest.map_structure(
            lambda x: (
                adapters.Pad(mask, name=name("pad"))(renewed(x)) if keras2.is_ragged(x) else x
            ),
            (first, named),
        )
    first, named = tf.nest.map_structure(_as_tensor, renewed((first, named)))
    if is_a(old, "RNN", "Bidirectional"):
        outputs = _recurrent(old, new, first, named, name, masked or rows is not None)
    else:
        if is_a(old, "SeparableConv") and old.padding == "causal":
            steps = (old.dilation_rate[0] * (old.kernel_size[0] - 1), 0)
            padding = keras.layers.ZeroPadding1D(steps, old.data_format, name=name("padding"))
            first = padding(first)
        outputs = new(first, **named)
    outputs = keras.tree.flatten(outputs)
    if _gives_other_dtype(old):
        given = literals.encoded(((literals.Placeholder(0), node.outputs.dtype), {}))
        outputs = [operations.TFOp("cast", given, specs(node), name=name("cast"))(outputs[0])]
    for index, y in enumerate(tf.nest.flatten(node.outputs)):
        if rows is not None and keras2.is_ragged(y):
            unpad = adapters.Unpad(is_a(old, "RNN") and old.go_backwards, name=name("ragged"))
            outputs[index] = unpad([outputs[index], rows])
    # The three classes named here leave or put a mask on their result, even in tfmot's wrapper.
    keeps = node.layer.supports_masking or keras2.stock_name(old) in ("Masking", "Lambda", "Layer")
    if masked and new.supports_masking and not keeps and rows is None:
        outputs[0] = adapters.DropMask(name=name("unmasked"))(outputs[0])
    return outputs


def _recurrent(
    old: OldLayer, new: Layer, x: Symbolic, named: dict[str, Any], name: Name, masked: bool
) -> list[Symbolic]:
    if "constants" in named or keras2.takes_constants(old):
        raise ValueError("the recurrent layers of Keras 3 take no constants")
    time_major = (old.forward_layer if is_a(old, "Bidirectional") else old).time_major
    if time_major:
        x = adapters.SwapTime(name=name("batch_major"))(x)
        if "mask" in named:
            named["mask"] = adapters.SwapTime(name=name("mask"))(named["mask"])
    if "initial_state" in named:
        if old.stateful:
            raise ValueError("Keras 3 would take initial_state at every call of a stateful layer")
        cell = new.cell if isinstance(new, keras.layers.RNN) else None
        if not isinstance(cell, keras.layers.StackedRNNCells):
            named["initial_state"] = keras.tree.flatten(named["initial_state"])
        if masked and "mask" not in named:
            named["mask"] = adapters.MaskOf(name=name("mask"))(x)
    outputs = keras.tree.flatten(new(x, **named))
    if time_major and old.return_sequences:
        is_unmerged = is_a(old, "Bidirectional") and not old.merge_mode
        for index in range(2 if is_unmerged else 1):
            outputs[index] = adapters.SwapTime(name=name("time_major"))(outputs[index])
    return outputs


def _gives_other_dtype(old: OldLayer) -> bool:
    """Says whether the new layer's output needs a cast to have the dtype of the old one's.

    Keras 3 gives bins as int32, not int64, and encodes words as int64, not as floats.
    """
    if is_a(old, "Discretization"):
        return old.output_mode == "int"
    lookup = keras2.lookup_of(old)
    return is_a(lookup, "IndexLookup") and lookup.output_mode not in ("int", "tf_idf")


def _as_tensor(x: object) -> object:
    return tf.convert_to_tensor(x) if isinstance(x, np.ndarray | tf.Variable) else x


def _slices(given: Any) -> Any:
    """Restores the slices in `given`, each of which tf_keras keeps as a dict."""
    if isinstance(given, dict):
        return slice(given["start"], given["stop"], given["step"])
    return type(given)(map(_slices, given)) if type(given) in (list, tuple) else given
