"""The deep copy of a layer: of its sublayers and variables, and of whatever leads to them."""

import abc
import collections
import copy
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracing, tracking
from compressproj.layers import StructuredLayer
from compressproj.layers.weight import Weight
from compressproj.models import tree

Replacements = Mapping[int, Layer | keras.Variable]  # The key is the `id` of what is replaced.
SUFFIX = "_structured"  # A variable's attribute ends so once it holds the `Weight` in its place.

_TracedFunction = tf.types.experimental.PolymorphicFunction
_Container = dict | list | tuple | set | collections.deque
_Function = types.MethodType | types.FunctionType | functools.partial | _TracedFunction


class Copier(abc.ABC):
    """Makes one copy of `model`. With `share`, what holds nothing replaced is not copied."""

    def __init__(self, model: Layer, replacements: Replacements, share: bool) -> None:
        self._replaced, self._share = set(replacements), share
        self._copies: dict[int, Any] = dict(replacements)
        self._own = {id(held) for held in [*tree.layers(model), *model.variables]}
        self._visited: list[object] = []  # These stay alive, so that no other takes their id.

    @abc.abstractmethod
    def changed_class(self, stock: type[Layer]) -> type[Layer]:
        """The class for the copy of a `stock` layer in which a part is replaced."""

    @abc.abstractmethod
    def finish(self, new: Layer) -> None:
        """Is called once the copy of a layer has all its attributes."""

    def copy(self, value: Any) -> Any:
        """An attribute of a user's layer can hold anything."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        self._visited.append(value)
        if isinstance(value, Layer) and not isinstance(value, keras.layers.InputLayer):
            return self._layer(value)
        if isinstance(value, _Container):
            return self._container(value)
        if isinstance(value, _Function):
            self._copies[id(value)] = value  # A function may close over itself.
            self._copies[id(value)] = self._function(value)
        return self._copies.setdefault(id(value), self._leaf(value))

    def _leaf(self, old: object) -> object:
        if isinstance(old, keras.Operation) and not isinstance(old, Layer):
            return type(old).from_config(old.get_config())
        if isinstance(old, keras.Variable):
            return old if self._share else tracking.copy_variable(old)
        if isinstance(old, keras.random.SeedGenerator | keras.Metric):
            new = old if self._share else type(old).from_config(old.get_config())
            if isinstance(old, keras.random.SeedGenerator):
                new.state.assign(old.state)
            return new
        if _is_helper(old) and self._reaches_the_model(old, set()):
            new = self._copies[id(old)] = copy.copy(old)
            vars(new).update({name: self._follow(value) for name, value in vars(old).items()})
            return new
        return old

    def _layer(self, old: Layer) -> Layer:
        changes = self._changes(old)
        if self._share and not changes:
            return old
        if isinstance(old, StructuredLayer):
            return self._copies.setdefault(id(old), old.restructured({}))
        cls: Any = self.changed_class(type(old)) if changes else type(old)
        new = self._copies[id(old)] = cls.__new__(cls)
        tracking.initialize(new, old, self.copy)
        for name, value in tracking.attributes(old, new).items():
            copied = self.copy(value)
            moved = isinstance(value, keras.Variable) and isinstance(copied, Weight)
            setattr(new, name + SUFFIX if moved else name, copied)
        tracking.untrack_extras(new, old, self.copy)
        self.finish(new)
        return new

    def _changes(self, layer: Layer) -> bool:
        children = tracking.sublayers(layer)
        if any(id(held) in self._replaced for held in children + tracking.own_variables(layer)):
            return True
        return any(map(self._changes, children))

    def _container(self, old: Any) -> Any:
        old = tracking.unwrapped(old)
        items = list(old.values() if isinstance(old, dict) else old)
        copies = [self.copy(item) for item in items]
        for item, copied in zip(items, copies, strict=True):
            if isinstance(item, keras.Variable) and isinstance(copied, Weight):
                raise ValueError(
                    f"The weight {item.path!r} is held in a list or dict, so it cannot be "
                    "compressed; keep it in an attribute alone, or leave it out of the globs."
                )
        if isinstance(old, tuple):
            return old._make(copies) if hasattr(old, "_make") else tuple(copies)
        new = copy.copy(old)  # The container keeps its class and its attributes.
        new.clear()
        if isinstance(new, dict):
            new.update(zip(old, copies, strict=True))
        else:
            (new.update if isinstance(new, set) else new.extend)(copies)
        return new

    def _function(self, old: Any) -> Any:
        """A function that is bound to a layer, or closes over one, follows it to its copy."""
        if not self._reaches_the_model(old, set()):
            return old
        if isinstance(old, _TracedFunction):
            return tracing.traced_like(old, self._follow(old.python_function))
        if isinstance(old, types.MethodType):
            return types.MethodType(self._follow(old.__func__), self._follow(old.__self__))
        if isinstance(old, functools.partial):
            keywords = {name: self._follow(value) for name, value in old.keywords.items()}
            return functools.partial(
                self._follow(old.func), *map(self._follow, old.args), **keywords
            )
        cells = tuple(_following(cell, self._follow) for cell in old.__closure__ or ())
        defaults = tuple(map(self._follow, old.__defaults__ or ()))
        new = types.FunctionType(old.__code__, old.__globals__, None, defaults, cells)
        new.__kwdefaults__ = {k: self._follow(v) for k, v in (old.__kwdefaults__ or {}).items()}
        return new

    def _follow(self, value: Any) -> Any:
        """The copy of what holds a part of the model. Anything else is shared."""
        return self.copy(value) if self._reaches_the_model(value, set()) else value

    def _reaches_the_model(self, value: object, seen: set[int]) -> bool:
        if id(value) in self._own:
            return True
        if id(value) in seen:
            return False
        seen.add(id(value))
        return any(self._reaches_the_model(held, seen) for held in _held_by(value))


def _held_by(value: Any) -> list[object]:
    if isinstance(value, _Container):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, _TracedFunction):
        return [value.python_function]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.FunctionType):
        closed = [held for cell in value.__closure__ or () for held in _contents(cell)]
        return [*closed, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    return list(vars(value).values()) if _is_helper(value) else []


def _is_helper(value: object) -> bool:
    """A plain object of a user's, such as a decoder that is handed the model's layers."""
    framework = Layer | keras.Optimizer | keras.callbacks.Callback | keras.KerasTensor | tf.Graph
    if isinstance(value, framework | type | types.ModuleType | _Function) or tf.is_tensor(value):
        return False
    return hasattr(value, "__dict__") and not isinstance(value, tf.types.experimental.Callable)


def _contents(cell: types.CellType) -> list[object]:
    """The cell of a name that was never assigned is empty."""
    return [] if cell == types.CellType() else [cell.cell_contents]


def _following(cell: types.CellType, follow: Callable[[object], object]) -> types.CellType:
    held = _contents(cell)
    return cell if not held or (new := follow(held[0])) is held[0] else types.CellType(new)
