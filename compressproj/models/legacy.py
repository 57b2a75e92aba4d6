"""Rebuilds the graph of a tf_keras model from Keras 3 layers."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

_OPERATIONS = {
    "__operators__.add": operator.add,
    "__operators__.getitem": operator.getitem,
    "math.add": operator.add,
    "math.subtract": operator.sub,
    "math.multiply": operator.mul,
    "math.truediv": operator.truediv,
    "concat": keras.ops.concatenate,
}
# Arguments that Keras 3 has dropped, and that change no result.
_DROPPED = (
    "batch_input_shape",
    "input_length",
    "implementation",
    "query_shape",
    "key_shape",
    "value_shape",
)


def is_wrapper(layer: Any) -> bool:
    return type(layer).__name__ == "PruneLowMagnitude"


class Translation:
    def __init__(self, custom_objects: Mapping[str, Any]) -> None:
        self._custom, self._made = dict(custom_objects), dict[int, tuple[Any, Any]]()

    @property
    def weights(self) -> list[tuple[Any, keras.Variable]]:
        """Each old weight, with the new one that stands for it."""
        pairs: list[tuple[Any, keras.Variable]] = []
        for old, new in self._made.values():
            if isinstance(new, keras.Model):
                continue
            wrappers = [layer for layer in old.submodules if is_wrapper(layer)]
            state = {
                id(v)
                for w in wrappers
                for _, *own in w.pruning_vars
                for v in [*own, w.pruning_step]
            }
            given = [weight for weight in old.weights if id(weight) not in state]
            if [tuple(w.shape) for w in given] != [tuple(w.shape) for w in new.weights]:
                raise ValueError(
                    f"{old.name} has other weights in Keras 3; pass a class in custom_objects."
                )
            pairs += zip(given, new.weights, strict=True)
        return pairs

    def model(self, old: Any) -> keras.Model:
        if not getattr(old, "_is_graph_network", False):
            raise ValueError(
                f"{old.name!r} is subclassed or has no input shape; from_tfmot takes a built "
                "Sequential or functional model."
            )
        made = {
            id(x): keras.Input(
                batch_shape=tuple(x.shape), dtype=x.dtype.name, name=x._keras_history.layer.name
            )
            for x in old.inputs
        }
        if type(old).__name__ == "Sequential":
            return keras.Sequential([*made.values(), *map(self._layer, old.layers)], name=old.name)

        def renewed(nest: Any) -> Any:
            def one(x: Any) -> Any:
                return made.get(id(x), x.numpy() if isinstance(x, tf.Tensor) else x)

            return tf.nest.map_structure(one, nest)

        for depth in sorted(old._nodes_by_depth, reverse=True):
            for node in (node for node in old._nodes_by_depth[depth] if not node.is_input):
                arguments, named = renewed((node.call_args, node.call_kwargs))
                named = {key: value for key, value in named.items() if key != "name"}
                if type(node.layer).__name__ == "SlicingOpLambda":
                    arguments, named = (
                        (arguments[0], _slices(named.get("slice_spec", arguments[-1]))),
                        {},
                    )
                outputs = self._layer(node.layer)(*arguments, **named)
                made |= zip(
                    map(id, tf.nest.flatten(node.outputs)), keras.tree.flatten(outputs), strict=True
                )
        return keras.Model(renewed(old.input), renewed(old.output), name=old.name)

    def _layer(self, old: Any) -> Any:
        old = old.layer if is_wrapper(old) else old
        if getattr(old, "symbol", None) in _OPERATIONS:
            return functools.partial(_operation, old)
        if id(old) not in self._made:
            self._made[id(old)] = (
                old,
                self.model(old) if hasattr(old, "_is_graph_network") else self._new(old),
            )
        return self._made[id(old)][1]

    def _new(self, old: Any) -> keras.layers.Layer:
        old = old.layer if is_wrapper(old) else old
        name = type(old).__name__
        stock = type(old).__module__.startswith("tf_keras.") and name != "Lambda"
        cls = self._custom.get(name) or (getattr(keras.layers, name, None) if stock else None)
        if cls is None:
            raise ValueError(
                f"The layer {old.name!r} ({getattr(old, 'symbol', name)}) has no Keras 3 twin; "
                f"pass custom_objects={{{name!r}: a Keras 3 layer class}}."
            )
        common = {"name": old.name, "trainable": old.trainable}
        if cls is keras.layers.Bidirectional:
            forward, backward = self._new(old.forward_layer), self._new(old.backward_layer)
            forward.name = forward.name.removeprefix("forward_")
            return cls(forward, old.merge_mode, backward_layer=backward, **common)
        if cls is keras.layers.TimeDistributed:
            return cls(self._new(old.layer), **common)
        config = {k: v for k, v in old.get_config().items() if k not in _DROPPED}
        config["dtype"] = old.dtype_policy.name if old.dtype_policy.name != "_infer" else None
        if config.pop("time_major", False):
            raise ValueError(f"{old.name} is time-major, which Keras 3 lacks; rebuild it without.")
        if "hard_sigmoid" in config.values():
            raise ValueError(
                f"{old.name} uses hard_sigmoid, which differs in Keras 3; use sigmoid."
            )
        if name == "BatchNormalization":
            (config["axis"],) = config["axis"]
        if name == "LeakyReLU":
            config["negative_slope"] = float(config.pop("alpha"))
        if name in ("DepthwiseConv2D", "DepthwiseConv1D", "SeparableConv2D", "SeparableConv1D"):
            config = {
                k: v
                for k, v in config.items()
                if k != "groups" and not (k.startswith("kernel_") and k != "kernel_size")
            }
        if name.endswith("Transpose"):
            config.pop("groups", None)
        return cls.from_config(config)


def _operation(old: Any, *arguments: Any, **named: Any) -> Any:
    result = _OPERATIONS[old.symbol](*arguments, *named.values())
    result._keras_history.operation.name = old.name  # Its default name may be a layer's.
    return result


def _slices(given: Any) -> Any:
    """tf_keras keeps a slice as a dict."""
    if isinstance(given, list | tuple):
        return tuple(map(_slices, given))
    return slice(given["start"], given["stop"], given["step"]) if isinstance(given, dict) else given
