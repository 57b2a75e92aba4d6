"""The functions that layers hold, such as activations, in a form that Keras 3 can save."""

import base64
import contextlib
import dis
import importlib
import inspect
import marshal
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from compressproj.importers.tf_keras.layers import literals, symbols

# Keras takes an activation as its name, as its config, or as a function or a layer.
Activation = str | dict[str, Any] | Callable[[tf.Tensor], tf.Tensor] | None

register = keras.saving.register_keras_serializable("compressproj.tf_keras")


@register
def hard_sigmoid(x: tf.Tensor) -> tf.Tensor:
    """Has the slope 0.2, as in tf_keras. The function of Keras 3 has the slope 1/6."""
    return keras.ops.clip(0.2 * x + 0.5, 0.0, 1.0)


@register
class Function:
    """Holds a callable of the user's, so that it can be saved. `name` keys `custom_objects`.

    Keras would load a user's "gelu" as its own, and a lambda without the names that it uses. Here a
    tf op is saved as its symbol, and a lambda as its code, which loads with `safe_mode=False` only.
    Any other callable must be given again in `custom_objects`.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.__name__ = function, name
        with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
            self.__signature__ = inspect.signature(function)

    def __call__(self, *positional: Any, **named: Any) -> Any:
        return self.function(*positional, **named)

    def get_config(self) -> dict[str, Any]:
        name = _NameInProcess(self.__name__)
        name.function = self
        if symbol := symbols.symbol_of(self.function):
            return {"name": name, "symbol": symbol}
        if getattr(self.function, "__name__", None) == "<lambda>":  # A lambda has no other mark.
            # A TypeError means that the lambda uses more than data, modules and functions.
            with contextlib.suppress(TypeError):
                stored = _stored(self.function, [])
                return {"name": name, "python": sys.implementation.cache_tag, "source": stored}
        return {"name": name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Function":
        name = config["name"]
        if isinstance(name, _NameInProcess):
            return name.function
        if "symbol" in config:
            return cls(symbols.function_of(config["symbol"]), name)
        if given := keras.saving.get_registered_object(name):
            return cls(given, name)
        if config.get("python") != sys.implementation.cache_tag:  # Bytecode differs by version.
            raise ValueError(
                f"The file cannot give the Python function {name!r} here; "
                f"pass custom_objects={{{name!r}: that function}}."
            )
        return cls(_restored(config["source"]), name)

    def __deepcopy__(self, memo: dict[int, object]) -> "Function":
        return self


class _NameInProcess(str):
    """A name that carries its function through the config by which a layer is copied.

    When the config is written to a file, only the text remains.
    """

    function: Function


def _stored(value: object, enclosing: list[object]) -> dict[str, Any]:
    """Describes as JSON a function with all the values that it reads, or one of those values."""
    if isinstance(value, types.ModuleType):
        return {"module": value.__name__}
    if symbol := symbols.symbol_of(value):
        return {"symbol": symbol}
    if isinstance(value, tf.Variable) or any(value is each for each in enclosing):
        raise TypeError(f"{value!r} cannot be stored")
    if not isinstance(value, types.FunctionType):
        return {"data": literals.encoded(value)}

    def each(values: Iterable[object]) -> list[dict[str, Any]]:
        return [_stored(item, [*enclosing, value]) for item in values]

    names = sorted(set(_global_names(value.__code__)) & set(value.__globals__))
    return {
        "code": base64.b64encode(marshal.dumps(value.__code__)).decode(),
        "names": names,
        "globals": each(value.__globals__[name] for name in names),
        "closure": each(cell.cell_contents for cell in value.__closure__ or ()),
        "defaults": each(value.__defaults__ or ()),
        "named_defaults": literals.encoded(value.__kwdefaults__),
    }


def _restored(stored: dict[str, Any]) -> types.FunctionType:
    """Rebuilds a function from what `_stored` gave.

    Keras reads the code first, so that safe mode refuses it before any module is imported.
    """
    cells = [None] * len(stored["closure"])
    described = {"code": stored["code"], "defaults": None, "closure": cells or None}
    config = {"name": "code", "function": {"class_name": "__lambda__", "config": described}}
    code = keras.layers.Lambda.from_config(config).function.__code__
    values, closure, defaults = (
        [_restored_value(item) for item in stored[key]]
        for key in ("globals", "closure", "defaults")
    )
    names = dict(zip(stored["names"], values, strict=True))
    function = types.FunctionType(
        code, names, None, tuple(defaults), tuple(map(types.CellType, closure))
    )
    function.__kwdefaults__ = literals.decoded(stored["named_defaults"])
    return function


def _restored_value(stored: dict[str, Any]) -> object:
    if "module" in stored:
        try:
            return importlib.import_module(stored["module"])
        except ImportError as error:
            raise ValueError(f"A lambda uses {stored['module']}; install that.") from error
    if "symbol" in stored:
        return symbols.function_of(stored["symbol"])
    return literals.decoded(stored["data"]) if "data" in stored else _restored(stored)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)
