"""Copies a model layer by layer, with some of its layers and variables replaced.

The copy is deep: it has its own sublayers and variables, and its own version of each container,
function or helper object that leads to them.

Attention and users' subclassed layers make stock layers again in their `__init__` or `build`. If a
part of such a layer is replaced, its copy gets a `Converted` subclass, whose config records a plan:
which layers and weights were replaced, and by what. Loading builds the stock layer, and applies the
plan again.
"""

import collections
import copy
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracing, tracking
from compressproj.layers import StructuredLayer
from compressproj.layers.frames import Framewise
from compressproj.layers.weight import Weight
from compressproj.models import tree

Replacements = Mapping[int, Layer | keras.Variable]  # The key is the `id` of what is replaced.
PLAN_FORMAT = 1

_SUFFIX = "_structured"  # A variable's attribute ends so once it holds the `Weight` in its place.
_RESIZED = "_resized"  # This attribute marks a stock layer that a plan must record.
_TracedFunction = tf.types.experimental.PolymorphicFunction
_Container = dict | list | tuple | set | collections.deque
_Function = types.MethodType | types.FunctionType | functools.partial | _TracedFunction
_register = keras.saving.register_keras_serializable("compressproj", "Converted")


def replaced(model: Layer, replacements: Replacements, *, share: bool = False) -> Layer:
    """An uncompiled copy of `model`. `replacements` are by the `id` of a layer or variable.

    A variable may be replaced by a `Weight`. With `share`, what holds nothing replaced is not
    copied but used in both models.
    """
    return _Copier(model, replacements, share).copy(model)


def mark_resized(layer: Layer) -> None:
    """Makes a plan record a stock layer, which its holder would build in other sizes."""
    vars(layer)[_RESIZED] = True


class _Copier:
    """Makes one copy of `model`. With `share`, what holds nothing replaced is not copied."""

    def __init__(self, model: Layer, replacements: Replacements, share: bool) -> None:
        self._replaced, self._share = set(replacements), share
        self._copies: dict[int, Any] = dict(replacements)
        self._own = {id(held) for held in [*tree.layers(model), *model.variables]}
        self._visited: list[object] = []  # These stay alive, so that no other takes their id.

    def copy(self, value: Any) -> Any:
        """The copy of a layer, or of anything that an attribute of a user's layer can hold."""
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
        stock: Any = type(old)
        cls: Any = _subclass(stock) if changes else stock
        new = self._copies[id(old)] = cls.__new__(cls)
        tracking.initialize(new, old, self.copy)
        for name, value in tracking.attributes(old, new).items():
            copied = self.copy(value)
            moved = isinstance(value, keras.Variable) and isinstance(copied, Weight)
            setattr(new, name + _SUFFIX if moved else name, copied)
        tracking.untrack_extras(new, old, self.copy)
        if isinstance(new, Converted):
            tracking.checkpoint_sublayers(new)
        return new

    def _changes(self, layer: Layer) -> bool:
        """Whether any layer or variable inside `layer` is replaced."""
        layers = tree.layers(layer)
        variables = [variable for each in layers for variable in tracking.own_variables(each)]
        return any(id(held) in self._replaced for held in layers + variables)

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
        elif isinstance(new, set):
            new.update(copies)
        else:
            new.extend(copies)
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
    """Whether `value` is a plain object of a user's, such as a decoder that holds layers."""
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


@_register
class Converted:
    """The base of the subclasses that record a plan. `stock` is the class that was converted."""

    stock: Any = None

    def get_config(self) -> dict[str, Any]:
        raise NotImplementedError  # Each class of `_subclass` has its own.

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Layer:
        if "plan_format" not in config:  # Keras' clone_model knows this class by the stock's name.
            return cls.stock.from_config(config)
        if config["plan_format"] != PLAN_FORMAT:
            raise ValueError(
                f"The plan has the format {config['plan_format']}; upgrade compressproj."
            )
        known = {cls.stock.__name__: cls.stock} if cls.stock else None
        layer = keras.saving.deserialize_keras_object(config["stock"], known)
        if not layer.built and config["stock"].get("build_config"):  # Keras may put that off.
            layer.build_from_config(config["stock"]["build_config"])
        present = dict(_places(layer))
        replacements = {}
        for place, described in config["plan"].items():
            old = present.get(place, present.get(place.removesuffix(_SUFFIX)))
            if old is None:
                raise ValueError(
                    f"{layer.name!r} no longer builds the part that was compressed as "
                    f"{described['config']['name']!r}; load it with the code that it was saved by."
                )
            new = keras.saving.deserialize_keras_object(described)
            mark_resized(new)
            if not (isinstance(old, StructuredLayer) and old.matrices == new.matrices):
                replacements[id(old)] = new
        return replaced(layer, replacements, share=True)

    def __reduce__(self) -> tuple[object, ...]:
        """Keras pickles a method of the layer's class, but pickle cannot find this class."""
        return tracking.unpickler(), super().__reduce__()[1]

    def __getattr__(self, name: str) -> Any:
        weight = vars(self).get(name + _SUFFIX)
        if weight is None:
            return object.__getattribute__(self, name)
        return weight.call()


@functools.cache
def _subclass(stock: type[Layer]) -> type[Layer]:
    """The class for a `stock` layer with replaced parts: itself, if its config holds its layers."""
    wrappers = (keras.layers.Bidirectional, keras.layers.TimeDistributed, Framewise)
    if stock in wrappers or tracking.is_plain_model(stock) or issubclass(stock, Converted):
        return stock

    def get_config(self: Layer) -> dict[str, Any]:
        described = {
            "module": stock.__module__,
            "class_name": stock.__name__,
            "registered_name": keras.saving.get_registered_name(stock),
            "config": stock.get_config(self),
            "build_config": self.get_build_config(),
        }
        plan = {
            place: keras.saving.serialize_keras_object(held)
            for place, held in _places(self)
            if _is_planned(held)
        }
        return {"name": self.name, "plan_format": PLAN_FORMAT, "stock": described, "plan": plan}

    # Keras writes a config from the arguments of __init__ only if get_config has this mark.
    vars(get_config).update(vars(stock.get_config))
    members = {"stock": stock, "get_config": get_config}
    for name in ("save_own_variables", "load_own_variables"):
        if tracking.is_from_keras(stock, name):  # Keras' method names the stock variables.
            members[name] = getattr(Layer, name)
    made = _register(type(stock.__name__, (Converted, stock), members))
    _register(Converted)  # The subclass is written under this name, and read through its base.
    return made


def _is_planned(held: Layer | keras.Variable) -> bool:
    return isinstance(held, StructuredLayer) or _RESIZED in vars(held)


def _places(layer: Layer, place: str = "") -> Iterator[tuple[str, Layer | keras.Variable]]:
    """Layers by their position, and weights by their attribute: default names change by process."""
    for name, value in vars(layer).items():
        if isinstance(value, keras.Variable | Weight):
            yield f"{place}/{name}", value
    children = [child for child in tracking.sublayers(layer) if not isinstance(child, Weight)]
    for index, child in enumerate(children):
        yield f"{place}/{index}", child
        if not _is_planned(child):
            yield from _places(child, f"{place}/{index}")
