"""Makes one call of a tf_keras graph again, on the symbolic tensors of Keras 3."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj.converting.legacy import adapters, literals, operations, symbols
from compressproj.converting.legacy.old import (
    Old,
    is_a,
    is_ragged,
    is_symbolic,
    stock_name,
    unwrapped,
)
from compressproj.models.internals import Layer

OPERATIONS = ("TFOpLambda", "InstanceProperty", "ClassMethod")
_TAKE_RAGGED = """
    RNN Bidirectional TimeDistributed Dense Embedding LayerNormalization MultiHeadAttention
    GlobalAveragePooling1D
"""

Renew = Callable[[Any], Any]  # gives a nest with the new tensor for each old one
Name = Callable[[str], str]  # gives an unused name for a layer with that role


def operation(node: Old, renewed: Renew, name: str) -> Any:
    """A tf op, a slice, or a member of a ragged or sparse tensor."""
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
    inputs: list[Any] = []

    def slot(x: Any) -> Any:
        if not is_symbolic(x):
            return x
        inputs.append(renewed(x))
        return literals.Slot(len(inputs) - 1)

    named = {key: value for key, value in named.items() if key != "name"}
    given = tf.nest.map_structure(slot, (tuple(positional), named))
    if is_a(old, "SlicingOpLambda"):
        given = _slices(given[0]), {key: _slices(value) for key, value in given[1].items()}
    layer = operations.TFOp(symbol, literals.encoded(given), specs(node), name=name)
    return layer(inputs if len(inputs) > 1 else inputs[0])


def arguments(node: Old) -> dict[str, Any]:
    """Those of a call that are not None, in the order of `call`, which Keras 3 does not share."""
    names = list(inspect.signature(node.layer.call).parameters)
    named = dict.fromkeys(names[:1]) | dict(zip(names, node.call_args, strict=False))
    return {key: value for key, value in (named | node.call_kwargs).items() if value is not None}


def specs(node: Old) -> list[operations.Spec]:
    return [operations.spec_of(y.type_spec) for y in tf.nest.flatten(node.outputs)]


def stock_layer(node: Old, new: Layer, renewed: Renew, name: Name, masked: bool) -> Any:
    """`masked` says whether a mask may be on the inputs."""
    old = unwrapped(node.layer)
    named = arguments(node)
    first = named.pop(next(iter(named)))
    if is_a(old, "RNN", "Bidirectional") and isinstance(first, list):
        first, *state = first  # tf_keras puts a symbolic state among the inputs.
        named |= {"initial_state": state} if state else {}
    if getattr(old, "causal", False) and is_a(old, "BaseDenseAttention"):
        named["use_causal_mask"] = True
    rows = None
    if is_a(old, *_TAKE_RAGGED.split()):
        rows = renewed(first) if is_ragged(first) else None
        mask = not is_a(old, "MultiHeadAttention")  # That one attends to the padding too.
        first, named = tf.nest.map_structure(
            lambda x: adapters.Pad(mask, name=name("pad"))(renewed(x)) if is_ragged(x) else x,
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
        given = literals.encoded(((literals.Slot(0), node.outputs.dtype), {}))
        outputs = [operations.TFOp("cast", given, specs(node), name=name("cast"))(outputs[0])]
    for index, y in enumerate(tf.nest.flatten(node.outputs)):
        if rows is not None and is_ragged(y):
            unpad = adapters.Unpad(is_a(old, "RNN") and old.go_backwards, name=name("ragged"))
            outputs[index] = unpad([outputs[index], rows])
    # These leave or put a mask on their result themselves, even inside tfmot's wrapper.
    keeps = node.layer.supports_masking or stock_name(old) in ("Masking", "Lambda", "Layer")
    if masked and new.supports_masking and not keeps and rows is None:
        outputs[0] = adapters.DropMask(name=name("unmasked"))(outputs[0])
    return outputs


def _recurrent(old: Old, new: Any, x: Any, named: dict[str, Any], name: Name, masked: bool) -> Any:
    if "constants" in named or old._num_constants:
        raise ValueError("the recurrent layers of Keras 3 take no constants")
    time_major = (old.forward_layer if is_a(old, "Bidirectional") else old).time_major
    if time_major:
        x = adapters.SwapTime(name=name("batch_major"))(x)
        if "mask" in named:
            named["mask"] = adapters.SwapTime(name=name("mask"))(named["mask"])
    if "initial_state" in named:
        if old.stateful:
            raise ValueError("Keras 3 would take initial_state at every call of a stateful layer")
        if not isinstance(getattr(new, "cell", None), keras.layers.StackedRNNCells):
            named["initial_state"] = keras.tree.flatten(named["initial_state"])
        if masked and "mask" not in named:
            named["mask"] = adapters.MaskOf(name=name("mask"))(x)
    outputs = keras.tree.flatten(new(x, **named))
    if time_major and old.return_sequences:
        for index in range(1 if getattr(old, "merge_mode", True) else 2):
            outputs[index] = adapters.SwapTime(name=name("time_major"))(outputs[index])
    return outputs


def _gives_other_dtype(old: Old) -> bool:
    """Keras 3 gives bins as int32, not int64, and encodes words as int64, not as floats."""
    if is_a(old, "Discretization"):
        return old.output_mode == "int"
    lookup: Old = getattr(old, "_lookup_layer", old)
    return is_a(lookup, "IndexLookup") and lookup.output_mode not in ("int", "tf_idf")


def _as_tensor(x: Any) -> Any:
    return tf.convert_to_tensor(x) if isinstance(x, np.ndarray | tf.Variable) else x


def _slices(given: Any) -> Any:
    """tf_keras keeps a slice as a dict."""
    if isinstance(given, dict):
        return slice(given["start"], given["stop"], given["step"])
    return type(given)(map(_slices, given)) if type(given) in (list, tuple) else given
