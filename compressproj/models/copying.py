"""Copies a model layer by layer, with some of its layers and variables replaced."""

import collections
import copy
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from compressproj.backend import tracing
from compressproj.layers import StructuredLayer
from compressproj.layers.weight import Weight
from compressproj.models import converted, internals
from compressproj.models.internals import Layer

_TracedFunction = tf.types.experimental.PolymorphicFunction
_Container = dict | list | tuple | set | collections.deque
_Function = types.MethodType | types.FunctionType | functools.partial | _TracedFunction


def replaced(model: Layer, replacements: Mapping[int, Any], *, share: bool = False) -> Any:
    """An uncompiled copy of `model`. `replacements` are by the `id` of a layer or variable.

    A variable may be replaced by a `Weight`. With `share`, what holds nothing replaced is not
    copied but used in both models.
    """
    return _Copier(model, replacements, share).copy(model)


class _Copier:
    def __init__(self, model: Layer, replacements: Mapping[int, Any], share: bool) -> None:
        self._replaced, self._copies, self._share = set(replacements), dict(replacements), share
        self._own = {id(held) for held in [*internals.all_layers(model), *model.variables]}
        self._visited: list[Any] = []  # Keeps them alive, so that no other object takes their id.

    def copy(self, value: Any) -> Any:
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

    def _leaf(self, old: Any) -> Any:
        if isinstance(old, keras.Operation) and not isinstance(old, Layer):
            return type(old).from_config(old.get_config())
        if isinstance(old, keras.Variable):
            return old if self._share else internals.copy_variable(old)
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
        cls: Any = type(old)
        cls = converted.subclass(cls) if changes else cls
        new = self._copies[id(old)] = cls.__new__(cls)
        internals.initialize(new, old, self.copy)
        for name, value in internals.attributes(old, new).items():
            copied = self.copy(value)
            moved = isinstance(value, keras.Variable) and isinstance(copied, Weight)
            setattr(new, name + converted.SUFFIX if moved else name, copied)
        internals.untrack_extras(new, old, self.copy)
        if isinstance(new, converted.Converted):
            internals.checkpoint_sublayers(new)
        return new

    def _changes(self, layer: Layer) -> bool:
        children = internals.sublayers(layer)
        if any(id(held) in self._replaced for held in children + internals.own_variables(layer)):
            return True
        return any(map(self._changes, children))

    def _container(self, old: Any) -> Any:
        old = internals.unwrapped(old)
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
        new = copy.copy(old)  # It keeps its class, and what else it knows.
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

    def _reaches_the_model(self, value: Any, seen: set[int]) -> bool:
        if id(value) in self._own:
            return True
        if id(value) in seen:
            return False
        seen.add(id(value))
        return any(self._reaches_the_model(held, seen) for held in _held_by(value))


def _held_by(value: Any) -> list[Any]:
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


def _is_helper(value: Any) -> bool:
    """A plain object of a user's, such as a decoder that is handed the model's layers."""
    framework = Layer | keras.Optimizer | keras.callbacks.Callback | keras.KerasTensor | tf.Graph
    if isinstance(value, framework | type | types.ModuleType | _Function) or tf.is_tensor(value):
        return False
    return hasattr(value, "__dict__") and not isinstance(value, tf.types.experimental.Callable)


def _contents(cell: types.CellType) -> list[Any]:
    """The cell of a name that was never assigned is empty."""
    return [] if cell == types.CellType() else [cell.cell_contents]


def _following(cell: types.CellType, follow: Callable[[Any], Any]) -> types.CellType:
    held = _contents(cell)
    return cell if not held or (new := follow(held[0])) is held[0] else types.CellType(new)
