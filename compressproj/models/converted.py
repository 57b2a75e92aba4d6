"""Keeps a layer compressed although its own `__init__` or `build` makes stock layers.

Attention and users' subclassed layers and models get a subclass whose config records a plan: which
of their layers and weights were replaced, and by what. Loading builds the stock layer, and applies
the plan again.
"""

import functools
from collections.abc import Iterator
from typing import Any

import keras
from keras.layers import Layer

from compressproj.compat import tracking
from compressproj.layers import StructuredLayer
from compressproj.layers.weight import Weight
from compressproj.models.copier import SUFFIX, Copier

PLAN_FORMAT = 1

_register = keras.saving.register_keras_serializable("compressproj", "Converted")


@_register
class Converted:
    """The base of those subclasses. `stock` is the class that was converted."""

    stock: Any = None

    def get_config(self) -> dict[str, Any]:
        raise NotImplementedError  # Each class of `subclass` has its own.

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
        present, replacements = dict(_places(layer)), {}
        for place, described in config["plan"].items():
            old = present.get(place, present.get(place.removesuffix(SUFFIX)))
            if old is None:
                raise ValueError(
                    f"{layer.name!r} no longer builds the part that was compressed as "
                    f"{described['config']['name']!r}; load it with the code that it was saved by."
                )
            new = keras.saving.deserialize_keras_object(described)
            mark_resized(new)
            if not (isinstance(old, StructuredLayer) and old.matrices == new.matrices):
                replacements[id(old)] = new
        return ConvertingCopier(layer, replacements, share=True).copy(layer)

    def __reduce__(self) -> tuple[object, ...]:
        """Keras pickles a method of the layer's class, and pickle cannot find this one by name."""
        return Layer._unpickle_model, super().__reduce__()[1]

    def __getattr__(self, name: str) -> Any:
        weight = vars(self).get(name + SUFFIX)
        if weight is None:
            return object.__getattribute__(self, name)
        return weight.call()


class ConvertingCopier(Copier):
    """Gives each layer with a replaced part the class that records its plan."""

    def changed_class(self, stock: type) -> type[Layer]:
        return subclass(stock)

    def finish(self, new: Layer) -> None:
        if isinstance(new, Converted):
            tracking.checkpoint_sublayers(new)


@functools.cache
def subclass(stock: type[Layer]) -> type[Layer]:
    """The class for a `stock` layer with replaced parts: itself, if its config holds its layers."""
    wrappers = (keras.layers.Bidirectional, keras.layers.TimeDistributed)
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


def mark_resized(layer: Layer) -> None:
    """Makes a plan record a stock layer, which its holder would build in other sizes."""
    vars(layer)["_resized"] = True


def _is_planned(held: Layer | keras.Variable) -> bool:
    return isinstance(held, StructuredLayer) or "_resized" in vars(held)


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
