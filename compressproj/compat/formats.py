"""The private names behind reading a `.keras` file and writing a TFLite one."""

from collections.abc import Mapping
from typing import IO, Any

import keras
import tensorflow as tf

_ONE_SCALE = "_experimental_disable_per_channel_quantization_for_dense_layers"


def load_model(
    stream: IO[bytes], custom_objects: Mapping[str, Any] | None, safe_mode: bool
) -> keras.Layer:
    """Keras' public `load_model` insists on a file's suffix, and unpacks large files beside it."""
    from keras.src.saving import saving_lib

    return saving_lib.load_model(stream, custom_objects, compile=False, safe_mode=safe_mode)


def use_one_scale_for_each_matrix(converter: tf.lite.TFLiteConverter) -> None:
    """By default, the converter gives each output of a matrix in int8 a scale of its own."""
    if _ONE_SCALE not in vars(converter):  # Setting an unknown option would silently do nothing.
        raise AttributeError(f"TFLite's converter no longer has the option {_ONE_SCALE}.")
    setattr(converter, _ONE_SCALE, True)
