"""A model's inputs and outputs: the arrays that they take, and the lists and dicts around those."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

# An array, or lists, tuples and dicts of them. A *pattern* has the numbers of ports instead.
Nest = Any

_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict}


class Port(NamedTuple):
    """A port describes one input or output of a loaded model.

    The port's arrays have the shape `[batch, steps, *shape]` if it is a sequence, and otherwise
    `[batch, *shape]`. `Model.inputs` and `Model.outputs` list the ports.

    Args:
        name: The port's name. The inputs of a functional Keras model keep their names.
        dtype: The NumPy dtype of the port's arrays. Inputs are converted to it.
        is_sequence: Whether the arrays have an axis of steps after that of the batch.
        declared_steps: The number of steps that the Keras model declares, or 0 if it declares none.
            Other lengths work too, unless a layer such as `Flatten` needs this one.
        shape: The shape of one step, or of one example if the port is not a sequence.
        steps_axis: The axis of the steps. It is more than 1 if the Keras model leaves a later axis
            free, as in `[batch, channels, steps]`, and the port's arrays then have that order too.

    Examples:
        >>> audio = keras.Input((None, 8), name="audio")
        >>> cp.export(keras.Model(audio, keras.layers.Dense(4)(audio)), "model.cprt", "runtime")
        >>> print(rt.load("model.cprt").inputs[0])
        audio: float32[batch, steps, 8]
    """

    name: str
    dtype: np.dtype[Any]
    is_sequence: bool
    declared_steps: int
    shape: tuple[int, ...]
    steps_axis: int = 1

    def __str__(self) -> str:
        axes = ["batch", *map(str, self.shape)]
        axes[self.steps_axis : self.steps_axis] = ["steps"] * self.is_sequence
        return f"{self.name}: {self.dtype}[{', '.join(axes)}]"


class Signature:
    """Turns what a caller gives into one array for each input, and the outputs into their nest."""

    def __init__(self, inputs: Sequence[Port], outputs: Sequence[Port], nesting: str) -> None:
        try:
            described = json.loads(nesting)
            self._inputs, self._outputs = (_pattern(described[k]) for k in ("inputs", "outputs"))
            whole = sorted(_leaves(self._inputs)) == list(range(len(inputs)))
            whole = whole and sorted(_leaves(self._outputs)) == list(range(len(outputs)))
            ports = [*inputs, *outputs]
            axes = described.get("steps_axes", [1] * len(ports))
            ports = [port._replace(steps_axis=a) for port, a in zip(ports, axes, strict=True)]
            whole = whole and all(
                type(p.steps_axis) is int and 0 < p.steps_axis <= 1 + p.is_sequence * len(p.shape)
                for p in ports
            )
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            whole = False
        if not whole:
            raise ValueError(
                "The model file is damaged: its nesting does not fit its inputs and outputs. "
                "Copy or export it again."
            )
        self.inputs, self.outputs = tuple(ports[: len(inputs)]), tuple(ports[len(inputs) :])
        self._moves_axes = max(axes) > 1
        self.is_plain = len(inputs) == 1 and self._outputs == 0 and not self._moves_axes

    def arrays(self, given: Nest) -> list[np.ndarray]:
        """As Keras does, this also takes a dict by the inputs' names, and a lone input alone."""
        ports = self.inputs
        if isinstance(given, Mapping) and given.keys() == {port.name for port in ports}:
            return [_converted(given[port.name], port) for port in ports]
        if len(ports) == 1 and hasattr(given, "shape"):
            return [_converted(given, ports[0])]
        found = dict(self._matched(self._inputs, given))
        return [_converted(found[number], port) for number, port in enumerate(ports)]

    def nested(self, outputs: Sequence[np.ndarray]) -> Nest:
        if self._moves_axes:
            pairs = zip(outputs, self.outputs, strict=True)
            outputs = [np.moveaxis(y, 1, p.steps_axis) if p.is_sequence else y for y, p in pairs]
        return _filled(self._outputs, outputs)

    def _matched(self, pattern: Nest, given: Nest) -> Iterator[tuple[int, Nest]]:
        if isinstance(pattern, int):
            yield pattern, given
            return
        if isinstance(pattern, dict):
            fits = isinstance(given, Mapping) and given.keys() == pattern.keys()
        else:
            fits = isinstance(given, list | tuple) and len(given) == len(pattern)
        if not fits:
            wanted = _filled(self._inputs, [port.name for port in self.inputs])
            what = sorted(given) if isinstance(given, Mapping) else type(given).__name__
            count = f" of {len(given)}" if isinstance(given, list | tuple) else ""
            raise ValueError(f"The model takes its inputs as {wanted}, got {what}{count}.")
        for key in pattern if isinstance(pattern, dict) else range(len(pattern)):
            yield from self._matched(pattern[key], given[key])


def _converted(given: Nest, port: Port) -> np.ndarray:
    array = np.asarray(given)
    leading, shape = 1 + port.is_sequence, array.shape
    if 1 < port.steps_axis < array.ndim:
        array = np.moveaxis(array, port.steps_axis, 1)
    if array.ndim < leading or array.shape[leading:] != port.shape:
        raise ValueError(f"The model takes {port}, got the shape {shape}.")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"The model takes {port}, got {array.dtype}.")
    if array.dtype == port.dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    with np.errstate(invalid="ignore"):
        converted = np.array(array, port.dtype, order="C")
    if port.dtype.kind != "f" and (changed := converted != array).any():
        raise ValueError(f"The model takes {port}, which cannot hold {array[changed][0]}.")
    return converted


def _pattern(described: Any) -> Nest:
    if type(described) is int:
        return described
    ((kind, items),) = described.items()
    if kind == "dict":
        return {key: _pattern(item) for key, item in items}
    return _CONTAINERS[kind](map(_pattern, items))


def _leaves(pattern: Nest) -> list[int]:
    if isinstance(pattern, int):
        return [pattern]
    items = pattern.values() if isinstance(pattern, dict) else pattern
    return [leaf for item in items for leaf in _leaves(item)]


def _filled(pattern: Nest, leaves: Sequence[object]) -> Nest:
    if isinstance(pattern, int):
        return leaves[pattern]
    if isinstance(pattern, dict):
        return {key: _filled(item, leaves) for key, item in pattern.items()}
    return type(pattern)([_filled(item, leaves) for item in pattern])
