"""Copies a model layer by layer, with some of its layers and variables replaced."""

import functools
import types
from collections.abc import Mapping
from typing import Any

import keras

from compressproj.layers import StructuredLayer
from compressproj.layers.weight import Weight
from compressproj.models import converted, internals
from compressproj.models.internals import Layer


def replaced(model: Layer, replacements: Mapping[int, Any], *, share: bool = False) -> Any:
    """An uncompiled copy of `model`. `replacements` are by the `id` of a layer or variable.

    A variable may be replaced by a `Weight`. With `share`, what holds nothing replaced is not
    copied but used in both models.
    """
    return _Copier(replacements, share).copy(model)


class _Copier:
    def __init__(self, replacements: Mapping[int, Any], share: bool) -> None:
        self._replaced, self._copies, self._share = set(replacements), dict(replacements), share

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Layer) and not isinstance(value, keras.layers.InputLayer):
            return self._layer(value)
        if isinstance(value, dict | list | tuple | set):
            return self._container(value)
        if isinstance(value, types.MethodType | types.FunctionType | functools.partial):
            return self._function(value)
        return self._copies.setdefault(id(value), self._leaf(value))

    def _leaf(self, old: Any) -> Any:
        if isinstance(old, keras.Operation) and not isinstance(old, Layer):
            return type(old).from_config(old.get_config())
        if self._share:
            return old
        if isinstance(old, keras.Variable):
            return internals.copy_variable(old)
        if isinstance(old, keras.random.SeedGenerator | keras.Metric):
            return type(old).from_config(old.get_config())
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
        return new

    def _changes(self, layer: Layer) -> bool:
        children = internals.sublayers(layer)
        if any(id(held) in self._replaced for held in children + internals.own_variables(layer)):
            return True
        return any(map(self._changes, children))

    def _container(self, old: Any) -> Any:
        items = list(old.values() if isinstance(old, dict) else old)
        copies = [self.copy(item) for item in items]
        for item, copied in zip(items, copies, strict=True):
            if isinstance(item, keras.Variable) and isinstance(copied, Weight):
                raise ValueError(
                    f"The weight {item.path!r} is held in a list or dict, so it cannot be "
                    "compressed; keep it in an attribute alone, or leave it out of the globs."
                )
        if isinstance(old, dict):
            return dict(zip(old, copies, strict=True))
        if isinstance(old, tuple):
            return old._make(copies) if hasattr(old, "_make") else tuple(copies)
        return copies if isinstance(old, list) else set(copies)

    def _function(self, old: Any) -> Any:
        """A function that is bound to a layer, or closes over one, follows it to its copy."""

        def follow(value: Any) -> Any:
            return self.copy(value) if isinstance(value, Layer | keras.Variable) else value

        if isinstance(old, types.MethodType):
            return types.MethodType(old.__func__, follow(old.__self__))
        if isinstance(old, functools.partial):
            keywords = {name: follow(value) for name, value in old.keywords.items()}
            return functools.partial(self.copy(old.func), *map(follow, old.args), **keywords)
        held = [cell.cell_contents for cell in old.__closure__ or ()]
        if not any(isinstance(value, Layer | keras.Variable) for value in held):
            return old
        cells = tuple(types.CellType(follow(value)) for value in held)
        new = types.FunctionType(old.__code__, old.__globals__, None, old.__defaults__, cells)
        new.__kwdefaults__ = old.__kwdefaults__
        return new
