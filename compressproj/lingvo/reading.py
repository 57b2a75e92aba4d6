"""Makes a compressed weight read as its matrix in the methods of Lingvo layers.

`layer.theta` holds a structure's variables, as `layer.vars` does. Under the dense weight's name it
has the unmasked weight, or nothing. So each method that takes a `theta` has it translated: a stock
layer sees a `CompressedWeight` in place of its own variables, and the layers above it see a `View`.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from lingvo.core import base_layer, py_utils

from compressproj.core.theta import Theta, cast
from compressproj.lingvo.slots import Slot, is_stock, slots
from compressproj.structures.matrices import Held


class CompressedWeight:
    """Stands in `theta` for a dense weight.

    The stock layers' products go through `times`. Any other op reads it as the dense weight.
    """

    name = "compressed"  # Lingvo logs the name of each weight.

    def __init__(self, slot: Slot, theta: Theta) -> None:
        self.slot, self.theta = slot, theta
        self.dtype = next(v.dtype.base_dtype for v in theta.values() if v.dtype.is_floating)
        self.shape = tf.TensorShape(slot.layout.sizes)

    def get_shape(self) -> tf.TensorShape:
        return self.shape

    def held(self) -> Held:
        theta = cast(self.slot.tapped(self.theta), self.dtype)
        return Held(self.slot.structure, self.slot.shape, theta)

    def times(self, x: tf.Tensor, transposed: bool = False) -> tf.Tensor:
        structure, shape, theta, _ = self.held()
        return structure.apply(theta, x, shape, self.slot.path(), transposed)

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        return self.held().rows(ids, self.slot.path())

    def dense(self, *_: object, **__: object) -> tf.Tensor:
        held = self.held()
        return self.slot.layout.weight(held.structure.to_dense(held.theta, held.shape))


def _on_the_matrix(method: str) -> Callable[..., tf.Tensor]:
    """Returns an operator, such as `__add__`, that forms the dense matrix and applies to that."""
    return lambda self, *others: operator.methodcaller(method, *others)(self.dense())


tf.register_tensor_conversion_function(CompressedWeight, CompressedWeight.dense)
for _method in tf.Tensor.OVERLOADABLE_OPERATORS - {"__eq__", "__ne__"}:
    setattr(CompressedWeight, _method, _on_the_matrix(_method))


class View(py_utils.NestedMap):
    """A compressed layer's theta, in which the attribute of a dense weight gives its matrix.

    The entries are still the structure's variables, so Lingvo can flatten it, stack it and carry it
    through loops, and no matrix is formed unless one is read. Lingvo rebuilds a map from its type
    alone, so each layer has a subclass that knows its slots.
    """

    _slots: Mapping[str, Slot]

    def __getattr__(self, name: str) -> Any:
        if name in self._slots and _is_stored(self, name, slot := self._slots[name]):
            return CompressedWeight(slot, slot.theta(self)).dense()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> None:
        """A matrix that is assigned takes the place of the structure's variables."""
        if name in self._slots:
            for entry in self._slots[name].names.values():
                self.pop(entry, None)
        self[name] = value


def bound(layer: base_layer.BaseLayer, theta: py_utils.NestedMap) -> py_utils.NestedMap:
    """Returns the theta of the layer's dense twin, with each `CompressedWeight` in its place."""
    stored = {name: slot for name, slot in slots(layer).items() if _is_stored(theta, name, slot)}
    if not stored:
        return theta
    theta = py_utils.NestedMap(theta)
    for name, slot in stored.items():
        theta[name] = CompressedWeight(slot, {key: theta.pop(n) for key, n in slot.names.items()})
    return theta


def watch(layer: base_layer.BaseLayer) -> None:
    """Makes the methods of `layer` translate `theta`, if it or a layer under it is compressed."""
    if _view_of(layer) or not (
        slots(layer) or any(map(_view_of, py_utils.Flatten(layer.children)))
    ):
        return
    vars(layer)["_compressproj_view"] = type("View", (View,), {"_slots": slots(layer)})
    for cls in type(layer).__mro__:
        if cls not in base_layer.BaseLayer.__mro__:
            _translate_for(cls)


def _view_of(layer: base_layer.BaseLayer) -> type[View] | None:
    return vars(layer).get("_compressproj_view")


def _is_stored(theta: Theta, name: str, slot: Slot) -> bool:
    """Says whether `theta` still has the weight `name` as the structure's variables."""
    return all(n in theta for n in slot.names.values()) and not isinstance(
        theta.get(name), CompressedWeight
    )


@functools.cache
def _translate_for(cls: type) -> None:
    """Wraps each method of `cls` that takes a `theta`.

    Lingvo marks such a method in no way but by the name of that parameter, or by calling it
    `FProp`.
    """
    for name, method in list(vars(cls).items()):
        # AddGlobalVN makes the theta that `layer.theta` returns, which must stay as it is stored.
        if inspect.isfunction(method) and name != "AddGlobalVN":
            parameters = list(inspect.signature(method).parameters)
            if "theta" in parameters:
                setattr(cls, name, _translating(method, parameters.index("theta") - 1))
            elif name == "FProp":
                setattr(cls, name, _translating(method, 0))


def _translating(method: Callable[..., Any], place: int) -> Callable[..., Any]:
    @functools.wraps(method)
    def translating(self: base_layer.BaseLayer, *arguments: Any, **named: Any) -> Any:
        arguments, named = _translated(self, place, arguments, named)
        return method(self, *arguments, **named)

    return translating


@tf.autograph.experimental.do_not_convert
def _translated(
    layer: base_layer.BaseLayer, place: int, arguments: tuple[object, ...], named: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Translates the `theta` among a call's arguments, which is named or at the index `place`."""

    def translate(theta: object) -> object:
        theta = _viewed(layer, theta)
        return bound(layer, theta) if is_stock(layer) and isinstance(theta, Mapping) else theta

    if "theta" in named:
        return arguments, named | {"theta": translate(named["theta"])}
    return tuple(translate(a) if i == place else a for i, a in enumerate(arguments)), named


def _viewed(owner: object, theta: Any) -> Any:
    """Returns `theta` with a `View` for each compressed layer, and changes none of its maps.

    `owner` is a layer or a nest of layers. A method's `theta` may be a part of the layer's, or
    something else under that name, so whatever does not fit is left as it is.
    """
    if isinstance(owner, base_layer.BaseLayer):
        if not (view := _view_of(owner)) or not isinstance(theta, Mapping):
            return theta
        theta = _viewed(owner.children, theta)
        stored = any(_is_stored(theta, name, slot) for name, slot in slots(owner).items())
        return view(theta) if stored and type(theta) is not view else theta
    if isinstance(owner, Mapping) and isinstance(theta, dict):
        viewed = {key: _viewed(owner[key], theta[key]) for key in owner if key in theta}
        if any(value is not theta[key] for key, value in viewed.items()):
            theta = theta.copy()
            theta.update(viewed)
    elif isinstance(owner, Sequence) and isinstance(theta, list | tuple):
        items = [*map(_viewed, owner, theta), *theta[len(owner) :]]
        if any(map(operator.is_not, items, theta)):
            theta = type(theta)(items)
    return theta
