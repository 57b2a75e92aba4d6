"""Writes plain data as JSON without loss: a tuple stays a tuple, and an array keeps every bit."""

import base64
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from compressproj.importers.tf_keras.layers.tensors import Concrete


class Placeholder(NamedTuple):
    """Marks the place of one of a layer's inputs among the constant arguments of an op."""

    position: int


def encoded(value: Any) -> Any:
    """Returns `value` as JSON. It raises `TypeError` for what is not data, such as a function."""
    if isinstance(value, np.ndarray | np.generic):
        return {"array": _encoded_array(np.asarray(value))}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tf.Tensor | tf.Variable):
        return {"tensor": _encoded_array(np.asarray(value.numpy(), value.dtype.as_numpy_dtype))}
    if isinstance(value, Placeholder):
        return {"input": value.position}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [encoded(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [encoded(pair) for pair in value.items()]}
    if isinstance(value, slice):
        return {"slice": [encoded(part) for part in (value.start, value.stop, value.step)]}
    if isinstance(value, tf.TensorShape):
        return encoded(None if value.rank is None else value.as_list())
    if isinstance(value, range):
        return encoded(list(value))
    if isinstance(value, bytes):
        return {"bytes": value.decode("latin-1")}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if value is Ellipsis:
        return {"ellipsis": None}
    if isinstance(value, tf.DType | np.dtype) or value in (bool, float, *np.sctypeDict.values()):
        return {"dtype": tf.as_dtype(value).name}
    raise TypeError(f"{value!r} is no plain data")


def decoded(stored: Any, inputs: Sequence[Concrete] = ()) -> Any:
    """Inverts `encoded`, and puts one of `inputs` in place of each `Placeholder`."""
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    containers: dict[str, Callable[[list[Any]], object]] = {
        "list": list,
        "tuple": tuple,
        "dict": dict,
        "slice": lambda parts: slice(*parts),
        "complex": lambda parts: complex(*parts),
    }
    if kind in containers:
        return containers[kind]([decoded(item, inputs) for item in content])
    leaves: dict[str, Callable[[], object]] = {
        "array": lambda: _decoded_array(*content)[()],
        "tensor": lambda: tf.constant(_decoded_array(*content), content[0]),
        "input": lambda: inputs[content],
        "bytes": lambda: content.encode("latin-1"),
        "ellipsis": lambda: Ellipsis,
        "dtype": lambda: tf.as_dtype(content),
    }
    return leaves[kind]()


def _encoded_array(array: np.ndarray) -> list[str | list[int] | list[str]]:
    dtype = tf.as_dtype(array.dtype)
    if dtype == tf.string:
        words = [tf.compat.as_bytes(word).decode("latin-1") for word in array.flat]
        return [dtype.name, list(array.shape), words]
    return [dtype.name, list(array.shape), base64.b64encode(array.tobytes()).decode()]


def _decoded_array(dtype: str, shape: list[int], content: Any) -> np.ndarray:
    if dtype == "string":
        return np.array([word.encode("latin-1") for word in content], object).reshape(shape)
    flat = np.frombuffer(base64.b64decode(content), tf.as_dtype(dtype).as_numpy_dtype)
    return flat.reshape(shape)
